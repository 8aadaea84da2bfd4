// Normalisations, softmax and the losses built on it.
#include "ir/limits.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

Value squared(Builder& b, Value x) { return mul(b, x, x); }

Value variance_about(Builder& b, Value x, Value mean, const Ints& axes) {
  return reduce(b, ReduceFn::kMean, squared(b, sub(b, x, mean)), axes, true);
}

Items batch_norm_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const double epsilon = c.real("epsilon", 1e-5);
  const int axis = x.rank() > 1 ? 1 : 0;
  if (c[1].rank() > 1) {  // spatial=0: statistics for every cell
    const auto flat = [&](std::size_t i) { return reshape(b, c[i], {product(c[i].shape())}); };
    return {reshape(b, batch_norm(b, flatten(b, x, 1), 1, flat(1), flat(2), flat(3), flat(4), epsilon), x.shape())};
  }
  if (!c.flag("training_mode")) return {batch_norm(b, x, axis, c[1], c[2], c[3], c[4], epsilon)};

  Ints others = axis_range(0, x.rank());
  std::erase(others, axis);
  const Value wide = widen(b, x), mean = reduce(b, ReduceFn::kMean, wide, others, true);
  const Value batch_mean = squeeze(b, mean, others),
              variance = squeeze(b, variance_about(b, wide, mean, others), others);
  const double momentum = c.real("momentum", 0.9);
  const auto running = [&](Value old, Value now) {
    return add(b, mul(b, old, momentum), cast(b, mul(b, now, 1 - momentum), old.dtype()));
  };
  return {batch_norm(b, x, axis, c[1], c[2], batch_mean, variance, epsilon), running(c[3], batch_mean),
          running(c[4], variance)};
}

Items layer_norm(Builder& b, const Call& c, bool rms) {
  const Value x = c[0];
  const op::Norm norm{axis_range(c.axis(x.rank(), -1), x.rank()), c.real("epsilon", 1e-5), rms};
  std::vector<Value> operands{x, c[1]};
  if (c.optional(2)) operands.push_back(c[2]);
  const Value y = b.add(norm, operands);
  Items results{rms ? cast(b, y, c[1].dtype()) : y};
  if (!c.wants(1) && !c.wants(2)) return results;
  const DType stash = c.dtype("stash_type", DType::kFloat32);
  const Value wide = widen(b, x);
  const Value mean = rms ? scalar(b, wide.dtype(), 0) : reduce(b, ReduceFn::kMean, wide, norm.axes, true);
  const Value deviation = unary(b, UnaryFn::kSqrt, add(b, variance_about(b, wide, mean, norm.axes), norm.epsilon));
  if (!rms) results.emplace_back(cast(b, mean, stash));
  results.emplace_back(cast(b, unary(b, UnaryFn::kReciprocal, deviation), stash));
  return results;
}

Value instance_norm_op(Builder& b, const Call& c) {
  const int rank = c[0].rank();
  expect_rank(c[0], 3, kMaxRank, "the input");
  return b.add(op::Norm{axis_range(2, rank), c.real("epsilon", 1e-5)},
               {c[0], along_axis(b, c[1], 1, rank), along_axis(b, c[2], 1, rank)});
}

Value group_norm_op(Builder& b, const Call& c) {
  const Value x = c[0];
  expect_rank(x, 2, kMaxRank, "the input");
  const Dim groups = c.positive("num_groups"), members = equal_share(b, x.dim(1), groups, "the number of channels");
  const Value grouped = reshape(b, x, {x.dim(0), groups, members, product(sizes_between(x, 2, x.rank()))});
  // Opset 18 had one scale for each group, where later ones have one for each channel.
  const auto by_group = [&](Value v) { return reshape_inferred(b, v, {groups, -1, 1}); };
  return reshape(b, b.add(op::Norm{{2, 3}, c.real("epsilon", 1e-5)}, {grouped, by_group(c[1]), by_group(c[2])}),
                 x.shape());
}

Value mean_variance_norm_op(Builder& b, const Call& c) {
  const Value x = widen(b, c[0]);
  Ints axes = c.integers("axes", Ints{0, 2, 3});
  if (axes.empty()) axes = axis_range(0, x.rank());
  const Value mean = reduce(b, ReduceFn::kMean, x, axes, true);
  const Value deviation = unary(b, UnaryFn::kSqrt, variance_about(b, x, mean, axes));
  return cast(b, divide(b, sub(b, x, mean), add(b, deviation, c.real("epsilon", 1e-9))), c[0].dtype());
}

Value lp_norm_op(Builder& b, const Call& c) {
  const Value x = widen(b, c[0]);
  const std::int64_t p = c.integer("p", 2);
  if (p != 1 && p != 2) refuse("p must be 1 or 2, not {}", p);
  const Value sum =
      reduce(b, ReduceFn::kSum, p == 1 ? unary(b, UnaryFn::kAbs, x) : squared(b, x), {c.axis(x.rank(), -1)}, true);
  const Value length = p == 1 ? sum : unary(b, UnaryFn::kSqrt, sum);
  return cast(b, where(b, equal_to(b, length, 0.0), scalar(b, x.dtype(), 0), divide(b, x, length)), c[0].dtype());
}

Value lrn_op(Builder& b, const Call& c) {
  const std::int64_t size = c.positive("size");
  return local_response_norm(b, c[0], 1, (size - 1) / 2, size / 2, c.real("bias", 1),
                             c.real("alpha", 1e-4) / static_cast<double>(size), c.real("beta", 0.75));
}

/// Before opset 13, these ops span every axis from `axis` on.
template <Value (*apply)(Builder&, Value, int)>
Value softmax_family(Builder& b, const Call& c) {
  const Value x = c[0];
  const int axis = c.axis(x.rank(), c.opset() < 13 && x.rank() > 1 ? 1 : -1);
  if (c.opset() >= 13 || axis == x.rank() - 1) return apply(b, x, axis);
  return reshape(b, apply(b, flatten(b, x, axis), 1), x.shape());
}

Value plain_softmax(Builder& b, Value x, int axis) { return softmax(b, x, axis); }
Value log_softmax(Builder& b, Value x, int axis) { return softmax(b, x, axis, true); }
Value hardmax(Builder& b, Value x, int axis) {
  return cast(b, equal_to(b, b.add(op::ArgReduce{axis}, {x}), counting(b, x.dim(axis), axis, x.rank())), x.dtype());
}

Value likelihood_loss(Builder& b, const Call& c, Value log_probabilities) {
  const Value target = cast(b, c[1], DType::kInt64);
  const Value counted = c.has("ignore_index")
                            ? unary(b, UnaryFn::kNot, equal_to(b, target, dim_scalar(b, c.integer("ignore_index"))))
                            : full(b, DType::kBool, target.shape(), 1);
  const Value label = keep_where(b, counted, target, 0);
  const Value picked = squeeze(b, b.add(op::GatherElements{1}, {log_probabilities, unsqueeze(b, label, {1})}), {1});
  const Value weight =
      c.optional(2) ? keep_where(b, counted, gather(b, widen(b, c[2]), label, 0), 0) : cast(b, counted, picked.dtype());
  Value loss = keep_where(b, counted, mul(b, unary(b, UnaryFn::kNeg, picked), weight), 0);
  const auto total = [&](Value v) { return reduce(b, ReduceFn::kSum, v, axis_range(0, v.rank()), false); };
  const int reduction = c.choice("reduction", {"mean", "sum", "none"});
  if (reduction < 2) loss = reduction == 0 ? divide(b, total(loss), total(weight)) : total(loss);
  return cast(b, loss, c[0].dtype());
}

Items cross_entropy_op(Builder& b, const Call& c) {
  const Value log_probabilities = softmax(b, widen(b, c[0]), 1, true);
  return {likelihood_loss(b, c, log_probabilities), cast(b, log_probabilities, c[0].dtype())};
}

}  // namespace

Rules norm_rules() {
  const auto rms_norm = [](Builder& b, const Call& c) { return layer_norm(b, c, true); };
  return {
      {"BatchNormalization", batch_norm_op, "epsilon momentum spatial training_mode is_test"},
      {"LayerNormalization", [](Builder& b, const Call& c) { return layer_norm(b, c, false); },
       "axis epsilon stash_type"},
      {"RMSNormalization", rms_norm, "axis epsilon stash_type"},
      {"SimplifiedLayerNormalization", rms_norm, "axis epsilon stash_type"},
      {"InstanceNormalization", instance_norm_op, "epsilon"},
      {"GroupNormalization", group_norm_op, "epsilon num_groups stash_type"},
      {"MeanVarianceNormalization", mean_variance_norm_op, "axes epsilon"},
      {"LpNormalization", lp_norm_op, "axis p"},
      {"LRN", lrn_op, "alpha beta bias size"},
      {"Softmax", softmax_family<plain_softmax>, "axis"},
      {"LogSoftmax", softmax_family<log_softmax>, "axis"},
      {"Hardmax", softmax_family<hardmax>, "axis"},
      {"NegativeLogLikelihoodLoss", [](Builder& b, const Call& c) { return likelihood_loss(b, c, widen(b, c[0])); },
       "ignore_index reduction"},
      {"SoftmaxCrossEntropyLoss", cross_entropy_op, "ignore_index reduction"},
  };
}

}  // namespace kiln::onnx
