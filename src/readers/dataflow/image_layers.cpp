#include <algorithm>
#include <cmath>

#include "readers/dataflow/layers.hpp"

namespace kiln::dataflow {
namespace {

/// One axis of an adaptive pool whose cells differ in size.
Value pool_cells(Builder& b, Value x, ReduceFn fn, std::int64_t axis, const Dim& count) {
  const Dim size = x.dim(axis);
  if (size == count) return x;
  constexpr std::int64_t kMostCells = 4096;
  if (!count.is_constant() || count.value() > kMostCells)
    unsupported(format("adaptive pooling to the size {}", to_string(count)));
  Values cells;
  for (std::int64_t i = 0; i < count.value(); ++i) {
    const Dim start = floor_div(size * i, count), end = ceil_div(size * (i + 1), count);
    cells.push_back(reduce(b, fn, narrow(b, x, axis, start, end - start), {axis}, true));
  }
  return concat(b, cells, axis);
}

}  // namespace

Value image_last(Builder& b, Value x, bool channels_last) {
  expect_rank(x, 3, 5);
  return channels_last ? x : to_channels_last(b, x);
}

Value image_back(Builder& b, Value x, bool channels_last) { return channels_last ? x : to_channels_first(b, x); }

Ints spatial_axes(Value x, bool channels_last) {
  expect_rank(x, 3, 5);
  return channels_last ? axis_range(1, x.rank() - 1) : axis_range(2, x.rank());
}

Ints kernel_sizes(Value weights) { return static_sizes(sizes_between(weights, 2, weights.rank())); }

Value add_bias(Builder& b, Value x, Value bias, bool channels_last) {
  return bias ? add(b, x, along_axis(b, bias, channels_last ? -1 : 1, x.rank())) : x;
}

Value deconvolve(Builder& b, Value x, Value weights, const Window& window, std::int64_t groups) {
  expect_rank(weights, x.rank(), x.rank());
  const Value grouped = replace_axes(b, weights, 0, 1, {groups, floor_div(weights.dim(0), groups)});
  const Value filters = replace_axes(b, move_axis(b, grouped, 1, -1), 0, 2, {weights.dim(1) * groups});
  return b.add(op::ConvTranspose{window, groups}, {x, filters});
}

Value adaptive_pool(Builder& b, Value x, PoolFn fn, const Shape& sizes, bool channels_last) {
  const Ints axes = spatial_axes(x, channels_last);
  if (sizes.size() != axes.size()) refuse("the size {} does not fit {}", to_string(sizes), to_string(x.type()));
  const ReduceFn reduction = fn == PoolFn::kMax ? ReduceFn::kMax : ReduceFn::kMean;
  if (sizes == Shape(axes.size(), 1)) return reduce(b, reduction, x, axes, true);

  Ints kernel;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Dim& size = x.dim(axes[i]);
    if (size.is_constant() && sizes[i].is_constant() && sizes[i].value() > 0 && size.value() % sizes[i].value() == 0) {
      kernel.push_back(size.value() / sizes[i].value());
    }
  }
  if (kernel.size() == axes.size()) {
    Window window = Window::plain(static_cast<int>(axes.size()));
    window.strides = kernel;
    const Value pooled = b.add(op::Pool{fn, kernel, window, Shape(axes.size())}, {image_last(b, x, channels_last)});
    return image_back(b, pooled, channels_last);
  }
  for (std::size_t i = 0; i < axes.size(); ++i) x = pool_cells(b, x, reduction, axes[i], sizes[i]);
  return x;
}

Dim scaled_size(const Dim& size, double scale) {
  // Both frameworks multiply in float32.
  if (size.is_constant()) return truncated(static_cast<float>(size.value()) * static_cast<float>(scale));
  for (std::int64_t denominator = 1; denominator <= 1000; ++denominator) {
    const double numerator = scale * static_cast<double>(denominator);
    if (std::fabs(numerator - std::round(numerator)) < 1e-7 * numerator) {
      return floor_div(size * truncated(std::round(numerator)), denominator);
    }
  }
  unsupported(format("scaling a dynamic size by {}", scale));
}

op::Resize over_all_axes(Value image, op::Resize how) {
  if (std::ssize(how.shape) != image.rank() - 2)
    refuse("the size {} does not fit an image of {} axes", to_string(how.shape), image.rank() - 2);
  how.scales.resize(how.shape.size());
  how.shape.insert(how.shape.begin(), image.dim(0));
  how.shape.push_back(image.dim(-1));
  how.scales.insert(how.scales.begin(), 0);
  how.scales.push_back(0);
  return how;
}

Value resize_image(Builder& b, Value x, const op::Resize& how, bool channels_last) {
  const Value image = image_last(b, x, channels_last);
  return image_back(b, b.add(over_all_axes(image, how), {image}), channels_last);
}

Value cell_coordinates(Builder& b, const Dim& height, const Dim& width, DType dtype) {
  const Value columns = expand(b, counting(b, width), {height, width});
  return cast(b, stack(b, {columns, expand(b, counting(b, height, 0, 2), {height, width})}, 2), dtype);
}

Value affine_grid(Builder& b, Value theta, const Shape& plane, bool align_corners) {
  const DType dtype = theta.dtype();
  const auto span = [&](const Dim& size) { return align_corners ? max(size - 1, 1) : size; };
  const Value doubled = affine(b, cell_coordinates(b, plane[0], plane[1], dtype), 2, align_corners ? 0 : 1);
  const Value centred = sub(b, divide(b, doubled, dims_tensor(b, {span(plane[1]), span(plane[0])}, dtype)), 1.0);
  const Value points = concat(b, {centred, full(b, dtype, {plane[0], plane[1], 1}, 1)}, 2);
  return b.add(op::MatMul{true}, {points, unsqueeze(b, theta, {1})});
}

Value group_norm(Builder& b, Value x, const Dim& groups, Value scale, Value bias, double epsilon) {
  const Value grouped = groups == x.dim(1) ? x : replace_axes(b, x, 1, 2, {groups, floor_div(x.dim(1), groups)});
  const auto per_channel = [&](Value values) {
    Shape shape = sizes_between(grouped, 1, grouped.rank() - x.rank() + 2);
    shape.resize(grouped.rank() - 1, 1);
    return reshape(b, values, shape);
  };
  Values operands = {grouped};
  if (scale || bias) operands.push_back(scale ? per_channel(scale) : scalar(b, x.dtype(), 1));
  if (bias) operands.push_back(per_channel(bias));
  return reshape(b, b.add(op::Norm{axis_range(2, grouped.rank()), epsilon}, operands), x.shape());
}

}  // namespace kiln::dataflow
