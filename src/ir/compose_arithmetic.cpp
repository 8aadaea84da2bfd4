// The shorthands that compute.
#include <cmath>

#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln {

Value scalar(Builder& b, DType dtype, double value) { return b.literal(Tensor::from_doubles(dtype, {}, {value})); }

Value dims_tensor(Builder& b, const Shape& values, DType dtype) {
  if (is_float(dtype)) return cast(b, dims_tensor(b, values), dtype);
  return b.add(op::Dims{dtype, {std::ssize(values)}, values});
}

Value dim_scalar(Builder& b, const Dim& value, DType dtype) {
  if (value.is_constant()) return b.literal(Tensor::from_ints(dtype, {}, {value.value()}));
  return cast(b, b.add(op::Dims{DType::kInt64, {}, {value}}), dtype);
}

Value full(Builder& b, DType dtype, const Shape& shape, double value) {
  return b.add(op::Expand{shape}, {scalar(b, dtype, value)});
}

Value unary(Builder& b, UnaryFn fn, Value x) { return b.add(op::Unary{fn}, {x}); }
Value binary(Builder& b, BinaryFn fn, Value x, Value y) { return b.add(op::Binary{fn}, {x, y}); }
Value binary(Builder& b, BinaryFn fn, Value x, double y) { return binary(b, fn, x, scalar(b, x.dtype(), y)); }
Value binary(Builder& b, BinaryFn fn, double x, Value y) { return binary(b, fn, scalar(b, y.dtype(), x), y); }
Value where(Builder& b, Value condition, Value x, Value y) { return b.add(op::Where{}, {condition, x, y}); }
Value cast(Builder& b, Value x, DType to) { return b.add(op::Cast{to}, {x}); }
Value clip(Builder& b, Value x, double low, double high) { return minimum(b, maximum(b, x, low), high); }

Value arange(Builder& b, Value start, Value limit, Value step, DType counted_in) {
  const DType dtype = start.dtype();
  for (Value* bound : {&start, &limit, &step}) *bound = reshape(b, *bound, {});
  Dim count;
  if (is_float(dtype)) {
    const auto wide = [&](Value x) { return cast(b, x, counted_in); };
    const Value steps = unary(b, UnaryFn::kCeil, divide(b, wide(sub(b, limit, start)), wide(step)));
    // Exporters often count up to a size in floats; the count is then that size.
    const auto first = start.scalar();
    const auto size =
        limit.as<op::Cast>() && is_integer(limit.input(0).dtype()) ? b.known_dims(limit.input(0)) : std::nullopt;
    count = size && first == 0 && step.scalar() == 1 ? (*size)[0] : b.dims(cast(b, steps, DType::kInt64))[0];
  } else {
    const Dim first = b.dims(start)[0], last = b.dims(limit)[0], stride = b.dims(step)[0];
    if (stride == 0) refuse("a range's step is zero");
    count = ceil_div(last - first, stride);
  }
  Value values = cast(b, b.add(op::Iota{max(count, 0)}), dtype);
  if (step.scalar() != 1) values = mul(b, values, step);
  return start.scalar() == 0 ? values : add(b, values, start);
}

Value reduce(Builder& b, ReduceFn fn, Value x, const Ints& axes, bool keep_dims) {
  const Ints sorted = normalize_axes(axes, x.rank());
  const Value reduced = b.add(op::Reduce{fn, sorted}, {x});
  return keep_dims ? reduced : squeeze(b, reduced, sorted);
}

Value matmul(Builder& b, Value x, Value y) {
  if (x.rank() == 0 || y.rank() == 0) refuse("a matrix product does not take scalars");
  if (y.rank() == 1) return squeeze(b, matmul(b, x, unsqueeze(b, y, {1})), {-1});
  if (x.rank() == 1) return squeeze(b, matmul(b, unsqueeze(b, x, {0}), y), {-2});
  return b.add(op::MatMul{}, {x, y});
}

Value softmax(Builder& b, Value x, std::int64_t axis, bool log) {
  return b.add(op::Softmax{normalize_axis(axis, x.rank()), log}, {x});
}

Value rotate_pairs(Builder& b, Value x, Value cos, Value sin, int axis) {
  const Value signs = b.literal(Tensor::from_doubles(sin.dtype(), {2}, {-1, 1}));
  const Value signed_sin = mul(b, sin, along_axis(b, signs, 0, -axis));
  const Value straight = mul(b, x, cos);
  return add(b, straight, mul(b, slice(b, x, axis, {}, {}, -1), signed_sin));
}

Value batch_norm(Builder& b, Value x, std::int64_t axis, Value gamma, Value beta, Value mean, Value variance,
                 double epsilon) {
  const auto wide = [&](Value v) { return cast(b, v, compute_type(x.dtype())); };
  const Value deviation = unary(b, UnaryFn::kSqrt, add(b, wide(variance), epsilon));
  const Value scale = gamma ? divide(b, wide(gamma), deviation) : unary(b, UnaryFn::kReciprocal, deviation);
  const Value moved = mul(b, wide(mean), scale);
  const Value shift = beta ? sub(b, wide(beta), moved) : unary(b, UnaryFn::kNeg, moved);
  const auto per_channel = [&](Value v) { return along_axis(b, cast(b, v, x.dtype()), axis, x.rank()); };
  const Value scaled = mul(b, x, per_channel(scale));
  return add(b, scaled, per_channel(shift));
}

Value local_response_norm(Builder& b, Value x, std::int64_t axis, std::int64_t before, std::int64_t after, double bias,
                          double alpha, double beta) {
  // The channels become the one spatial axis of an average pool.
  const Value wide = cast(b, move_axis(b, x, axis, -1), compute_type(x.dtype()));
  const Value rows = unsqueeze(b, flatten(b, mul(b, wide, wide), wide.rank() - 1), {2});
  const std::int64_t width = (Dim(before) + after + 1).value();
  const Value mean = b.add(op::Pool{PoolFn::kAverage, {width}, {{1}, {1}, {before}, {after}}, {0}, true}, {rows});
  const Value base = add(b, mul(b, reshape(b, mean, wide.shape()), alpha * static_cast<double>(width)), bias);
  return move_axis(b, cast(b, divide(b, wide, binary(b, BinaryFn::kPow, base, beta)), x.dtype()), -1, axis);
}

namespace {

/// The distance from a window's first tap to just past its last.
Dim window_span(const Window& window, const Ints& kernel, std::size_t axis) {
  if (kernel.size() != window.strides.size() || kernel.size() != window.dilations.size() || window.strides[axis] < 1) {
    refuse("the kernel {} does not fit the strides {} and dilations {}", to_string(kernel), to_string(window.strides),
           to_string(window.dilations));
  }
  return (Dim(kernel[axis]) - 1) * window.dilations[axis] + 1;
}

}  // namespace

void pad_same(Window& window, Value x, const Ints& kernel, bool odd_first) {
  window.pads_begin.assign(kernel.size(), 0);
  window.pads_end.assign(kernel.size(), 0);
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const Dim span = window_span(window, kernel, i), &size = x.dim(static_cast<std::int64_t>(i) + 1),
              stride = window.strides[i];
    const Dim total = max((ceil_div(size, stride) - 1) * stride + span - size, 0), half = floor_div(total, 2);
    window.pads_begin[i] = odd_first ? total - half : half;
    window.pads_end[i] = total - window.pads_begin[i];
  }
}

Shape ceil_overhang(const Window& window, Value x, const Ints& kernel, bool drop_outside) {
  if (window.pads_begin.size() != kernel.size() || window.pads_end.size() != kernel.size())
    refuse("the pads do not fit the kernel {}", to_string(kernel));
  Shape overhang;
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const Dim span = window_span(window, kernel, i), stride = window.strides[i];
    const Dim through_data = x.dim(static_cast<std::int64_t>(i) + 1) + window.pads_begin[i];
    const Dim slack = through_data + window.pads_end[i] - span;
    Dim last = ceil_div(slack, stride);
    if (drop_outside) last = min(last, floor_div(through_data - 1, stride));
    overhang.push_back(max(last * stride - slack, 0));
  }
  return overhang;
}

}  // namespace kiln
