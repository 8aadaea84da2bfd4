// After each pixel is repeated 2 x 2 times, a 3 x 3 window covers only 2 x 2 distinct pixels. So one convolution of the
// small image, by sums of the weights, gives all four results of each pixel with 4/9 of the multiplications.
#include <algorithm>

#include "backends/cuda/rewrites/rewrites.hpp"
#include "backends/fuser.hpp"
#include "backends/reference/reference.hpp"
#include "passes/match.hpp"

namespace kiln::cuda {
namespace {

bool repeats_pixels_twice(Value value) {
  const auto* resize = value.as<op::Resize>();
  if (resize == nullptr || value.rank() != 4 || resize->interpolation != Interpolation::kNearest ||
      !resize->scale_numerators.empty()) {
    return false;
  }
  for (std::size_t axis = 0; axis < 4; ++axis) {
    const std::int64_t factor = axis == 1 || axis == 2 ? 2 : 1;
    const double scale = resize->scales.empty() ? 0 : resize->scales[axis];
    if (value.shape()[axis] != value.input(0).shape()[axis] * factor) return false;
    if (scale != 0 && scale != static_cast<double>(factor)) return false;
  }
  using enum NearestRounding;
  if (resize->coordinates == ResizeCoordinates::kHalfPixel ||
      resize->coordinates == ResizeCoordinates::kPytorchHalfPixel) {
    return resize->rounding == kRoundPreferFloor || resize->rounding == kRoundPreferCeil;
  }
  return resize->rounding == kFloor && (resize->coordinates == ResizeCoordinates::kAsymmetric ||
                                        resize->coordinates == ResizeCoordinates::kTfHalfPixelForNearest);
}

bool is_upsampling_conv(const Node& node) {
  const auto* conv = node.op.as<op::Conv>();
  if (conv == nullptr || !repeats_pixels_twice(node.inputs[0])) return false;
  const Window& window = conv->window;
  const Value weights = node.inputs[1];
  return conv->groups == 1 && (is_half(weights.dtype()) || weights.dtype() == DType::kFloat32) && weights.constant() &&
         weights.dim(1) == 3 && weights.dim(2) == 3 && window.strides == Ints{1, 1} && window.dilations == Ints{1, 1} &&
         window.pads_begin == Shape{1, 1} && window.pads_end == Shape{1, 1};
}

Objection objection_to_folding(const Graph& graph, const Node& conv, const Config& config) {
  constexpr std::int64_t kFewestPixels = 256, kFewestChannels = 32;
  const Value large = conv.inputs[0], small = large.input(0), weights = conv.inputs[1];
  if (graph.only_user(large) != &conv) return "another node reads its result";
  if (config.strict_types) return "sums of weights would be rounded again";
  const auto is_by_channel = [&](Value operand) {
    return operand.constant() && is_per_channel(operand, conv.output());
  };
  if (!std::all_of(conv.inputs.begin() + 2, conv.inputs.end(), is_by_channel)) return "its epilogue reads an image";
  // The results must then be put in order, and there are more weights to read.
  if ((small.dim(1) * small.dim(2)).max() < kFewestPixels || small.dim(3).min() < kFewestChannels)
    return "it is too small to gain";
  return 4 * largest_magnitude(*weights.constant(), false) <= highest_of(weights.dtype())
             ? ""
             : "sums of weights could overflow";
}

/// Four times the filters, of 2 x 2 taps: for even and odd columns of even rows, and then of odd rows. This runs at
/// every load, for which folding the same from core ops would be too slow.
Tensor summed_weights(const Tensor& weights) {
  const std::int64_t filters = weights.shape()[0], channels = weights.shape()[3];
  const Tensor wide = weights.cast(DType::kFloat32),
               sums = Tensor::zeros(DType::kFloat32, {4 * filters, 2, 2, channels});
  for (std::int64_t filter = 0; filter < 4 * filters; ++filter) {
    const std::int64_t odd_row = filter / filters / 2, odd_column = filter / filters % 2;
    for (std::int64_t tap = 0; tap < 9; ++tap) {
      const std::int64_t y = (tap / 3 + 1 - odd_row) / 2, x = (tap % 3 + 1 - odd_column) / 2;
      const float* from = wide.view().as<float>() + (filter % filters * 9 + tap) * channels;
      float* to = sums.view().as<float>() + (filter * 4 + y * 2 + x) * channels;
      std::transform(from, from + channels, to, to, std::plus());
    }
  }
  return sums.cast(weights.dtype());
}

Value folded(Rewriter& rewriter, const Node& node) {
  Builder& b = rewriter.builder();
  rewriter.absorb(node.inputs[0].node());
  std::vector<Value> operands = rewriter.operands(node);
  const Value small = operands[0] = rewriter[node.inputs[0].input(0)];
  operands[1] = b.literal(summed_weights(*operands[1].constant()));
  for (Value& operand : std::span(operands).subspan(2)) {
    if (product(operand.shape()) != 1) operand = b.fold(op::Concat{operand.rank() - 1}, std::vector(4, operand))[0];
  }
  // It has one more row and column than the image. Odd positions take theirs from the second on.
  const Value all = b.add(node.op, operands);
  const Dim& channels = node.output().dim(3);
  const auto quarter = [&](std::int64_t y, std::int64_t x) {
    const Shape sizes = {small.dim(0), small.dim(1), small.dim(2), channels};
    return b.add(op::Slice{{0, y, x, channels * (2 * y + x)}, sizes, Ints(4, 1)}, {all});
  };
  const auto row = [&](std::int64_t y) { return concat(b, {quarter(y, 0), quarter(y, 1)}, 3); };
  return reshape(b, concat(b, {row(0), row(1)}, 2), node.output().shape());
}

}  // namespace

std::optional<Graph> fold_upsampling(const Graph& graph, const BackendOptions& options) {
  std::vector<const Node*> chosen;
  for (const Node* node : graph.nodes()) {
    if (!is_upsampling_conv(*node)) continue;
    if (const Objection why = objection_to_folding(graph, *node, options.config); why.empty()) {
      chosen.push_back(node);
    } else {
      report_decline(options.reporter, DevicePass::kUpsamplingFolding, node->inputs[0].node(), *node, why);
    }
  }
  if (chosen.empty()) return std::nullopt;
  return rewrite(graph, reference::evaluate, [&](Rewriter& rewriter, const Node& node) {
    return replace_with(std::ranges::count(chosen, &node) > 0 ? folded(rewriter, node) : Value());
  });
}

}  // namespace kiln::cuda
