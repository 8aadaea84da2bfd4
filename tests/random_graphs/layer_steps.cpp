// Convolutions, pools and matrix products.
#include <algorithm>
#include <cmath>

#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

/// They keep a sum of `terms` products as large as one operand.
Value random_weights(Generator& g, const Ints& shape, std::int64_t terms, int output_axis) {
  const double magnitude = std::sqrt(3.0 / static_cast<double>(terms));
  if (!g.quantised_weights) return g.weight(shape, magnitude);
  Ints along(shape.size(), 1);
  along[output_axis] = g.chance(0.5) ? shape[output_axis] : 1;
  std::vector<double> steps(along[output_axis]);
  for (double& step : steps) step = std::exp2(std::floor(std::log2(magnitude / 100)) + g.between(0, 1));
  const Value scales = g.m.literal(Tensor::from_doubles(g.dtype, along, steps));
  const DType stored = *g.quantised_weights;
  return g.m.add(op::Dequantize{}, {g.m.weight(stored, shape, {-128, 127}), scales, scalar(g.m, stored, 0)});
}

/// Runs `layer`, which takes channels last, on an image in either layout.
template <class Layer>
void on_image(Generator& g, Value x, const Layer& layer) {
  if (x.rank() < 3 || x.rank() > 5) return;
  const bool first = is_narrow(x.dim(1)) && (!is_narrow(x.dim(-1)) || g.chance(0.5));
  const int first_spatial = first ? 2 : 1;
  for (int axis = first_spatial; axis < first_spatial + x.rank() - 2; ++axis) {
    if (!is_filled(x, axis)) return;
  }
  if (!first && !is_narrow(x.dim(-1))) return;
  if (g.chance(0.15)) {
    op::Pad pad{PadMode::kConstant, Shape(x.rank()), Shape(x.rank())};
    pad.begin[first_spatial] = g.between(0, 2), pad.end[first_spatial] = g.between(0, 1);
    x = g.m.add(pad, {x, scalar(g.m, g.dtype, g.chance(0.8) ? 0 : 1)});
  }
  const Value y = layer(first ? to_channels_last(g.m, x) : x);
  g.keep(first ? to_channels_first(g.m, y) : y);
  if (g.chance(0.5)) return;
  const Value z = g.items().back().value;
  if (z.rank() != y.rank() || !is_narrow(z.dim(first ? 1 : -1))) return;
  const Ints channels = {z.dim(first ? 1 : -1).value()};
  const Value variance = g.m.weight(g.dtype, channels, {0.5, 1.5}), gamma = g.weight(channels);
  g.keep(batch_norm(g.m, z, first ? 1 : -1, gamma, g.weight(channels, 0.5), g.weight(channels, 0.25), variance, 1e-3));
}

/// Padded enough to fit the smallest input, but never by a whole window.
Window random_window(Generator& g, Value x, Ints& kernel, bool dilates) {
  const int axes = x.rank() - 2;
  Window window = Window::plain(axes);
  const bool usual = g.chance(0.6);
  const std::int64_t size = g.one_of({1, 3, 3}), stride = g.one_of({1, 1, 2});
  for (int i = 0; i < axes; ++i) {
    kernel.push_back(usual ? size : g.between(1, axes == 3 ? 2 : 4));
    window.strides[i] = usual ? stride : g.between(1, 3);
    window.dilations[i] = usual || !dilates ? 1 : g.between(1, 2);
    const std::int64_t reach = (kernel[i] - 1) * window.dilations[i];
    const std::int64_t before = usual ? reach / 2 : g.between(0, reach),
                       needed = reach + 1 - before - x.dim(i + 1).min();
    window.pads_begin[i] = before;
    window.pads_end[i] = usual ? before : g.between(std::max<std::int64_t>(needed, 0), reach);
  }
  return window;
}

Value random_filters(Generator& g, Value x, const Ints& kernel, std::int64_t& groups) {
  const std::int64_t channels = x.dim(-1).value();
  groups = g.chance(0.2) ? channels : g.chance(0.2) && channels % 2 == 0 ? 2 : 1;
  Ints shape = {groups == channels && groups > 1 ? channels * g.one_of({1, 1, 1, 2})
                : groups == 1 && g.chance(0.4)   ? channels
                                                 : groups * g.width()};
  shape.insert(shape.end(), kernel.begin(), kernel.end());
  shape.push_back(channels / groups);
  return random_weights(g, shape, element_count(kernel) * shape.back(), 0);
}

void step_conv(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value x) {
    Ints kernel;
    op::Conv conv{random_window(g, x, kernel, true)};
    const Value filters = random_filters(g, x, kernel, conv.groups);
    g.spreads_nan = true;
    return g.m.add(conv, {x, filters});
  });
}

void step_conv_transpose(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value x) {
    Ints kernel;
    op::ConvTranspose conv{random_window(g, x, kernel, true)};
    for (Dim& pad : conv.window.pads_end) pad = g.between(-1, 0);
    const Value filters = random_filters(g, x, kernel, conv.groups);
    g.spreads_nan = true;
    return g.m.add(conv, {x, filters});
  });
}

void step_pool(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value x) {
    op::Pool pool{g.one_of({PoolFn::kMax, PoolFn::kAverage})};
    pool.window = random_window(g, x, pool.kernel, false);
    pool.overhang = g.chance(0.3) ? ceil_overhang(pool.window, x, pool.kernel, true) : Shape(pool.kernel.size());
    pool.count_padding = g.chance(0.5);
    return g.m.add(pool, {x});
  });
}

void step_resize(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value x) {
    using enum Interpolation;
    using enum ResizeCoordinates;
    op::Resize resize{x.shape(), std::vector<double>(x.rank()), g.one_of({kNearest, kLinear, kLinear, kCubic}),
                      g.one_of({kHalfPixel, kAlignCorners, kAsymmetric}), NearestRounding::kFloor};
    for (int axis = 1; axis < x.rank() - 1; ++axis) {
      resize.shape[axis] = resize.interpolation == kNearest || g.chance(0.5) ? x.dim(axis) * 2 : g.between(1, 7);
    }
    g.spreads_nan = true;
    return g.m.add(resize, {x});
  });
}

void step_dense(Generator& g, const Item& x) {
  if (x.value.rank() < 2 || !is_narrow(x.value.dim(-1))) return;
  for (int count = g.one_of({1, 1, 1, 3}); count > 0; --count) {
    g.keep(project(g, x.value, g.chance(0.4) ? x.value.dim(-1).value() : g.width()));
  }
}

/// Both operands are computed.
void step_product(Generator& g, const Item& item) {
  const Value x = item.value;
  if (x.rank() < 2) return;
  const Value y = expand(g.m, g.partner(x).value, g.chance(0.7) ? x.shape() : Shape{x.dim(-2), x.dim(-1)});
  const bool rows = g.chance(0.5);
  if (x.dim(rows ? -2 : -1).min() > 128) return;
  const Value sums = rows ? matmul(g.m, move_axis(g.m, x, -1, -2), y) : matmul(g.m, x, move_axis(g.m, y, -1, -2));
  g.keep(mul(g.m, sums, 0.0625));
}

/// Quantised input and weights. Scales are powers of two, so that the sums are exact and round one way.
void step_quantised_layer(Generator& g, const Item& x) {
  if (!x.exact) return;
  const auto on_grid = [&](Value real, double step) {
    const bool is_signed = g.chance(0.6);
    const Value scale = scalar(g.m, g.dtype, step);
    const Value zero = scalar(g.m, is_signed ? kI8 : kU8, is_signed ? g.one_of({0, 0, -5}) : g.one_of({0, 120}));
    return g.m.add(op::Dequantize{}, {g.m.add(op::Quantize{}, {real, scale, zero}), scale, zero});
  };
  const Item operand{on_grid(x.value, g.one_of({0.125, 0.0078125}))};
  g.keep(operand.value);
  g.quantised_weights = kI8;
  g.one_of<Step>({step_conv, step_conv, step_conv_transpose, step_dense})(g, operand);
  g.quantised_weights.reset();
  const Value sums = g.items().back().value;
  const Value moved = sums.as<op::Transpose>() ? sums.input(0) : sums;
  if (is_product(moved.node().op) && moved.input(1).as<op::Dequantize>()) g.keep(on_grid(sums, 0.0078125));
}

/// The same in FP8, whose sums are too long for a float32 to round them one way.
void step_fp8_layer(Generator& g, const Item& x) {
  if (!x.exact) return;
  const Value scale = scalar(g.m, g.dtype, g.one_of({0.125, 0.00390625})), zero = scalar(g.m, DType::kFloat8E4M3FN, 0);
  const Item operand{g.m.add(op::Dequantize{}, {g.m.add(op::Quantize{}, {x.value, scale, zero}), scale, zero})};
  g.keep(operand.value);
  g.quantised_weights = zero.dtype();
  g.one_of<Step>({step_conv, step_conv, step_conv_transpose, step_dense})(g, operand);
  g.quantised_weights.reset();
}

void step_activation(Generator& g, const Item& x) {
  const Value sum = g.chance(0.5) ? add(g.m, x.value, g.partner(x.value).value) : x.value;
  g.keep(g.chance(0.7) ? unary(g.m, UnaryFn::kRelu, sum) : mul(g.m, sum, unary(g.m, UnaryFn::kSigmoid, sum)));
}

void step_squeeze_and_excite(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value x) {
    const Value means = reduce(g.m, ReduceFn::kMean, x, axis_range(1, x.rank() - 1), true);
    const Value hidden = g.chance(0.6) ? unary(g.m, UnaryFn::kRelu, project(g, means, g.width())) : means;
    return mul(g.m, x, unary(g.m, UnaryFn::kSigmoid, project(g, hidden, x.dim(-1).value())));
  });
}

/// Convolutions between which channels are joined, shuffled, split and added, as in ShuffleNet and DenseNet.
void step_channel_block(Generator& g, const Item& item) {
  Model& m = g.m;
  on_image(g, item.value, [&](Value x) {
    const auto convolve = [&](Value from, std::int64_t outputs, bool is_depthwise) {
      Ints shape(from.rank(), 1);
      shape[0] = outputs, shape.back() = is_depthwise ? 1 : from.dim(-1).value();
      const op::Conv conv{Window::plain(from.rank() - 2), is_depthwise ? outputs : 1};
      return add(m, m.add(conv, {from, random_weights(g, shape, shape.back(), 0)}), g.weight({outputs}, 0.5));
    };
    const std::int64_t half = g.one_of({1, 5, 8, 13, 16});
    std::vector<Value> parts = {convolve(x, half, false), convolve(x, half, false)};
    for (std::int64_t turns = g.between(1, 3); turns > 0; --turns) {
      const Value all = concat(m, parts, -1);
      if (g.chance(0.1)) g.keep(all);
      if (g.chance(0.3)) {
        parts.push_back(convolve(all, half, false));
        continue;
      }
      Shape grouped = all.shape();
      grouped.back() = std::ssize(parts);
      grouped.emplace_back(half);
      const Value shuffled = reshape(m, move_axis(m, reshape(m, all, grouped), -1, -2), all.shape());
      parts = split(m, shuffled, -1, Shape(parts.size(), half));
      parts.back() = convolve(unary(m, UnaryFn::kRelu, parts.back()), half, g.chance(0.4));
      if (g.chance(0.3)) parts.back() = add(m, parts.back(), g.chance(0.7) ? parts[0] : g.partner(parts[0]).value);
    }
    return convolve(concat(m, parts, -1), g.width(), false);
  });
}

/// Layers that a GPU may run as one kernel, and sometimes a second reader of a result in the middle.
void step_fusible_block(Generator& g, const Item& item) {
  const auto maybe_kept = [&](Value value) {
    if (g.chance(0.2)) g.keep(value);
    return value;
  };
  const auto convolve = [&](Value x, std::int64_t outputs, bool is_pointwise, std::int64_t groups = 1) {
    Ints kernel(is_pointwise ? x.rank() - 2 : 0, 1);
    const Window window = is_pointwise ? Window::plain(x.rank() - 2) : random_window(g, x, kernel, false);
    kernel.insert(kernel.begin(), outputs);
    kernel.push_back(x.dim(-1).value() / groups);
    const Value y =
        g.m.add(op::Conv{window, groups}, {x, random_weights(g, kernel, element_count(kernel) / outputs, 0)});
    g.spreads_nan = true;
    return maybe_kept(unary(g.m, UnaryFn::kRelu, add(g.m, y, g.weight({outputs}, 0.5))));
  };
  on_image(g, item.value, [&](Value image) {
    const std::int64_t narrow = g.one_of({8, 32, 40}), wide = g.one_of({64, 72, 128});
    const Value x = convolve(image, narrow, true);
    Ints kernel;
    switch (g.between(0, 4)) {
      case 0:
        return convolve(convolve(convolve(x, wide, true), wide, false, wide), narrow, true);
      case 1:
        return convolve(convolve(convolve(x, 32, false), wide, true), narrow, true);
      case 2: {
        const Value y = convolve(x, narrow, true);
        const Window window = random_window(g, y, kernel, false);
        return g.m.add(op::Pool{PoolFn::kMax, kernel, window, Shape(kernel.size())}, {y});
      }
      case 3:
        return project(g, g.m.add(op::Norm{{x.rank() - 1}, 1e-2}, {maybe_kept(project(g, x, wide)), g.weight({wide})}),
                       narrow);
      default:
        const Value gate = unary(g.m, UnaryFn::kSigmoid, project(g, x, narrow));
        return mul(g.m, maybe_kept(project(g, x, narrow)), gate);
    }
  });
}

void step_upsampled_conv(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value x) {
    if (x.rank() != 4) return x;
    const op::Resize resize{{x.dim(0), x.dim(1) * 2, x.dim(2) * 2, x.dim(3)},
                            {1, 2, 2, 1},
                            Interpolation::kNearest,
                            g.one_of({ResizeCoordinates::kAsymmetric, ResizeCoordinates::kHalfPixel}),
                            g.one_of({NearestRounding::kFloor, NearestRounding::kRoundPreferFloor})};
    const std::int64_t channels = x.dim(3).value();
    const Value weights = random_weights(g, {g.width(), 3, 3, channels}, 9 * channels, 0);
    g.spreads_nan = true;
    return g.m.add(op::Conv{{{1, 1}, {1, 1}, {1, 1}, {1, 1}}}, {g.m.add(resize, {x}), weights});
  });
}

void step_flatten_into_dense(Generator& g, const Item& x) {
  if (x.value.rank() < 3) return;
  const Value rows = flatten(g.m, x.value, 1);
  if (rows.dim(1).is_constant() && rows.dim(1) != 0) g.keep(project(g, rows, g.width()));
}

}  // namespace

Value project(Generator& g, Value x, std::int64_t width) {
  const std::int64_t depth = x.dim(-1).value();
  const bool transposed = g.chance(0.5);
  const Value weights = random_weights(g, transposed ? Ints{width, depth} : Ints{depth, width}, depth, !transposed);
  const Value sums = g.m.add(op::MatMul{transposed}, {x, weights});
  return g.chance(0.7) ? add(g.m, sums, g.weight({width}, 0.5)) : sums;
}

std::vector<Step> layer_steps() {
  return {step_conv,
          step_conv,
          step_conv,
          step_conv_transpose,
          step_pool,
          step_pool,
          step_resize,
          step_dense,
          step_dense,
          step_product,
          step_fp8_layer,
          step_quantised_layer,
          step_flatten_into_dense};
}

std::vector<Step> network_steps() {
  return {step_conv,
          step_conv,
          step_conv,
          step_conv,
          step_conv,
          step_activation,
          step_activation,
          step_activation,
          step_pool,
          step_conv_transpose,
          step_squeeze_and_excite,
          step_channel_block,
          step_fusible_block,
          step_upsampled_conv,
          step_fp8_layer,
          step_quantised_layer};
}

}  // namespace kiln::harness
