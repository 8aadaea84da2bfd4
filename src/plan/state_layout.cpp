#include "plan/state_layout.hpp"

#include <algorithm>

#include "ir/ports.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// The output that goes with a cache's input, by the names that exporters give.
std::optional<std::size_t> present_of(const Graph& graph, std::string_view input) {
  constexpr std::pair<std::string_view, std::string_view> kPrefixes[] = {{"past_key_values.", "present."},
                                                                         {"past_", "present_"}};
  for (const auto& [past, present] : kPrefixes) {
    if (!input.starts_with(past)) continue;
    if (const auto index = find_port(graph.outputs(), format("{}{}", present, input.substr(past.size())))) return index;
  }
  return std::nullopt;
}

bool can_feed(const TensorType& output, const TensorType& input) {
  const auto may_equal = [](const Dim& a, const Dim& b) { return a.min() <= b.max() && b.min() <= a.max(); };
  return output.dtype == input.dtype && std::ranges::equal(output.shape, input.shape, may_equal);
}

/// Whether a run makes a dynamic size larger. A size that only the run finds is taken to, except for the batch.
bool grows(const Dim& before, const Dim& after, int axis, const SymbolSet& of_inputs) {
  if (before.is_constant() || before == after) return false;
  const SymbolSet own{{std::string(before.symbol_name()), before}};
  if (!mentions(Shape{after - before}, own)) return true;
  const auto grows_at = [&](std::int64_t size) {
    Bindings small;
    for (const auto& [name, symbol] : of_inputs) small.set(name, size);
    small.set(before.symbol_name(), 0);
    const std::optional<std::int64_t> from_empty = after.try_evaluate(small);
    if (!from_empty) return axis > 0;
    small.set(before.symbol_name(), size);
    return mentions(Shape{after}, own) && (after.evaluate(small) > size || (*from_empty > 0 && *from_empty < size));
  };
  return grows_at(8) || grows_at(3);  // A sliding window of just that size would seem not to.
}

std::optional<int> growing_axis(const Graph& graph, const StateSlot& slot, const SymbolSet& of_inputs) {
  const Value before = graph.inputs()[slot.input].value, after = graph.outputs()[slot.output].value;
  for (int axis = before.rank(); axis-- > 0;) {
    if (grows(before.dim(axis), after.dim(axis), axis, of_inputs)) return axis;
  }
  return std::nullopt;
}

/// Adds the symbols that are lengths, and not batches: those on an axis of a Concat that also takes new elements.
void add_joined_symbols(const Graph& graph, const SymbolSet& of_state, SymbolSet& joined) {
  for (const Node* node : graph.nodes()) {
    for (const auto& subgraph : subgraphs_of(node->op)) add_joined_symbols(*subgraph, of_state, joined);
    const auto* concat = node->op.as<op::Concat>();
    if (!concat) continue;
    const auto is_new = [&](Value part) { return !mentions(Shape{part.dim(concat->axis)}, of_state); };
    if (std::ranges::none_of(node->inputs, is_new)) continue;
    for (const Value part : node->inputs) {
      const Dim& size = part.dim(concat->axis);
      if (!is_new(part) && size.symbols().size() == 1) add_symbols(Shape{size}, joined);
    }
  }
}

void find_length_axes(const Graph& graph, StateLayout& layout) {
  SymbolSet of_state, of_others, joined;
  for (std::size_t i = 0; i < graph.inputs().size(); ++i) {
    add_symbols(graph.inputs()[i].value.shape(), layout.is_state_input(i) ? of_state : of_others);
  }
  std::erase_if(of_state, [&](const auto& entry) { return of_others.contains(entry.first); });
  add_joined_symbols(graph, of_state, joined);
  for (StateSlot& slot : layout.slots) {
    const Value input = graph.inputs()[slot.input].value;
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (axis != slot.growing_axis && mentions(Shape{input.dim(axis)}, joined)) slot.length_axes.push_back(axis);
    }
  }
}

/// The port with the first of these names; or else the only one that `fits`.
std::optional<std::size_t> port_in_role(const std::vector<Port>& ports, std::initializer_list<std::string_view> names,
                                        const std::function<bool(std::size_t)>& fits) {
  for (const std::string_view name : names) {
    if (const auto index = find_port(ports, name)) return fits(*index) ? index : std::nullopt;
  }
  std::vector<std::size_t> fitting;
  for (std::size_t index = 0; index < ports.size(); ++index) {
    if (fits(index)) fitting.push_back(index);
  }
  return fitting.size() == 1 ? std::optional(fitting[0]) : std::nullopt;
}

std::optional<Decoder> find_decoder(const Graph& graph, const StateLayout& layout) {
  const auto tokens = port_in_role(graph.inputs(), {"decoder_input_ids", "input_ids"}, [&](std::size_t index) {
    const Value value = graph.inputs()[index].value;
    return !layout.is_state_input(index) && is_integer(value.dtype()) && value.rank() == 2 &&
           !graph.inputs()[index].name.ends_with("attention_mask");
  });
  const auto logits = port_in_role(graph.outputs(), {"logits"}, [&](std::size_t index) {
    const Value value = graph.outputs()[index].value;
    return !layout.is_state_output(index) && is_float(value.dtype()) && (value.rank() == 2 || value.rank() == 3);
  });
  if (!tokens || !logits) return std::nullopt;
  const bool has_prefix = graph.inputs()[*tokens].name.starts_with("decoder_");
  const auto mask = find_port(graph.inputs(), has_prefix ? "decoder_attention_mask" : "attention_mask");
  return Decoder{*tokens, *logits, mask && graph.inputs()[*mask].value.rank() == 2 ? mask : std::nullopt};
}

}  // namespace

bool StateLayout::is_state_input(std::size_t index) const {
  return std::ranges::count(slots, index, &StateSlot::input) > 0;
}

bool StateLayout::is_state_output(std::size_t index) const {
  return std::ranges::count(slots, index, &StateSlot::output) > 0;
}

void StateLayout::bind(Bindings& symbols, bool stateless, bool sampling) const {
  if (slots.empty()) return;
  symbols.set(is_stateless.symbol_name(), stateless ? 1 : 0);
  symbols.set(is_sampling.symbol_name(), sampling ? 1 : 0);
  const Cache* last = nullptr;
  for (const StateSlot& slot : slots) {
    if (!slot.cache || (last && last->given == slot.cache->given && last->capacity == slot.cache->capacity)) continue;
    last = &*slot.cache;
    symbols.set(slot.cache->given.symbol_name(), stateless ? slot.cache->past.evaluate(symbols) : 0);
    symbols.set(slot.cache->capacity.symbol_name(), slot.cache->length.evaluate(symbols));
  }
}

StateLayout find_state(const Model& model) {
  const Graph& graph = *model.graph;
  const auto fits = [&](const StateSlot& slot) {
    return can_feed(graph.outputs()[slot.output].value.type(), graph.inputs()[slot.input].value.type());
  };
  StateLayout layout;
  for (const auto& [input, output] : model.config.state) {
    const StateSlot slot{required_port(graph.inputs(), input, "input", "state"),
                         required_port(graph.outputs(), output, "output", "state")};
    if (!fits(slot)) {
      refuse("state: the output '{}' is {}, and cannot feed the input '{}', which is {}", printable(output),
             printable(to_string(graph.outputs()[slot.output].value.type())), printable(input),
             printable(to_string(graph.inputs()[slot.input].value.type())));
    }
    if (layout.is_state_input(slot.input) || layout.is_state_output(slot.output)) {
      refuse("state: '{}' or '{}' is in two pairs", printable(input), printable(output));
    }
    layout.slots.push_back(slot);
  }
  for (std::size_t input = 0; input < graph.inputs().size(); ++input) {
    const auto output = present_of(graph, graph.inputs()[input].name);
    if (!output || layout.is_state_input(input) || layout.is_state_output(*output) || !fits({input, *output})) continue;
    layout.slots.push_back({input, *output});
  }
  if (layout.slots.empty()) return layout;
  std::ranges::sort(layout.slots, {}, &StateSlot::input);
  const SymbolSet of_inputs = input_symbols(graph);
  for (StateSlot& slot : layout.slots) slot.growing_axis = growing_axis(graph, slot, of_inputs);
  find_length_axes(graph, layout);
  layout.decoder = find_decoder(graph, layout);
  return layout;
}

}  // namespace kiln
