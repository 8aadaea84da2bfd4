// Convolutions with one filter a channel, over one or two spatial axes.
#include <algorithm>
#include <array>

#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// The kernel is unrolled over every tap and over the pixels between them.
constexpr std::int64_t kMaxDepthwiseTaps = 128, kMaxDepthwiseReach = 48;
constexpr std::int64_t kDepthwiseThreads = 128;

/// The channels and pixels that one thread makes.
struct DepthwiseVariant {
  std::int64_t width = 1, tile_y = 1, tile_x = 1;

  bool operator==(const DepthwiseVariant&) const = default;
  KILN_ATTRIBUTES(width, tile_y, tile_x)
};

struct DepthwiseSizes {
  Dim images, height, width;
  std::int64_t channels = 0, group = 0;

  std::int64_t blocks(const DepthwiseVariant& variant, const Bindings& symbols) const {
    const std::int64_t together = group > 0 ? group : channels;
    const std::int64_t tiles = images.evaluate(symbols) * ceil_div(height.evaluate(symbols), variant.tile_y) *
                               ceil_div(width.evaluate(symbols), variant.tile_x);
    return ceil_div(tiles * (together / variant.width), kDepthwiseThreads) * (channels / together);
  }
};

/// A larger tile loads and converts less for each result, but makes fewer and longer threads.
std::vector<DepthwiseVariant> depthwise_variants(const DepthwiseSizes& sizes, const Ints& kernel, const Window& window,
                                                 int limit, int sm_count, const Bindings& symbols) {
  constexpr std::array<DepthwiseVariant, 8> kTiles = {
      {{2, 1, 1}, {4, 1, 1}, {2, 1, 2}, {4, 1, 2}, {2, 2, 2}, {4, 2, 2}, {4, 2, 4}, {2, 2, 7}}};
  std::vector<std::pair<double, DepthwiseVariant>> ranked;
  for (const auto& [channels, rows, columns] : kTiles) {
    const DepthwiseVariant variant = {std::min<std::int64_t>(channels, limit), kernel[0] == 1 ? 1 : rows, columns};
    const std::int64_t width = variant.width, pixels = variant.tile_y * variant.tile_x, taps = kernel[0] * kernel[1];
    const std::int64_t loads = std::min(pixels * taps, ((variant.tile_y - 1) * window.strides[0] + kernel[0]) *
                                                           ((columns - 1) * window.strides[1] + kernel[1]));
    const std::int64_t live_weights = std::min(kernel[0], (variant.tile_y - 1) * window.strides[0] + 1) * kernel[1];
    const bool listed =
        std::any_of(ranked.begin(), ranked.end(), [&](const auto& entry) { return entry.second == variant; });
    if (listed || (pixels > 1 && (pixels + live_weights) * width > 150)) continue;
    const auto instructions =
        static_cast<double>(60 + loads * (width + 5) + taps * 4 + pixels * (width * (taps + 4) + 20));
    // One warp issues about an instruction in three cycles, and an SM four instructions a cycle.
    const double warps_per_scheduler = static_cast<double>(sizes.blocks(variant, symbols)) / sm_count;
    ranked.emplace_back(instructions * (warps_per_scheduler + 3), variant);
  }
  std::stable_sort(ranked.begin(), ranked.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<DepthwiseVariant> variants;
  for (std::size_t i = 0; i < std::min<std::size_t>(ranked.size(), 4); ++i) variants.push_back(ranked[i].second);
  return variants;
}

}  // namespace

bool is_depthwise(const Node& node) {
  const auto* conv = node.op.as<op::Conv>();
  const Tensor* weights = node.inputs[1].constant();
  if (conv == nullptr || weights == nullptr || weights->size() == 0) return false;
  const Ints& shape = weights->shape();
  if (shape.size() > 4 || shape.size() < 3 || shape.back() != 1 || shape[0] != conv->groups) return false;
  for (std::size_t axis = 0; axis + 2 < shape.size(); ++axis) {
    if (shape[axis + 1] * conv->window.dilations[axis] + conv->window.strides[axis] > kMaxDepthwiseReach) return false;
  }
  return weights->size() / shape[0] <= kMaxDepthwiseTaps && size_of(accumulator_type(weights->dtype())) == 4;
}

Step lower_depthwise(Generator g) {
  const Node& node = g.node();
  const op::Conv& conv = *node.op.as<op::Conv>();
  const Tensor& weights = *node.inputs[1].constant();
  const std::int64_t channels = conv.groups, taps = weights.size() / channels;
  Operand x = strided(node.inputs[0]);
  if (!x.has_dense_rows()) x = dense(node.inputs[0]);
  Window window = conv.window;
  Ints kernel(weights.shape().begin() + 1, weights.shape().end() - 1);
  Shape out(node.output().shape().begin() + 1, node.output().shape().end() - 1);
  g.config().function("input()", g.input(x));
  if (kernel.size() == 1) {  // An image of one row.
    window = {{1, window.strides[0]}, {1, window.dilations[0]}, {0, window.pads_begin[0]}, {0, window.pads_end[0]}};
    kernel.insert(kernel.begin(), 1);
    out.insert(out.begin(), 1);
    x.shape.insert(x.shape.begin() + 1, 1);
    x.strides.insert(x.strides.begin() + 1, 0);
  }
  const DType sum = accumulator_type(x.dtype());
  g.config().function("filters()",
                      g.weights(weights, {weights.data(), weights.dtype(), {taps, channels}, {1, taps}}, sum));
  g.config().type("T", x.dtype());
  g.config().type("Sum", sum);
  g.config().function("axes()", format("Axes<2>{{{}}}", window_axes(g, window, to_shape(kernel), x, out)));
  for (const std::size_t axis : {0, 1}) {
    const char letter = axis == 0 ? 'Y' : 'X';
    g.config().constant(format("kKernel{}", letter), kernel[axis]);
    g.config().constant(format("kStride{}", letter), window.strides[axis]);
    g.config().constant(format("kDilation{}", letter), window.dilations[axis]);
  }
  g.config().constant("kChannels", channels);
  g.define_size("images", x.shape[0]);
  g.define_size("image_stride", x.strides[0]);
  g.config().constant("kPadValue", is_float(x.dtype()) ? 0 : conv.pad_value);
  const int limit = contiguous_width(x, width_dividing(channels, 4));
  for (int width = limit; width >= std::min(limit, 2); width /= 2) define_epilogue(g, width);

  const int group = taps > 9 && channels % 16 == 0 ? width_dividing(channels, 32) : 0;
  g.config().constant("kGroup", group);
  const DepthwiseSizes sizes{x.shape[0], out[0], out[1], channels, group};
  const auto candidates = [&, sm_count = g.gpu().sm_count](const Bindings& symbols) {
    return depthwise_variants(sizes, kernel, window, limit, sm_count, symbols);
  };
  const auto plan = [sizes](const DepthwiseVariant& variant, const Bindings& symbols) {
    return LaunchPlan{{launch_over(sizes.blocks(variant, symbols) * kDepthwiseThreads, kDepthwiseThreads)}};
  };
  return std::move(g).finish(KernelFamily<DepthwiseVariant>{"depthwise/depthwise", candidates, plan});
}

}  // namespace kiln::cuda
