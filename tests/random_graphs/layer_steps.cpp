// Neural-network layers, whole or spelled out as exporters do.
#include <algorithm>
#include <cmath>

#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

/// Weights of this magnitude keep a sum of `terms` products as large as one operand.
double magnitude_for(std::int64_t terms) { return std::sqrt(3.0 / static_cast<double>(terms)); }

bool is_narrow(const Dim& size) { return size.is_constant() && size.value() > 0 && size.value() <= 128; }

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
    x = g.m.add(pad, {x, scalar(g.m, kF32, g.chance(0.8) ? 0 : 1)});
  }
  const Value y = layer(first ? to_channels_last(g.m, x) : x);
  g.keep(first ? to_channels_first(g.m, y) : y);
  if (g.chance(0.5)) return;
  const Value z = g.items().back().value;
  if (z.rank() != y.rank() || !is_narrow(z.dim(first ? 1 : -1))) return;
  const Ints channels = {z.dim(first ? 1 : -1).value()};
  const Value variance = g.m.weight(kF32, channels, {0.5, 1.5}), gamma = g.weight(channels);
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
  return g.weight(shape, magnitude_for(element_count(kernel) * shape.back()));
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

Value project(Generator& g, Value x, std::int64_t width) {
  const std::int64_t depth = x.dim(-1).value();
  const bool transposed = g.chance(0.5);
  const Value weights = g.weight(transposed ? Ints{width, depth} : Ints{depth, width}, magnitude_for(depth));
  const Value sums = g.m.add(op::MatMul{transposed}, {x, weights});
  return g.chance(0.7) ? add(g.m, sums, g.weight({width}, 0.5)) : sums;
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

void step_softmax(Generator& g, const Item& x) {
  g.keep(softmax(g.m, x.value, g.chance(0.5) ? -1 : g.axis_of(x.value), g.chance(0.3)));
}

/// A large epsilon keeps a row that is nearly constant from magnifying rounding errors.
void step_norm(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  const Ints axes = g.chance(0.5) ? Ints{x.rank() - 1} : g.axes_of(x);
  const double epsilon = g.one_of({0.125, 0.5});
  const bool rms = g.chance(0.3);
  if (g.chance(0.5)) {
    std::vector<Value> operands = {x};
    for (std::int64_t more = g.between(0, 2); more > 0; --more) operands.push_back(g.partner(x).value);
    return g.keep(m.add(op::Norm{axes, epsilon, rms}, operands));
  }
  if (!std::all_of(axes.begin(), axes.end(), [&](auto axis) { return is_filled(x, axis); })) return;
  const Ints mean_axes = g.chance(0.9) ? axes : Ints{axes[0]};
  const Value centred = rms ? x : sub(m, x, reduce(m, ReduceFn::kMean, x, mean_axes, true));
  const Value squares = g.chance(0.5) ? mul(m, centred, centred) : binary(m, BinaryFn::kPow, centred, 2.0);
  const Value deviation = unary(m, UnaryFn::kSqrt, add(m, reduce(m, ReduceFn::kMean, squares, axes, true), epsilon));
  if (g.chance(0.2)) g.keep(g.chance(0.5) ? centred : deviation);
  g.keep(g.chance(0.5) ? divide(m, centred, deviation) : mul(m, centred, unary(m, UnaryFn::kReciprocal, deviation)));
}

void step_attention(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  if (x.rank() != 3 || !is_narrow(x.dim(2)) || !is_filled(x, 1) || x.dim(1).min() > 80) return;
  const std::int64_t heads = g.between(1, 2), depth = g.one_of({1, 5, 8, 16, 32});
  const Dim batch = x.dim(0), length = x.dim(1);
  const auto part = [&] { return reshape(m, project(g, x, heads * depth), {batch, length, heads, depth}); };
  const Value q = part(), k = part(), v = part();
  const double scale = g.one_of({0.5, 1.0}) / std::sqrt(depth);
  const bool causal = g.chance(0.3);
  const Value bias = g.chance(0.5) ? reshape(m, narrow(m, x, 2, 0, 1), {batch, 1, 1, length}) : Value();
  g.spreads_nan = true;
  Value mixed;
  if (g.chance(0.3)) {
    mixed = m.add(op::Attention{scale, causal}, bias ? std::vector{q, k, v, bias} : std::vector{q, k, v});
  } else {
    Value scores = mul(m, matmul(m, transpose(m, q, {0, 2, 1, 3}), transpose(m, k, {0, 2, 3, 1})), scale);
    if (bias) scores = add(m, scores, bias);
    const Value positions = m.add(op::Iota{length}), hidden = less_than(m, unsqueeze(m, positions, {1}), positions);
    if (causal) scores = where(m, hidden, scalar(m, kF32, g.one_of({-HUGE_VAL, -1e4, -1.0})), scores);
    const Value weights = softmax(m, scores, g.chance(0.9) ? -1 : -2);
    if (g.chance(0.1)) g.keep(weights);
    mixed = transpose(m, matmul(m, weights, transpose(m, v, {0, 2, 1, 3})), {0, 2, 1, 3});
  }
  g.keep(reshape(m, mixed, {batch, length, heads * depth}));
}

}  // namespace

std::vector<Step> layer_steps() {
  return {step_conv, step_conv,   step_conv,      step_conv,     step_conv_transpose, step_pool,
          step_pool, step_resize, step_dense,     step_dense,    step_product,        step_softmax,
          step_norm, step_norm,   step_attention, step_attention};
}

}  // namespace kiln::harness
