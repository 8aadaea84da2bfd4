// Blocks of an image network that a back end may run as one kernel, or in one buffer.
#include <span>

#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

/// With a bias. A `size` of 0 takes any window.
Value biased_conv(Generator& g, Value x, std::int64_t outputs, std::int64_t size, std::int64_t groups = 1) {
  Ints shape;
  Window window = Window::plain(x.rank() - 2);
  if (size == 0) {
    window = random_window(g, x, shape, false);
  } else {
    shape.assign(x.rank() - 2, size);
    window.pads_begin = window.pads_end = Shape(x.rank() - 2, size / 2);
  }
  shape.insert(shape.begin(), outputs);
  shape.push_back(x.dim(-1).value() / groups);
  g.spreads_nan = true;
  const Value weights = random_weights(g, shape, element_count(shape) / outputs, 0);
  return add(g.m, g.m.add(op::Conv{window, groups}, {x, weights}), g.weight({outputs}, 0.5));
}

Value active_conv(Generator& g, Value x, std::int64_t outputs, std::int64_t size, std::int64_t groups = 1) {
  return g.maybe_keep(unary(g.m, UnaryFn::kRelu, biased_conv(g, x, outputs, size, groups)));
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

/// Each layer reads the results of all those before it, as in DenseNet; or two results, as in a U-Net.
void step_dense_block(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value image) {
    const std::int64_t growth = g.one_of({12, 32, 64});
    std::vector<Value> parts = {active_conv(g, image, g.one_of({32, 64}), 1)};
    for (std::int64_t layers = g.between(2, growth == 64 ? 2 : 4); layers > 0; --layers) {
      Value all = parts.size() == 1 ? parts[0] : g.maybe_keep(concat(g.m, parts, -1));
      if (growth < 64) all = unary(g.m, UnaryFn::kRelu, mul(g.m, all, g.weight({all.dim(-1).value()})));
      parts.insert(g.chance(0.9) ? parts.end() : parts.begin(), biased_conv(g, all, growth, g.one_of({1, 1, 3})));
    }
    return biased_conv(g, concat(g.m, parts, -1), g.width(), 1);
  });
}

/// Either pointwise layer may be missing.
void step_separable_block(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value image) {
    const std::int64_t narrow = g.one_of({8, 16, 40}), wide = g.one_of({64, 72, 128});
    const Value x = g.chance(0.8) ? active_conv(g, image, narrow, 1) : image;
    const Value expanded = g.chance(0.8) ? active_conv(g, x, wide, 1) : x;
    const std::int64_t hidden = expanded.dim(-1).value();
    const Value filtered = active_conv(g, expanded, hidden, g.one_of({0, 3, 5}), hidden);
    if (g.chance(0.2)) return filtered;
    const Value y = biased_conv(g, filtered, narrow, 1);
    return y.shape() == x.shape() ? add(g.m, x, y) : y;
  });
}

/// A ResNet's block, and the first layer of the next.
void step_bottleneck(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value image) {
    const std::int64_t narrow = g.one_of({32, 40, 64}), wide = g.one_of({64, 72, 128});
    const Value x = active_conv(g, image, narrow, 1);
    Value y = biased_conv(g, active_conv(g, x, narrow, g.one_of({1, 3})), wide, 1);
    if (g.chance(0.6)) y = add(g.m, y, g.maybe_keep(biased_conv(g, x, wide, 1)));
    return biased_conv(g, g.maybe_keep(unary(g.m, UnaryFn::kRelu, y)), narrow, 1);
  });
}

void step_pooled_conv(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value image) {
    const Value y = active_conv(g, image, g.one_of({24, 32, 64}), g.one_of({0, 1, 3}));
    op::Pool pool{g.chance(0.9) ? PoolFn::kMax : PoolFn::kAverage};
    pool.window = random_window(g, y, pool.kernel, false);
    pool.overhang = g.chance(0.3) ? ceil_overhang(pool.window, y, pool.kernel, true) : Shape(pool.kernel.size());
    return biased_conv(g, g.m.add(pool, {y}), 16, 1);
  });
}

void step_normalised_channels(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value image) {
    const std::int64_t wide = g.one_of({64, 72, 128});
    const Value x = g.maybe_keep(project(g, active_conv(g, image, 32, 1), wide));
    return project(g, g.m.add(op::Norm{{x.rank() - 1}, 0.125}, {x, g.weight({wide})}), g.width());
  });
}

/// Each group's channels lie between those of the others.
void step_normalised_groups(Generator& g, const Item& item) {
  on_image(g, item.value, [&](Value image) {
    const std::int64_t channels = g.one_of({64, 72, 96}), groups = g.one_of<std::int64_t>({1, 4, 8, channels});
    const Value x = biased_conv(g, image, channels, 1);
    const Dim pixels = product(std::span(x.shape()).subspan(1, x.rank() - 2));
    const Value grouped = reshape(g.m, x, {x.dim(0), pixels, groups, channels / groups});
    const Value y = reshape(g.m, g.m.add(op::Norm{{1, 3}, 0.25}, {grouped}), x.shape());
    const Value scaled = mul(g.m, y, g.chance(0.7) ? g.weight({channels}) : g.partner(y).value);
    return mul(g.m, scaled, unary(g.m, UnaryFn::kSigmoid, scaled));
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

}  // namespace

std::vector<Step> block_steps() {
  return {step_squeeze_and_excite,  step_channel_block,     step_dense_block,
          step_separable_block,     step_bottleneck,        step_pooled_conv,
          step_normalised_channels, step_normalised_groups, step_upsampled_conv};
}

std::vector<Step> large_image_steps() {
  return {step_separable_block, step_separable_block, step_normalised_groups, step_pooled_conv};
}

}  // namespace kiln::harness
