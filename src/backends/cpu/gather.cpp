// Gather and GatherElements.
#include <cstring>

#include "backends/cpu/grid.hpp"
#include "backends/cpu/indices.hpp"
#include "backends/cpu/steps.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

Runner plan_gather(Device& device, op::Gather gather, const Arguments& shapes) {
  const AxisSplit split(shapes.inputs[0].shape, gather.axis, gather.axis);
  const Index count = shapes.inputs[1].size(), bytes = split.inner * bytes_of(shapes.inputs[0].dtype);
  return {[&device, gather, split, count, bytes](const Arguments& arguments) {
    const Indices indices(arguments.inputs[1], count, split.count, gather.axis, gather.from_end);
    device.for_ranges(split.outer * count, bytes / 8 + 4, [&](Index first, Index end, int /*thread*/) {
      for (Index i = first, outer = first / count, j = first % count; i < end; ++i) {
        copy_bytes(address(arguments.outputs[0]) + i * bytes,
                   address(arguments.inputs[0]) + (outer * split.count + indices[j]) * bytes, bytes);
        if (++j == count) j = 0, ++outer;
      }
    });
  }};
}

Runner plan_gather_elements(Device& device, int axis, const Arguments& shapes) {
  const TensorView &data = shapes.inputs[0], &out = shapes.outputs[0];
  for (int other = 0; other < std::ssize(out.shape); ++other) {
    if (other == axis || out.shape[other] <= data.shape[other]) continue;
    refuse("index {} is out of range for axis {}, of size {}", data.shape[other], other, data.shape[other]);
  }
  const Index size = bytes_of(data.dtype), spacing = data.strides[axis] * size, limit = data.shape[axis];
  Ints strides = byte_strides(data, data.shape);
  strides[axis] = 0;
  return {[&device, axis, size, spacing, limit, grid = Grid(out.shape, {strides})](const Arguments& arguments) {
    const Indices indices(arguments.inputs[1], grid.rows() * grid.cols(), limit, axis);
    device.for_ranges(grid.rows(), 4 * grid.cols() + 10, [&](Index first, Index end, int /*thread*/) {
      for (Index row = first, i = first * grid.cols(); row < end; ++row) {
        const std::byte* from = address(arguments.inputs[0]) + grid.offset(0, row);
        for (Index col = 0; col < grid.cols(); ++col, ++i, from += grid.step(0)) {
          copy_bytes(address(arguments.outputs[0]) + i * size, from + indices[i] * spacing, size);
        }
      }
    });
  }};
}

}  // namespace

std::optional<Step> gather_step(const Node& node, const DevicePointer& device) {
  return make_step(node, device, "gather", {dense(node.inputs[0]), dense(node.inputs[1])}, {whole(node.output())},
                   [gather = *node.op.as<op::Gather>()](Device& on, const Arguments& shapes, const Bindings&) {
                     return plan_gather(on, gather, shapes);
                   });
}

std::optional<Step> gather_elements_step(const Node& node, const DevicePointer& device) {
  return make_step(
      node, device, "gather", {strided(node.inputs[0]), dense(node.inputs[1])}, {whole(node.output())},
      [axis = node.op.as<op::GatherElements>()->axis](Device& on, const Arguments& shapes, const Bindings&) {
        return plan_gather_elements(on, axis, shapes);
      });
}

}  // namespace kiln::cpu
