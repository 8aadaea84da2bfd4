// Reductions, running totals and selection of extremes.
#include "readers/onnx/ops/common.hpp"
#include "readers/subgraphs.hpp"

namespace kiln::onnx {
namespace {

/// Reduces over `axes`, which stay; there may be none.
Value over(Builder& b, ReduceFn fn, Value x, const Ints& axes) {
  return axes.empty() ? x : reduce(b, fn, x, axes, true);
}

template <ReduceFn fn>
Value plain_reduction(Builder& b, Value x, const Ints& axes) {
  return over(b, fn, x, axes);
}

/// The mean of nothing is 0, as in ONNX Runtime. PyTorch's export of an EmbeddingBag relies on it.
Value mean_of(Builder& b, Value x, const Ints& axes) {
  Dim fewest = 1;
  for (const std::int64_t axis : axes) fewest = min(fewest, x.dim(axis));
  const Value mean = over(b, ReduceFn::kMean, x, axes);
  return fewest.min() > 0 ? mean : keep_where(b, b.add(op::Dims{DType::kBool, {}, {fewest}}), mean, 0);
}

Value as_float(Builder& b, Value x) { return is_float(x.dtype()) ? widen(b, x) : cast(b, x, DType::kFloat64); }

Value sum_of_magnitudes(Builder& b, Value x, const Ints& axes) {
  return over(b, ReduceFn::kSum, unary(b, UnaryFn::kAbs, x), axes);
}

Value sum_of_squares(Builder& b, Value x, const Ints& axes) {
  x = widen(b, x);
  return over(b, ReduceFn::kSum, mul(b, x, x), axes);
}

Value euclidean_length(Builder& b, Value x, const Ints& axes) {
  return unary(b, UnaryFn::kSqrt, sum_of_squares(b, as_float(b, x), axes));
}

Value log_of_sum(Builder& b, Value x, const Ints& axes) {
  return unary(b, UnaryFn::kLog, over(b, ReduceFn::kSum, as_float(b, x), axes));
}

Value log_sum_exp_of(Builder& b, Value x, const Ints& axes) { return log_sum_exp(b, as_float(b, x), axes); }

template <Value (*apply)(Builder&, Value, const Ints&)>
Value reduction_op(Builder& b, const Call& c) {
  const Value x = c[0];
  Ints axes = normalize_axes(c.known_list("axes", 1).value_or(Ints()), x.rank());
  if (axes.empty() && !c.flag("noop_with_empty_axes")) axes = axis_range(0, x.rank());
  const Value y = cast(b, apply(b, x, axes), x.dtype());
  return c.flag("keepdims", true) ? y : squeeze(b, y, axes);
}

template <bool largest>
Value arg_reduction_op(Builder& b, const Call& c) {
  const int axis = c.axis(c[0].rank(), 0);
  const Value index = b.add(op::ArgReduce{axis, largest, c.flag("select_last_index")}, {c[0]});
  return c.flag("keepdims", true) ? index : squeeze(b, index, {axis});
}

template <ReduceFn fn>
Value cumulate_op(Builder& b, const Call& c) {
  const int axis = normalize_axis(c.known_integer(1), c[0].rank());
  return b.add(op::Cumulate{fn, axis, c.flag("exclusive"), c.flag("reverse")}, {c[0]});
}

/// One shift for the whole axis would underflow the early sums, so each step makes its own.
Value log_cum_sum_exp_op(Builder& b, const Call& c) {
  const int axis = c.axis(c[0].rank(), 0);
  const Value x = move_axis(b, widen(b, c[0]), axis, 0);
  const Value nothing = full(b, x.dtype(), sizes_between(x, 1, x.rank()), -kInfinity);
  const Values results = build_counted_loop(b, x.dim(0), {nothing}, {x}, [](Builder& inner, const Iteration& step) {
    const Value pair = stack(inner, {step.carried[0], gather(inner, step.shared[0], step.index, 0)}, 0);
    const Value total = squeeze(inner, log_sum_exp_of(inner, pair, {0}), {0});
    return Values{total, total};
  });
  return cast(b, move_axis(b, results[1], 0, axis), c[0].dtype());
}

Items top_k_op(Builder& b, const Call& c) {
  const Dim k = c.has("k") ? Dim(c.integer("k")) : c.dim(1, 0);
  const auto results = b.add_multi(op::TopK{c.axis(c[0].rank(), -1), k, c.flag("largest", true)}, {c[0]});
  return {results[0], results[1]};
}

}  // namespace

Rules reduction_rules() {
  const char* attributes = "axes keepdims noop_with_empty_axes";
  return {
      {"ReduceSum", reduction_op<plain_reduction<ReduceFn::kSum>>, attributes},
      {"ReduceMean", reduction_op<mean_of>, attributes},
      {"ReduceProd", reduction_op<plain_reduction<ReduceFn::kProd>>, attributes},
      {"ReduceMin", reduction_op<plain_reduction<ReduceFn::kMin>>, attributes},
      {"ReduceMax", reduction_op<plain_reduction<ReduceFn::kMax>>, attributes},
      {"ReduceL1", reduction_op<sum_of_magnitudes>, attributes},
      {"ReduceL2", reduction_op<euclidean_length>, attributes},
      {"ReduceSumSquare", reduction_op<sum_of_squares>, attributes},
      {"ReduceLogSum", reduction_op<log_of_sum>, attributes},
      {"ReduceLogSumExp", reduction_op<log_sum_exp_of>, attributes},
      {"ArgMax", arg_reduction_op<true>, "axis keepdims select_last_index"},
      {"ArgMin", arg_reduction_op<false>, "axis keepdims select_last_index"},
      {"CumSum", cumulate_op<ReduceFn::kSum>, "exclusive reverse"},
      {"CumProd", cumulate_op<ReduceFn::kProd>, "exclusive reverse"},
      {"LogCumSumExp", log_cum_sum_exp_op, "axis"},
      {"TopK", top_k_op, "axis k largest sorted"},
  };
}

}  // namespace kiln::onnx
