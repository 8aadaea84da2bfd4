// GridSample and RoiAlign: each output pixel is a weighted sum of input pixels. The reference says which, axis by axis.
#include "backends/cpu/steps.hpp"
#include "backends/reference/resampling.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

constexpr int kMaxGridAxes = 3, kMaxGridTaps = 4 * 4 * 4;

/// Pixels and their weights, in memory that the caller provides.
struct PixelSum {
  Index* offsets;
  float* weights;
  Index count = 1;

  /// Pairs each pixel so far with each tap of another axis.
  void cross(std::span<const reference::Tap> taps, Index stride) {
    for (std::size_t tap = taps.size(); tap-- > 0;) {
      for (Index i = 0, to = static_cast<Index>(tap) * count; i < count; ++i, ++to) {
        offsets[to] = offsets[i] + taps[tap].position * stride;
        weights[to] = weights[i] * static_cast<float>(taps[tap].weight);
      }
    }
    count *= std::ssize(taps);
  }
};

Runner plan_grid_sample(Device& device, const op::GridSample& op, const Arguments& shapes) {
  const Ints shape = shapes.inputs[0].shape, strides = shapes.inputs[0].strides;
  const Index channels = shape.back(), points = shapes.outputs[0].size() / channels, axes = std::ssize(shape) - 2;
  return {[=, &device](const Arguments& arguments) {
    device.for_ranges(points, 150 + channels, [&](Index first, Index end, int /*thread*/) {
      Index offsets[kMaxGridTaps];
      float weights[kMaxGridTaps];
      for (Index point = first; point < end; ++point) {
        PixelSum sum = {offsets, weights};
        offsets[0] = point / (points / shape[0]) * strides[0];
        weights[0] = 1;
        for (Index axis = 1; axis <= axes; ++axis) {
          const float coordinate = arguments.inputs[1].as<float>()[(point + 1) * axes - axis];
          sum.cross(reference::grid_taps(op, coordinate, shape[axis]).all(), strides[axis]);
        }
        device.routines.fold_rows({Fold::kSum, arguments.inputs[0].data, offsets, weights, 0, sum.count, channels, 1,
                                   arguments.outputs[0].as<float>() + point * channels});
      }
    });
  }};
}

/// The taps of all of one bin's samples, each pixel once. `taps` has room for every pixel of the axis.
std::span<const reference::Tap> bin_taps(const reference::BoxSide& side, Index bin, reference::Tap* taps) {
  reference::Tap* end = taps;
  for (Index sample = 0; sample < side.samples(); ++sample) {
    for (const reference::Tap& tap : side.taps(bin, sample)) {
      reference::Tap* same = std::find_if(taps, end, [&](const auto& other) { return other.position == tap.position; });
      if (same == end) *end++ = {tap.position, 0};
      same->weight += tap.weight / static_cast<double>(side.samples());
    }
  }
  return {taps, end};
}

Runner plan_roi_align(Device& device, const op::RoiAlign& op, const Arguments& shapes) {
  const Ints shape = shapes.inputs[0].shape, strides = shapes.inputs[0].strides;
  const Index boxes = shapes.outputs[0].shape[0], height = shape[1], width = shape[2], channels = shape[3];
  if (height == 0 || width == 0) refuse("the image {} has no pixels", to_string(shape));
  Workspace workspace(device);
  const Workspace::Part taps = workspace.per_thread((height + width) * Index{sizeof(reference::Tap)}),
                        offsets = workspace.per_thread(8 * height * width),
                        weights = workspace.per_thread(4 * height * width);
  const auto run = [=, &device](const Arguments& arguments) {
    const TensorView& images = arguments.inputs[2];
    const auto image_of = [&](Index box) {
      return images.dtype == DType::kInt64 ? images.as<Index>()[box] : images.as<std::int32_t>()[box];
    };
    const auto side_of = [&](Index box, bool down) {
      const float* from = arguments.inputs[1].as<float>() + 4 * box + (down ? 1 : 0);
      return reference::BoxSide(op, from[0], from[2], down ? op.height : op.width, down ? height : width);
    };
    // Everything that can be refused is met here first, so that the error does not depend on the threads.
    for (Index box = 0; box < boxes; ++box) {
      if (image_of(box) < 0 || image_of(box) >= shape[0]) {
        refuse("batch index {} is out of range for {} images", image_of(box), shape[0]);
      }
      side_of(box, false), side_of(box, true);
    }
    device.for_ranges(boxes * op.height, op.width * (200 + channels), [&](Index first, Index end, int thread) {
      auto* own = taps.in<reference::Tap>(arguments.workspace, thread);
      float* out = arguments.outputs[0].as<float>() + first * op.width * channels;
      for (Index row = first; row < end; ++row) {
        const Index box = row / op.height;
        const std::span<const reference::Tap> down = bin_taps(side_of(box, true), row % op.height, own);
        const reference::BoxSide across = side_of(box, false);
        for (Index x = 0; x < op.width; ++x, out += channels) {
          PixelSum sum = {offsets.in<Index>(arguments.workspace, thread),
                          weights.in<float>(arguments.workspace, thread)};
          sum.offsets[0] = image_of(box) * strides[0];
          sum.weights[0] = 1;
          sum.cross(bin_taps(across, x, own + height), strides[2]);
          sum.cross(down, strides[1]);
          device.routines.fold_rows(
              {Fold::kSum, arguments.inputs[0].data, sum.offsets, sum.weights, 0, sum.count, channels, 1, out});
        }
      }
    });
  };
  return {run, workspace.bytes()};
}

bool reads_floats(const Node& node) {
  return node.inputs[0].dtype() == DType::kFloat32 && node.inputs[1].dtype() == DType::kFloat32;
}

}  // namespace

std::optional<Step> grid_sample_step(const Node& node, const DevicePointer& device) {
  if (!reads_floats(node) || node.inputs[0].rank() > kMaxGridAxes + 2) return std::nullopt;
  return make_step(node, device, "grid_sample", {with_dense_rows(node.inputs[0]), dense(node.inputs[1])},
                   {whole(node.output())},
                   [op = *node.op.as<op::GridSample>()](Device& on, const Arguments& shapes, const Bindings&) {
                     return plan_grid_sample(on, op, shapes);
                   });
}

std::optional<Step> roi_align_step(const Node& node, const DevicePointer& device) {
  const op::RoiAlign& op = *node.op.as<op::RoiAlign>();
  const DType indices = node.inputs[2].dtype();
  if (!reads_floats(node) || op.fn != PoolFn::kAverage || (indices != DType::kInt64 && indices != DType::kInt32)) {
    return std::nullopt;
  }
  return make_step(
      node, device, "roi_align", {with_dense_rows(node.inputs[0]), dense(node.inputs[1]), dense(node.inputs[2])},
      {whole(node.output())},
      [op](Device& on, const Arguments& shapes, const Bindings&) { return plan_roi_align(on, op, shapes); });
}

}  // namespace kiln::cpu
