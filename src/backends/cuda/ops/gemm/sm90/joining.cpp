#include "backends/cuda/ops/gemm/sm90/joining.hpp"

#include <algorithm>
#include <span>
#include <unordered_map>

#include "backends/cuda/ops/gemm/sm90/terms.hpp"
#include "backends/cuda/ops/lower.hpp"

namespace kiln::cuda::hopper {
namespace {

struct BufferUse {
  Step* step;
  Operand* operand;
};
using Copies = std::span<const ElementwiseWork>;

/// The copies that a step does, if it does nothing else.
std::vector<ElementwiseWork> concat_copies(const Step& step) {
  const Node& node = *step.nodes[0];
  const auto* concat = node.op.as<op::Concat>();
  if (!concat || step.nodes.size() > 1 || concat->axis + 1 != node.output().rank()) return {};
  std::vector<ElementwiseWork> copies = elementwise_work(node);
  const Operand& written = step.outputs[0];
  if (written.shape == node.output().shape()) return copies;
  std::erase_if(copies, [&](const ElementwiseWork& copy) {
    return copy.output.offset != written.offset || copy.output.shape != written.shape;
  });
  return copies;
}

/// Whether the copies take the columns of one buffer, all of them and in order.
bool copy_whole_buffer(Copies copies) {
  const Shape& all = copies[0].inputs[0].buffer.shape();
  Dim column = 0;
  for (const ElementwiseWork& copy : copies) {
    const Operand& part = copy.inputs[0];
    if (part.offset != column || part.strides != dense_strides(all) ||
        !std::equal(all.begin(), all.end() - 1, part.shape.begin())) {
      return false;
    }
    column = column + part.shape.back();
  }
  return column == all.back() && column.is_constant() && column != 0;
}

/// Whether a window has whole rows of its buffer, or the same part of each.
bool keeps_to_rows(const Operand& window) {
  const Dim& columns = window.buffer.dim(-1);
  if (window.shape.empty() || !window.has_dense_rows() ||
      !provably_less_equal(window.offset + window.shape.back(), columns)) {
    return false;
  }
  return std::all_of(window.strides.begin(), window.strides.end() - 1,
                     [&](const Dim& stride) { return exact_div(stride, columns).has_value(); });
}

void move_to(Operand& window, const Operand& place) {
  const Dim columns = window.buffer.dim(-1);
  for (Dim& stride : std::span(window.strides).first(window.strides.size() - 1)) {
    stride = floor_div(stride, columns) * place.buffer.dim(-1);
  }
  window.offset = window.offset + place.offset;
  window.buffer = place.buffer;
}

}  // namespace

void join_parts(std::vector<Step>& steps, const std::function<bool(Value)>& is_read_elsewhere,
                bool (*takes_any_pitch)(const Step&), Device& device) {
  // Of the buffers that these steps write and nothing else reads. The writer is first.
  std::unordered_map<Value, std::vector<BufferUse>> uses;
  for (Step& step : steps) {
    for (Operand& input : step.inputs) {
      if (uses.contains(input.buffer)) uses[input.buffer].push_back({&step, &input});
    }
    for (Operand& output : step.outputs) {
      if (!is_read_elsewhere(output.buffer)) uses[output.buffer].push_back({&step, &output});
    }
  }
  for (Step& step : steps) {
    const std::vector<ElementwiseWork> copies = concat_copies(step);
    std::vector<const ElementwiseWork*> moving, staying;
    for (std::size_t first = 0, count = 0; first < copies.size(); first += count) {
      const Value buffer = copies[first].inputs[0].buffer;
      const auto reads_it = [&](const ElementwiseWork& copy) { return copy.inputs[0].buffer == buffer; };
      const Copies rest = Copies(copies).subspan(first), run(rest.begin(), std::ranges::find_if_not(rest, reads_it));
      count = run.size();
      const auto can_move = [&](const BufferUse& use) {
        return use.step == &step || (takes_any_pitch(*use.step) && keeps_to_rows(*use.operand));
      };
      if (uses.contains(buffer) && std::ranges::count_if(copies, reads_it) == std::ssize(run) &&
          copy_whole_buffer(run) && suits_bulk_copies(run[0].output) && std::ranges::all_of(uses[buffer], can_move)) {
        moving.push_back(run.data());
      } else {
        for (const ElementwiseWork& copy : run) staying.push_back(&copy);
      }
    }
    // One copy must not become many.
    if (moving.empty() || staying.size() > 1) continue;
    const Node& concat = *step.nodes[0];
    for (const ElementwiseWork* copy : moving) {
      const std::vector<BufferUse> moved = std::move(uses.extract(copy->inputs[0].buffer).mapped());
      for (const BufferUse& use : moved) {
        if (use.step != &step) move_to(*use.operand, copy->output);
      }
      moved[0].step->nodes.push_back(&concat);
    }
    // What the step touches stays where it is, as its operands are about to change.
    for (const ElementwiseWork* copy : staying) uses.erase(copy->inputs[0].buffer);
    uses.erase(concat.output());
    step = staying.empty() ? Step{} : lower_elementwise(concat, *staying[0], device);
  }
  std::erase_if(steps, [](const Step& step) { return !step.kernel; });
}

}  // namespace kiln::cuda::hopper
