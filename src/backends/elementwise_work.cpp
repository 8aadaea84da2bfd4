#include "backends/backend.hpp"

namespace kiln {

std::vector<ElementwiseWork> elementwise_work(const Node& node) {
  if (node.results.size() != 1) return {};
  const Value result = node.output();
  const Operand output = whole(result);
  if (is_elementwise(node.op)) {
    std::vector<DType> dtypes;
    std::vector<Operand> inputs;
    for (const Value operand : node.inputs) dtypes.push_back(operand.dtype()), inputs.push_back(strided(operand));
    return {{to_program(node.op, dtypes), inputs, output}};
  }
  const Program copy = Program::cast(result.dtype(), result.dtype());
  if (const auto* concat = node.op.as<op::Concat>()) {
    std::vector<ElementwiseWork> parts;
    Dim start = 0;
    for (const Value part : node.inputs) {
      parts.push_back({copy, {strided(part)}, output.narrowed(concat->axis, start, part.dim(concat->axis))});
      start = start + part.dim(concat->axis);
    }
    return parts;
  }
  if (const auto* append = node.op.as<op::Append>()) {
    std::vector<ElementwiseWork> parts;
    Dim start = append->capacity;
    for (std::size_t i = node.inputs.size() - 1; i-- > 0;) {
      const Dim& size = node.inputs[i].dim(append->axis);
      start = start - size;
      parts.push_back({copy, {strided(node.inputs[i])}, output.narrowed(append->axis, start, size)});
    }
    return parts;
  }
  if (node.op.is<op::Reshape>()) return {{copy, {strided(node.inputs[0])}, *output.reshaped(node.inputs[0].shape())}};
  if (node.op.is<op::Expand>()) return {{copy, {strided(node.inputs[0])}, output}};
  if (node.op.is<op::Transpose>() || node.op.is<op::Slice>()) return {{copy, {strided(result)}, output}};
  return {};
}

std::vector<ElementwiseWork> concat_copies(const Node& node) {
  const int axis = node.op.as<op::Concat>()->axis;
  const auto continues = [axis](const Operand& run, const Operand& part) {
    return part.buffer == run.buffer && part.strides == run.strides &&
           part.offset == run.offset + run.shape[axis] * run.strides[axis];
  };
  std::vector<ElementwiseWork> copies;
  for (ElementwiseWork& copy : elementwise_work(node)) {
    if (copies.empty() || !continues(copies.back().inputs[0], copy.inputs[0])) {
      copies.push_back(std::move(copy));
      continue;
    }
    ElementwiseWork& run = copies.back();
    run.inputs[0].shape[axis] = run.output.shape[axis] = run.output.shape[axis] + copy.output.shape[axis];
  }
  return copies;
}

}  // namespace kiln
