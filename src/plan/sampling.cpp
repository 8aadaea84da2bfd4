#include "plan/sampling.hpp"

#include <algorithm>

#include "backends/reference/reference.hpp"
#include "passes/match.hpp"

namespace kiln {
namespace {

/// The last `rows` positions of logits [batch, positions, vocabulary], with the model's head computed for those alone.
class LastPositions {
 public:
  LastPositions(Rewriter& rewriter, const Dim& positions, const Dim& rows)
      : rewriter_(rewriter), positions_(positions), rows_(rows) {}

  Value of(Value old, bool is_past_head = false) {
    Builder& b = rewriter_.builder();
    const Node& node = old.node();
    const bool is_head = node.op.is<op::MatMul>() && node.inputs[1].rank() == 2;
    const auto splits = [&](Value operand) { return !varies(operand) || operand.dim(-2) == positions_; };
    const std::span others = std::span(node.inputs).subspan(std::min<std::size_t>(is_head ? 2 : 0, node.inputs.size()));
    const bool is_last_norm = node.op.is<op::Norm>() && node.op.as<op::Norm>()->axes == Ints{old.rank() - 1};
    const bool works_by_row = is_last_norm || (!is_past_head && (is_head || is_elementwise(node.op)));
    if (!works_by_row || !std::ranges::all_of(others, splits)) {
      return narrow(b, rewriter_[old], -2, positions_ - rows_, rows_);
    }
    std::vector<Value> operands = rewriter_.operands(node);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const Value operand = node.inputs[i];
      if ((is_head && i == 1) || !varies(operand)) continue;
      operands[i] = of(operand, is_past_head || is_head || rewriter_.graph().only_user(operand) != &node);
    }
    b.set_sources(node.sources);
    return b.add(node.op, operands);
  }

 private:
  static bool varies(Value value) { return value.rank() >= 2 && value.dim(-2) != 1; }

  Rewriter& rewriter_;
  Dim positions_, rows_;
};

}  // namespace

Graph with_sampling(const Graph& graph, const StateLayout& layout) {
  return with_outputs(graph, reference::evaluate, [&](Rewriter& rewriter) {
    Builder& b = rewriter.builder();
    const Dim& samples = layout.is_sampling;
    const Value old = graph.outputs()[layout.decoder->logits].value;
    Value logits = rewriter[old];
    if (old.rank() == 3 && !old.dim(1).is_constant()) {
      logits = LastPositions(rewriter, old.dim(1), old.dim(1) - samples * (old.dim(1) - 1)).of(old);
    }
    for (const Port& port : graph.outputs()) {
      b.output(port.name, &port == &graph.outputs()[layout.decoder->logits] ? logits : rewriter[port.value],
               port.format);
    }
    b.set_sources({});
    if (logits.rank() == 2) logits = unsqueeze(b, logits, {1});
    const Value last = narrow(b, logits, 1, logits.dim(1) - samples, samples);
    const Value draws =
        b.input("#draws", {DType::kFloat32, {graph.inputs()[layout.decoder->tokens].value.dim(0), samples, 4}});
    b.output("#tokens", b.add(op::Sample{}, {last, draws}));
  });
}

}  // namespace kiln
