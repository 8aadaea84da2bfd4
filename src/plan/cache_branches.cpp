#include "plan/cache_branches.hpp"

#include <algorithm>

#include "backends/reference/reference.hpp"
#include "ir/ports.hpp"
#include "passes/match.hpp"

namespace kiln {
namespace {

/// The If that `flag` steers, if the nodes around it would work on the results of either branch as they stand.
const Node* only_choice(const Graph& graph, Value flag) {
  const Node* choice = nullptr;
  for (const Node* node : graph.nodes()) {
    if (node->op.is<op::If>() && !choice) {
      choice = node;
    } else if (!node->op.is<op::Input>() && (decides_sizes(node->op) || !is_static(dims_in(node->op)))) {
      return nullptr;
    }
  }
  if (!choice || flag.dtype() != DType::kBool || product(flag.shape()) != 1) return nullptr;
  const Value condition = choice->inputs[0];
  if ((condition.as<op::Reshape>() ? condition.input(0) : condition) != flag) return nullptr;
  SymbolSet guarded;
  for (const Guard& guard : graph.guards()) add_symbols(Shape{guard.a, guard.b}, guarded);
  const SymbolSet given = input_symbols(graph);
  return std::ranges::all_of(guarded, [&](const auto& entry) { return given.contains(entry.first); }) ? choice
                                                                                                      : nullptr;
}

Graph with_branch(const Graph& graph, const Node& choice, const Graph& branch) {
  return rewrite(graph, reference::evaluate, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    if (&node != &choice) return {};
    const std::vector<Value> operands = rewriter.operands(node);
    rewriter.builder().inherit(branch);
    return copy_nodes(rewriter.builder(), branch, std::span(operands).subspan(1));
  });
}

bool sees_state(const Graph& graph, const StateLayout& layout) {
  SymbolSet lengths;
  for (const StateSlot& slot : layout.slots) {
    const Value past = graph.inputs()[slot.input].value;
    if (!graph.users(past).empty() || graph.is_output(past)) return true;
    if (slot.growing_axis) add_symbols({&past.dim(*slot.growing_axis), 1}, lengths);
  }
  for (std::size_t i = 0; i < graph.inputs().size(); ++i) {
    if (layout.is_state_input(i)) continue;
    std::erase_if(lengths, [&](const auto& entry) { return mentions(graph.inputs()[i].value.shape(), {entry}); });
  }
  return std::ranges::any_of(graph.nodes(),
                             [&](const Node* node) { return !node->op.is<op::Input>() && mentions(*node, lengths); });
}

}  // namespace

std::vector<Graph> split_on_cache_flag(const Graph& graph, const StateLayout& layout) {
  const std::optional<std::size_t> flag = find_port(graph.inputs(), kCacheFlag);
  const Node* choice = flag && !layout.slots.empty() ? only_choice(graph, graph.inputs()[*flag].value) : nullptr;
  if (!choice) return {};
  std::vector<Graph> branches;
  for (const auto& branch : subgraphs_of(choice->op)) branches.push_back(with_branch(graph, *choice, *branch));
  if (sees_state(branches[1], layout)) return {};
  return branches;
}

std::optional<Graph> start_caches_in_place(const Graph& without_past, const Graph& appending,
                                           const StateLayout& layout) {
  for (const StateSlot& slot : layout.slots) {
    if (!slot.cache) continue;
    Shape added = appending.outputs()[slot.cache->output].value.shape();
    added[*slot.growing_axis] = slot.cache->length - slot.cache->past;
    if (without_past.outputs()[slot.output].value.shape() != added) return std::nullopt;
  }
  return with_outputs(without_past, reference::evaluate, [&](Rewriter& rewriter) {
    Builder& b = rewriter.builder();
    b.set_sources({});
    for (const Port& port : std::span(appending.inputs()).subspan(without_past.inputs().size())) {
      b.input(port.name, port.value.type());
    }
    std::vector<Port> outputs = appending.outputs();
    for (std::size_t i = 0; i < without_past.outputs().size(); ++i) {
      outputs[i].value = rewriter[without_past.outputs()[i].value];
    }
    for (const StateSlot& slot : layout.slots) {
      if (!slot.cache) continue;
      const Value present = outputs[slot.output].value;
      const int axis = *slot.growing_axis;
      const Dim& length = present.dim(axis);
      // Without a state, the caller may give a past that this branch ignores, and its result leaves no room for that.
      const Dim is_shown = slot.cache->output == slot.output ? layout.is_stateless : 0;
      const Dim spare = (slot.cache->capacity - length) * (1 - is_shown);
      outputs[slot.output].value = narrow(b, present, axis, 0, length * layout.is_stateless);
      outputs[slot.cache->output].value =
          b.add(op::Append{axis, length + spare}, {cast(b, present, slot.cache->dtype), dim_scalar(b, spare)});
    }
    for (const Port& port : outputs) b.output(port.name, port.value, port.format);
  });
}

Graph join_branches(Graph appending, Graph starting, const Graph& model) {
  const std::size_t flag = *find_port(model.inputs(), kCacheFlag);
  const auto with_past = std::make_shared<const Graph>(std::move(appending));
  const auto without_past = std::make_shared<const Graph>(std::move(starting));
  op::If choice{with_past, without_past, {}};
  const std::vector<Port>& outputs = with_past->outputs();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    Shape& shape = choice.results.emplace_back(outputs[i].value.type()).shape;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis] != without_past->outputs()[i].value.dim(axis)) {
        shape[axis] = model.outputs().at(i).value.dim(axis);
      }
    }
  }
  Builder b(reference::evaluate);
  std::vector<Value> operands(1);
  for (const Port& port : with_past->inputs()) operands.push_back(b.input(port.name, port.value.type(), port.format));
  b.set_sources(only_choice(model, model.inputs()[flag].value)->sources);
  operands[0] = reshape(b, operands[1 + flag], {});
  const std::vector<Value> results = b.add_multi(choice, operands);
  for (std::size_t i = 0; i < outputs.size(); ++i) b.output(outputs[i].name, results[i], outputs[i].format);
  return std::move(b).finish();
}

}  // namespace kiln
