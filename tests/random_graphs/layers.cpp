// The weights, windows and layouts that steps share.
#include <algorithm>
#include <cmath>
#include <utility>

#include "random_graphs/generator.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {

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

void on_image(Generator& g, Value x, const std::function<Value(Value)>& layer) {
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

Value packed_rows(Generator& g, std::int64_t rows, std::int64_t depth) {
  const op::Unpack unpack{g.one_of({2, 4, 4, 4, 8, 8}), g.one_of({16, 32, 32, 64, 128}), depth, g.dtype, g.chance(0.2)};
  if (unpack.rounds_activations) g.allowed_error = std::max(g.allowed_error, 0.1);
  const std::int64_t blocks = ceil_div(depth, unpack.block);
  const double levels = 1 << unpack.bits, scale = 5 / levels / std::sqrt(depth);
  const Value codes = g.m.weight(kU8, {rows, blocks * unpack.block * unpack.bits / 8});
  std::vector<Value> parts = {codes, g.m.weight(g.one_of({kBF16, g.dtype}), {rows, blocks}, {-scale, scale})};
  // Zero points near the middle keep a block from adding up to much more than one of its weights.
  if (g.chance(0.6))
    parts.push_back(g.m.weight(g.one_of({kU8, kU8, g.dtype}), {rows, blocks},
                               {std::floor(0.375 * levels), std::floor(0.625 * levels)}));
  return g.m.add(unpack, parts);
}

Value project(Generator& g, Value x, std::int64_t width) {
  const std::int64_t depth = x.dim(-1).value();
  const bool transposed = g.chance(0.5), packs = g.packs_weights && !g.quantised_weights && g.chance(0.8);
  const Ints shape = transposed ? Ints{width, depth} : Ints{depth, width};
  Value sums;
  // Weights that are packed or scaled along the other axis are near misses: no kernel decodes those.
  if (packs && g.chance(0.7)) {
    const bool is_by_rows = transposed || g.chance(0.8);
    sums =
        g.m.add(op::MatMul{is_by_rows}, {x, is_by_rows ? packed_rows(g, width, depth) : packed_rows(g, depth, width)});
  } else {
    const std::optional<DType> before = std::exchange(g.quantised_weights, packs ? kI8 : g.quantised_weights);
    const int scaled_axis = packs && g.chance(0.2) ? transposed : !transposed;
    sums = g.m.add(op::MatMul{transposed}, {x, random_weights(g, shape, depth, scaled_axis)});
    g.quantised_weights = before;
  }
  return g.chance(0.7) ? add(g.m, sums, g.weight({width}, 0.5)) : sums;
}

}  // namespace kiln::harness
