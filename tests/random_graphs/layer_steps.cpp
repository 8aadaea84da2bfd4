// Convolutions, pools and matrix products.
#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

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

/// Activations between 8-bit tensors. They are exact, so that each rounding has one answer.
void step_byte_functions(Generator& g, const Item& x) {
  if (!x.exact) return;
  const auto on_grid = [&](Value real) {
    const Value scale = scalar(g.m, g.dtype, g.one_of({0.0625, 0.03125})), zero = scalar(g.m, g.one_of({kI8, kU8}), 50);
    const Value bytes = g.m.add(op::Quantize{}, {real, scale, zero});
    return g.maybe_keep(g.m.add(op::Dequantize{}, {bytes, scale, zero}));
  };
  const Value first = on_grid(where(g.m, unary(g.m, UnaryFn::kIsNan, x.value), scalar(g.m, g.dtype, 0), x.value));
  const Value gate = on_grid(clip(g.m, add(g.m, first, 0.5), 0, 1));
  g.keep(on_grid(maximum(g.m, gate, g.chance(0.8) ? unary(g.m, UnaryFn::kNeg, first) : x.value)));
}

void step_activation(Generator& g, const Item& x) {
  const Value sum = g.chance(0.5) ? add(g.m, x.value, g.partner(x.value).value) : x.value;
  g.keep(g.chance(0.7) ? unary(g.m, UnaryFn::kRelu, sum) : mul(g.m, sum, unary(g.m, UnaryFn::kSigmoid, sum)));
}

void step_flatten_into_dense(Generator& g, const Item& x) {
  if (x.value.rank() < 3) return;
  const Value rows = flatten(g.m, x.value, 1);
  if (rows.dim(1).is_constant() && rows.dim(1) != 0) g.keep(project(g, rows, g.width()));
}

}  // namespace

std::vector<Step> layer_steps() {
  return {step_conv,           step_conv,
          step_conv,           step_conv_transpose,
          step_pool,           step_pool,
          step_resize,         step_dense,
          step_dense,          step_product,
          step_fp8_layer,      step_quantised_layer,
          step_byte_functions, step_flatten_into_dense};
}

std::vector<Step> network_steps() {
  return {step_conv,           step_conv,       step_conv,           step_conv, step_conv,
          step_activation,     step_activation, step_activation,     step_pool, step_conv_transpose,
          step_byte_functions, step_fp8_layer,  step_quantised_layer};
}

}  // namespace kiln::harness
