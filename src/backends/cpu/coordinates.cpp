// GatherND and the scatters. A scatter runs on one thread, since two updates may name one place.
#include <cstring>
#include <utility>

#include "backends/cpu/grid.hpp"
#include "backends/cpu/steps.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

Index checked_coordinate(const TensorView& indices, Index at, const Ints& shape, std::size_t axis) {
  const Index index = indices.dtype == DType::kInt64 ? indices.as<Index>()[at] : indices.as<std::int32_t>()[at];
  const Index size = shape[axis];
  if (index < -size || index >= size) refuse("index {} is out of range for axis {}, of size {}", index, axis, size);
  return index < 0 ? index + size : index;
}

/// The slices of a row-major tensor that the rows of an index tensor name.
struct NamedSlices {
  std::size_t batch_dims, depth;
  Index count, per_batch, bytes;

  NamedSlices(const TensorView& data, const Ints& indices, int batch)
      : batch_dims(static_cast<std::size_t>(batch)),
        depth(static_cast<std::size_t>(indices.back())),
        count(count_of(indices, 0, indices.size() - 1)),
        per_batch(count_of(indices, batch_dims, indices.size() - 1)),
        bytes(count_of(data.shape, batch_dims + depth, data.shape.size()) * bytes_of(data.dtype)) {}

  Index offset(const Ints& shape, const TensorView& indices, Index row) const {
    Index slice = batch_dims == 0 ? 0 : row / per_batch, at = row * static_cast<Index>(depth);
    for (std::size_t axis = batch_dims; axis < batch_dims + depth; ++axis) {
      slice = slice * shape[axis] + checked_coordinate(indices, at++, shape, axis);
    }
    return slice * bytes;
  }
};

Runner plan_gather_nd(int batch_dims, const Arguments& shapes) {
  return {[shape = shapes.inputs[0].shape,
           slices = NamedSlices(shapes.inputs[0], shapes.inputs[1].shape, batch_dims)](const Arguments& arguments) {
    for (Index row = 0; row < slices.count; ++row) {
      copy_bytes(address(arguments.outputs[0]) + row * slices.bytes,
                 address(arguments.inputs[0]) + slices.offset(shape, arguments.inputs[1], row), slices.bytes);
    }
  }};
}

void apply_update(ScatterFn fn, std::byte* to, const std::byte* from, Index bytes) {
  if (fn == ScatterFn::kReplace) return copy_bytes(to, from, bytes);
  for (Index i = 0; i < bytes / 4; ++i) reinterpret_cast<float*>(to)[i] += reinterpret_cast<const float*>(from)[i];
}

Runner plan_scatter_nd(ScatterFn fn, const Arguments& shapes) {
  return {[fn, shape = shapes.inputs[0].shape, total = shapes.inputs[0].bytes(),
           slices = NamedSlices(shapes.inputs[0], shapes.inputs[1].shape, 0)](const Arguments& arguments) {
    std::memcpy(arguments.outputs[0].data, arguments.inputs[0].data, total);
    for (Index row = 0; row < slices.count; ++row) {
      apply_update(fn, address(arguments.outputs[0]) + slices.offset(shape, arguments.inputs[1], row),
                   address(arguments.inputs[2]) + row * slices.bytes, slices.bytes);
    }
  }};
}

Runner plan_scatter_elements(const op::ScatterElements& op, const Arguments& shapes) {
  const TensorView &data = shapes.inputs[0], &indices = shapes.inputs[1];
  const auto axis = static_cast<std::size_t>(op.axis);
  for (std::size_t other = 0; other < data.shape.size() && indices.size() > 0; ++other) {
    if (other == axis || indices.shape[other] <= data.shape[other]) continue;
    refuse("index {} is out of range for axis {}, of size {}", data.shape[other], other, data.shape[other]);
  }
  const Index size = bytes_of(data.dtype);
  Ints strides = dense_strides(data.shape);
  for (Index& stride : strides) stride *= size;
  const Index spacing = std::exchange(strides[axis], 0);
  return {[fn = op.fn, axis, size, spacing, shape = data.shape, total = data.bytes(),
           grid = Grid(indices.shape, {strides})](const Arguments& arguments) {
    std::memcpy(arguments.outputs[0].data, arguments.inputs[0].data, total);
    for (Index row = 0, i = 0; row < grid.rows(); ++row) {
      std::byte* to = address(arguments.outputs[0]) + grid.offset(0, row);
      for (Index col = 0; col < grid.cols(); ++col, ++i, to += grid.step(0)) {
        apply_update(fn, to + checked_coordinate(arguments.inputs[1], i, shape, axis) * spacing,
                     address(arguments.inputs[2]) + i * size, size);
      }
    }
  }};
}

}  // namespace

std::optional<Step> gather_nd_step(const Node& node, const DevicePointer& device) {
  return make_step(node, device, "gather", {dense(node.inputs[0]), dense(node.inputs[1])}, {whole(node.output())},
                   [op = *node.op.as<op::GatherND>()](Device&, const Arguments& shapes, const Bindings&) {
                     return plan_gather_nd(op.batch_dims, shapes);
                   });
}

std::optional<Step> scatter_step(const Node& node, const DevicePointer& device) {
  const auto* by_element = node.op.as<op::ScatterElements>();
  const ScatterFn fn = by_element != nullptr ? by_element->fn : node.op.as<op::ScatterND>()->fn;
  if (fn != ScatterFn::kReplace && (fn != ScatterFn::kAdd || node.output().dtype() != DType::kFloat32)) return {};
  return make_step(node, device, "scatter", {dense(node.inputs[0]), dense(node.inputs[1]), dense(node.inputs[2])},
                   {whole(node.output())}, [op = node.op, fn](Device&, const Arguments& shapes, const Bindings&) {
                     const auto* elements = op.as<op::ScatterElements>();
                     return elements != nullptr ? plan_scatter_elements(*elements, shapes)
                                                : plan_scatter_nd(fn, shapes);
                   });
}

}  // namespace kiln::cpu
