#include "backends/cuda/ops/gemm/sm90/pixel_groups.hpp"

#include <algorithm>
#include <cstring>

namespace kiln::cuda::hopper {
namespace {

bool pays_to_group(const Node& node, std::int64_t pixels, const Lowering& lowering) {
  constexpr std::int64_t kStepBytes = 128, kResidentBytes = 96 << 10, kManyPixels = 1 << 16;
  const op::Conv& conv = *node.op.as<op::Conv>();
  const Window& window = conv.window;
  const Ints& filter = node.inputs[1].constant()->shape();
  const std::int64_t columns = pixels * filter[0], stride = window.strides[1];
  const std::int64_t pixel_bytes = filter[3] * static_cast<std::int64_t>(size_of(node.inputs[0].dtype()));
  const std::int64_t row_bytes = (filter[2] + (pixels - 1) * stride) * pixel_bytes;
  // An image is repacked, and a row of its window, with the padding between pixels, should stay within one K step.
  if (pixel_bytes < 16) return columns <= 128 && row_bytes * window.strides[0] + 16 <= kStepBytes;
  // Reading patches is better, for the layers that can.
  const bool fits_patch = window.strides[0] == 1 && std::max(filter[1], filter[2]) - 1 <= PatchFilter::kFarthestReach;
  if (fits_patch && pixel_bytes >= 32 && filter[0] % 16 == 0 && conv.pad_value == 0) return false;
  // Otherwise K grows, which only a layer that fills the GPU many times over can afford.
  return pixels == 2 && stride == 1 && columns <= 64 && columns * filter[1] * row_bytes <= kResidentBytes &&
         product(node.output().shape()).evaluate(lowering.shapes[0]) >= kManyPixels * filter[0];
}

// A copy of the filter for each pixel, shifted by its place.
Tensor shifted_copies(const Tensor& weights, std::int64_t pixels, std::int64_t stride) {
  const Ints& filter = weights.shape();
  const std::int64_t rows = filter[0] * filter[1], taps = filter[2] + (pixels - 1) * stride;
  const std::int64_t tap_bytes = filter[3] * static_cast<std::int64_t>(size_of(weights.dtype()));
  Tensor copies = Tensor::zeros(weights.dtype(), {pixels * filter[0], filter[1], taps, filter[3]});
  for (std::int64_t row = 0; row < pixels * rows; ++row) {
    std::memcpy(copies.as<std::byte>() + (row * taps + row / rows * stride) * tap_bytes,
                weights.as<std::byte>() + row % rows * filter[2] * tap_bytes, filter[2] * tap_bytes);
  }
  return copies;
}

}  // namespace

void group_pixels(Plan& plan, const Node& node, const Lowering& lowering) {
  const auto* conv = node.op.as<op::Conv>();
  const auto is_by_channel = [](Value operand) {
    return operand.constant() && (operand.rank() == 0 || product(operand.shape()) == operand.dim(-1));
  };
  if (!conv || conv->groups != 1 || node.output().rank() != 4 || !node.inputs[1].constant() ||
      conv->window.dilations != Ints{1, 1} || node.inputs[1].dim(2).value() <= conv->window.strides[1] ||
      !plan.output.is_dense() || !std::all_of(node.inputs.begin() + 2, node.inputs.end(), is_by_channel)) {
    return;
  }
  const Shape shape = plan.output.shape;
  for (const std::int64_t pixels : {8, 4, 2}) {
    const std::optional<Dim> width = exact_div(shape[2], pixels);
    if (!width || !pays_to_group(node, pixels, lowering)) continue;
    const std::optional<Operand> output = plan.output.reshaped({shape[0], shape[1], *width, shape[3] * pixels});
    if (!output) continue;
    plan.output = *output;
    plan.pixels = pixels;
    plan.grouped_weights =
        std::make_shared<Tensor>(shifted_copies(*node.inputs[1].constant(), pixels, conv->window.strides[1]));
    return;
  }
}

}  // namespace kiln::cuda::hopper
