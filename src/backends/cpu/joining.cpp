#include "backends/cpu/joining.hpp"

#include <unordered_map>

namespace kiln::cpu {
namespace {

struct BufferUse {
  const Step* step;
  Operand* operand;
  bool writes;
};

bool is_whole(const Operand& operand) {
  return operand.offset == 0 && operand.shape == operand.buffer.shape() && operand.is_dense();
}

/// Whether it is all of its buffer, or a range of its last axis.
bool is_range_of_columns(const Operand& operand) {
  const Shape& all = operand.buffer.shape();
  if (operand.strides != dense_strides(all) || !std::equal(all.begin(), all.end() - 1, operand.shape.begin())) {
    return false;
  }
  const Dim spare = all.back() - operand.shape.back() - operand.offset;
  return operand.offset.is_constant() && spare.is_constant() && spare.value() >= 0;
}

bool can_move(const BufferUse& use, const Operand& window) {
  const auto* kernel = dynamic_cast<const CpuKernel*>(use.step->kernel.get());
  return kernel != nullptr && (window.is_dense() || (kernel->takes_windows() && is_range_of_columns(*use.operand)));
}

void move_into(Operand& operand, const Operand& window) {
  operand.buffer = window.buffer;
  operand.offset = operand.offset + window.offset;
  if (!window.is_dense()) operand.strides = window.strides;
}

const Node* concat_of_leading_parts(const Node& node, const Lowering& lowering) {
  if (node.inputs.size() < 3) return nullptr;
  const std::span<const Value> leading = std::span(node.inputs).first(node.inputs.size() - 1);
  for (const Node* other : lowering.graph.users(leading.back())) {
    const auto* concat = other->op.as<op::Concat>();
    if (concat != nullptr && concat->axis == node.op.as<op::Concat>()->axis && other->position < node.position &&
        lowering.owns(*other) && std::ranges::equal(other->inputs, leading)) {
      return other;
    }
  }
  return nullptr;
}

}  // namespace

std::vector<ElementwiseWork> concat_copies(const Node& node, const Lowering& lowering) {
  std::vector<ElementwiseWork> copies = elementwise_work(node);
  const Node* earlier = concat_of_leading_parts(node, lowering);
  if (earlier == nullptr) return copies;
  const int axis = node.op.as<op::Concat>()->axis;
  const Value leading = earlier->output();
  return {{copies[0].program, {whole(leading)}, whole(node.output()).narrowed(axis, 0, leading.dim(axis))},
          copies.back()};
}

void join_parts(std::vector<Step>& steps, const std::function<bool(Value)>& is_read_elsewhere) {
  std::unordered_map<Value, std::vector<BufferUse>> uses;
  for (Step& step : steps) {
    for (Operand& input : step.inputs) uses[input.buffer].push_back({&step, &input, false});
    for (Operand& output : step.outputs) uses[output.buffer].push_back({&step, &output, true});
  }
  // From the last step back, so that an inner Concat has found its place before its own parts move in.
  std::vector<const Step*> dropped;
  for (std::size_t i = steps.size(); i-- > 0;) {
    const Step& copy = steps[i];
    if (!copy.nodes[0]->op.is<op::Concat>() || !is_whole(copy.inputs[0])) continue;
    const Value part = copy.inputs[0].buffer;
    const Operand window = copy.outputs[0];
    const auto found = uses.find(part);
    if (found == uses.end() || !found->second[0].writes || is_read_elsewhere(part) ||
        !std::ranges::all_of(found->second, [&](const BufferUse& use) { return can_move(use, window); })) {
      continue;
    }
    for (const BufferUse& use : found->second) move_into(*use.operand, window);
    // What now holds other steps' results stays where it is.
    uses.erase(found);
    uses.erase(window.buffer);
    dropped.push_back(&copy);
  }
  for (const Step* copy : dropped) steps[copy - steps.data()].kernel = nullptr;
  std::erase_if(steps, [](const Step& step) { return step.kernel == nullptr; });
}

}  // namespace kiln::cpu
