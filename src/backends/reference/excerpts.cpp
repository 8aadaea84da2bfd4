#include "backends/reference/excerpts.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/reference/reference.hpp"
#include "backends/reference/restriction.hpp"
#include "support/format.hpp"

namespace kiln::reference {
namespace {

Cuboid bounding_box(const Ints& shape, const Ints& offsets) {
  Cuboid box{shape, Ints(shape.size())};
  for (std::int64_t offset : offsets) {
    for (std::size_t axis = shape.size(); axis-- > 0; offset /= shape[axis]) {
      box.starts[axis] = std::min(box.starts[axis], offset % shape[axis]);
      box.sizes[axis] = std::max(box.sizes[axis], offset % shape[axis] + 1);
    }
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) box.sizes[axis] -= box.starts[axis];
  return box;
}

std::int64_t corner_offset(const Cuboid& box, const Ints& strides) {
  return std::inner_product(strides.begin(), strides.end(), box.starts.begin(), std::int64_t{0});
}

/// Of all the box's elements, in a tensor of this shape.
Ints box_offsets(const Cuboid& box, const Ints& shape) {
  const Ints strides = dense_strides(shape);
  Ints offsets = {corner_offset(box, strides)};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    Ints finer;
    for (const std::int64_t outer : offsets) {
      for (std::int64_t i = 0; i < box.sizes[axis]; ++i) finer.push_back(outer + i * strides[axis]);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

}  // namespace

Ints offsets_in(const Ints& shape, const Ints& strides, std::int64_t first, const Ints& indices) {
  Ints offsets;
  for (std::int64_t index : indices) {
    std::int64_t& offset = offsets.emplace_back(first);
    for (std::size_t axis = shape.size(); axis-- > 0; index /= shape[axis])
      offset += index % shape[axis] * strides[axis];
  }
  return offsets;
}

Tensor take(const Tensor& tensor, const Ints& offsets) {
  const std::size_t size = size_of(tensor.dtype());
  Tensor taken(tensor.dtype(), {std::ssize(offsets)});
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    std::memcpy(taken.as<std::byte>() + i * size, tensor.as<std::byte>() + offsets[i] * size, size);
  }
  return taken;
}

void Excerpts::spend(std::int64_t elements) {
  if ((budget_ -= elements) < 0) fail("these elements take too long to compute");
}

Tensor Excerpts::elements(const Operand& window, const Ints& indices) {
  return elements(window.buffer,
                  offsets_in(kiln::evaluate(window.shape, symbols_), kiln::evaluate(window.strides, symbols_),
                             window.offset.evaluate(symbols_), indices));
}

Tensor Excerpts::elements(Value value, const Ints& offsets) {
  if (offsets.empty()) return {value.dtype(), {0}};
  Tensor found = unfiltered(value, offsets);
  if (filter_) filter_(value, offsets, found);
  return found;
}

Tensor Excerpts::unfiltered(Value value, const Ints& offsets) {
  if (std::optional<Tensor> given = source_(value, offsets)) return std::move(*given);
  const Node& node = value.node();
  if (node.op.is<op::Reshape>()) return elements(node.inputs[0], offsets);
  if (const auto* transpose = value.as<op::Transpose>()) {
    return elements(whole(node.inputs[0]).transposed(transpose->perm), offsets);
  }
  if (const auto* slice = value.as<op::Slice>()) return elements(whole(node.inputs[0]).sliced(*slice), offsets);
  if (node.op.is<op::Expand>() || is_elementwise(node.op)) return of_elementwise(node, offsets);
  return node.op.is<op::Concat>() ? of_concat(node, offsets) : of_box(value, offsets);
}

Tensor Excerpts::of_elementwise(const Node& node, const Ints& offsets) {
  const Ints shape = kiln::evaluate(node.output().shape(), symbols_);
  std::vector<Tensor> operands;
  for (const Value input : node.inputs) {
    spend(std::ssize(offsets));
    const Ints own = kiln::evaluate(input.shape(), symbols_);
    const Ints strides = broadcast_strides({nullptr, input.dtype(), own, dense_strides(own)}, shape);
    operands.push_back(elements(input, offsets_in(shape, strides, 0, offsets)));
  }
  if (node.op.is<op::Expand>()) return operands[0];
  const TensorType result{node.output().dtype(), {std::ssize(offsets)}};
  return evaluate(node.op, operands, {&result, 1})[0];
}

Tensor Excerpts::of_concat(const Node& node, const Ints& offsets) {
  const auto row_length = [&](Value value) {
    return product(std::span(value.shape()).subspan(node.op.as<op::Concat>()->axis)).evaluate(symbols_);
  };
  const std::int64_t length = row_length(node.output());
  const std::size_t size = size_of(node.output().dtype());
  Tensor result(node.output().dtype(), {std::ssize(offsets)});
  std::int64_t start = 0;
  for (const Value part : node.inputs) {
    const std::int64_t part_length = row_length(part);
    Ints places, in_part;
    for (std::int64_t i = 0; i < std::ssize(offsets); ++i) {
      const std::int64_t at = offsets[i] % length - start;
      if (at < 0 || at >= part_length) continue;
      places.push_back(i);
      in_part.push_back(offsets[i] / length * part_length + at);
    }
    const Tensor found = elements(part, in_part);
    for (std::size_t i = 0; i < places.size(); ++i) {
      std::memcpy(result.as<std::byte>() + places[i] * size, found.as<std::byte>() + i * size, size);
    }
    start += part_length;
  }
  return result;
}

Tensor Excerpts::of_box(Value value, const Ints& offsets) {
  const Node& node = value.node();
  const Ints shape = kiln::evaluate(value.shape(), symbols_);
  const Restriction part = restrict_to(node, bounding_box(shape, offsets), symbols_);
  // Each hidden unit of a Recurrent reads all the others at every step, however small the operands are.
  spend(element_count(part.result.sizes) * (node.op.is<op::Recurrent>() ? shape.back() : 1));
  std::vector<Tensor> tensors;
  std::vector<TensorView> views;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    const Cuboid& box = part.operands[i];
    spend(element_count(box.sizes));
    const Ints wanted = box_offsets(box, kiln::evaluate(node.inputs[i].shape(), symbols_));
    views.push_back(tensors.emplace_back(elements(node.inputs[i], wanted).reshaped(box.sizes)).view());
  }
  for (const Value result : node.outputs()) {
    const Ints sizes = result == value ? part.result.sizes : kiln::evaluate(result.shape(), symbols_);
    views.push_back(tensors.emplace_back(result.dtype(), sizes).view());
  }
  run(part.op, symbols_, std::span(views).first(node.inputs.size()), std::span(views).subspan(node.inputs.size()));
  const Ints strides = dense_strides(part.result.sizes);
  return take(tensors[node.inputs.size() + value.index()],
              offsets_in(shape, strides, -corner_offset(part.result, strides), offsets));
}

}  // namespace kiln::reference
