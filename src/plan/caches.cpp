#include "plan/caches.hpp"

#include <algorithm>
#include <unordered_map>

#include "backends/reference/reference.hpp"
#include "passes/match.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// From one float type to another, and nothing else.
bool converts_floats(const Node& node) {
  const auto* map = node.op.as<op::Map>();
  const auto only_converts = [](const Instruction& step) {
    return is_float(step.type) && (step.code == Opcode::kInput || step.code == Opcode::kCast);
  };
  return node.inputs.size() == 1 && is_float(node.inputs[0].dtype()) && !node.results.empty() &&
         is_float(node.output().dtype()) &&
         (node.op.is<op::Cast>() || (map && std::ranges::all_of(map->program.code, only_converts)));
}

Value before_conversions(Value value) {
  while (converts_floats(value.node())) value = value.input(0);
  return value;
}

/// The Concat that extends a slot's input into its output, if nothing else reads that input; else none.
Value extension_of(const Graph& graph, const StateSlot& slot) {
  const Value past = graph.inputs()[slot.input].value;
  const Value present = before_conversions(graph.outputs()[slot.output].value);
  const auto* concat = present.as<op::Concat>();
  if (!concat || slot.growing_axis != concat->axis || before_conversions(present.input(0)) != past) return {};
  if (std::ranges::count(past.shape(), past.dim(concat->axis)) > 1) return {};
  for (Value value = present; value != past; value = value.input(0)) {
    if (graph.only_user(value.input(0)) != &value.node()) return {};
  }
  return present;
}

/// Adds the types in which Attention takes `value`, through transposes and conversions. Any other reader adds
/// `value`'s.
void add_types_read(const Graph& graph, Value value, std::vector<DType>& types) {
  for (const Node* user : graph.users(value)) {
    if (user->op.is<op::Transpose>() || converts_floats(*user)) {
      add_types_read(graph, user->output(), types);
    } else {
      types.push_back(value.dtype());
    }
  }
}

/// A narrow engine extends a float32 cache in float32, for the sake of its output, and then converts all of it for each
/// read; so does the CPU with a 16-bit one. The cache may as well hold what is read.
DType cache_type(const Graph& graph, Value present) {
  std::vector<DType> types;
  add_types_read(graph, present, types);
  const bool agree = !types.empty() && std::ranges::count(types, types[0]) == std::ssize(types);
  return agree ? types[0] : present.dtype();
}

class CacheRewrite {
 public:
  CacheRewrite(const Graph& graph, StateLayout& layout) : graph_(graph), layout_(layout) {
    const SymbolSet of_inputs = input_symbols(graph);
    std::size_t next_output = graph.outputs().size();
    for (StateSlot& slot : layout.slots) {
      const Value present = extension_of(graph, slot);
      if (!present || slots_.contains(present)) continue;
      const Dim& length = present.dim(*slot.growing_axis);
      const auto is_given = [&](const Dim& symbol) { return of_inputs.contains(symbol.symbol_name()); };
      const auto is_known = [&](const Dim& size) { return std::ranges::all_of(size.symbols(), is_given); };
      if (!std::ranges::all_of(present.shape(), is_known)) continue;
      const DType dtype = cache_type(graph, present);
      const bool is_output_itself = graph.outputs()[slot.output].value == present && dtype == present.dtype();
      const Dim& past = present.input(0).dim(*slot.growing_axis);
      const Dim& capacity =
          capacities_.try_emplace(length, Dim::symbol(format("state#capacity{}", capacities_.size()))).first->second;
      slot.cache = {is_output_itself ? slot.output : next_output++,
                    dtype,
                    past,
                    length,
                    Dim::symbol(format("state#given:{}", past.symbol_name())),
                    capacity};
      slots_[present] = &slot;
      add_step_symbols(present, *slot.growing_axis);
    }
  }

  Graph run() && {
    return rewrite(
        graph_, reference::evaluate, [&](Rewriter& rewriter, const Node& node) { return replace(rewriter, node); },
        [&](Rewriter& rewriter) { add_outputs(rewriter); });
  }

 private:
  /// The past's length, and the sizes that guards tie to it, such as the length of a mask.
  void add_step_symbols(Value present, int axis) {
    const Dim& past = present.input(0).dim(axis);
    if (layout_.step_symbols.contains(past.symbol_name())) return;
    SymbolSet tied{{std::string(past.symbol_name()), past}}, of_new_parts;
    for (const Guard& guard : graph_.guards()) {
      SymbolSet symbols;
      add_symbols(Shape{guard.a, guard.b}, symbols);
      if (symbols.contains(past.symbol_name())) tied.merge(symbols);
    }
    for (const Value part : std::span(present.node().inputs).subspan(1)) add_symbols(part.shape(), of_new_parts);
    std::erase_if(tied, [&](const auto& entry) { return of_new_parts.contains(entry.first); });
    layout_.step_symbols.merge(tied);
  }

  Replacement replace(Rewriter& rewriter, const Node& node) {
    Builder& b = rewriter.builder();
    if (pasts_.empty()) add_pasts(b);
    if (node.results.size() != 1) return {};
    if (const auto slot = slots_.find(node.output()); slot != slots_.end())
      return {append(rewriter, node, *slot->second)};
    if (node.op.is<op::Attention>()) return replace_with(cached_attention(rewriter, node));
    // A kernel would look through this view, and then depend on the step. A copy keeps that from it.
    if (is_view(node.op) && mentions(node, layout_.step_symbols) &&
        !mentions(node.output().shape(), layout_.step_symbols)) {
      const DType dtype = node.output().dtype();
      return {b.add(op::Map{Program::cast(dtype, dtype)}, {b.add(node.op, rewriter.operands(node))})};
    }
    return {};
  }

  /// The model's own input has the past's length among its strides, and so would make its reader depend on the step.
  void add_pasts(Builder& b) {
    for (const StateSlot& slot : layout_.slots) {
      if (!slot.cache) continue;
      const Port& port = graph_.inputs()[slot.input];
      TensorType type = port.value.type();
      type.shape[*slot.growing_axis] = slot.cache->given;
      pasts_[&slot] = b.input(port.name, type);
    }
  }

  Value spare_of(Builder& b, const Dim& length) {
    Value& spare = spares_[length];
    if (!spare) spare = dim_scalar(b, capacities_.at(length) - length);
    return spare;
  }

  /// Returns the part of the cache that is in use, for readers that know nothing of caches.
  Value append(Rewriter& rewriter, const Node& concat, const StateSlot& slot) {
    Builder& b = rewriter.builder();
    const Cache& cache = *slot.cache;
    std::vector<Value> operands = rewriter.operands(concat);
    operands[0] = pasts_.at(&slot);
    for (Value& part : operands) part = cast(b, part, cache.dtype);
    operands.push_back(spare_of(b, cache.length));
    const Value buffer = buffers_[concat.output()] = b.add(op::Append{*slot.growing_axis, cache.capacity}, operands);
    return cast(b, narrow(b, buffer, *slot.growing_axis, 0, cache.length), concat.output().dtype());
  }

  /// `old` at its cache's capacity, if it is a cache but for transposes and conversions; else none.
  Value whole_cache(Builder& b, Value old) {
    if (const auto buffer = buffers_.find(old); buffer != buffers_.end()) return buffer->second;
    if (converts_floats(old.node())) return whole_cache(b, old.input(0));
    const Value inner = old.as<op::Transpose>() ? whole_cache(b, old.input(0)) : Value();
    return inner ? b.add(old.node().op, {inner}) : inner;
  }

  Value cached_attention(Rewriter& rewriter, const Node& node) {
    Builder& b = rewriter.builder();
    const Dim& length = node.inputs[1].dim(1);
    const auto capacity = capacities_.find(length);
    if (capacity == capacities_.end()) return {};
    std::vector<Value> operands = rewriter.operands(node);
    for (const std::size_t i : {1, 2}) {
      operands[i] = whole_cache(b, node.inputs[i]);
      if (!operands[i] || operands[i].dim(1) != capacity->second || operands[i].dtype() != operands[0].dtype())
        return {};
    }
    const Value spare = spare_of(b, length);
    if (operands.size() > 3) {
      Value& padded = biases_[length][operands[3]];
      if (!padded) {
        const Value bias = expand(b, operands[3], {length});
        padded = b.add(op::Append{bias.rank() - 1, capacity->second}, {bias, spare});
      }
      operands[3] = padded;
    }
    operands.push_back(spare);
    op::Attention attention = *node.op.as<op::Attention>();
    attention.cached = true;
    return b.add(attention, operands);
  }

  void add_outputs(Rewriter& rewriter) {
    Builder& b = rewriter.builder();
    b.set_sources({});
    std::vector<Port> outputs = graph_.outputs();
    for (Port& port : outputs) port.value = rewriter[port.value];
    for (const StateSlot& slot : layout_.slots) {
      if (!slot.cache) continue;
      const Port& present = graph_.outputs()[slot.output];
      const Value buffer = buffers_.at(before_conversions(present.value));
      if (slot.cache->output == slot.output) {
        outputs[slot.output].value = buffer;
        continue;
      }
      const Value shown = narrow(b, buffer, *slot.growing_axis, 0, slot.cache->capacity * layout_.is_stateless);
      outputs[slot.output].value = cast(b, shown, present.value.dtype());
      outputs.push_back({present.name + "#cache", buffer});
    }
    for (const Port& port : outputs) b.output(port.name, port.value, port.format);
  }

  const Graph& graph_;
  StateLayout& layout_;
  std::unordered_map<Value, const StateSlot*> slots_;  ///< By the old Concat.
  std::unordered_map<Value, Value> buffers_;           ///< The same.
  std::unordered_map<const StateSlot*, Value> pasts_;
  // These are by the length after the run.
  std::unordered_map<Dim, Dim> capacities_;
  std::unordered_map<Dim, Value> spares_;
  std::unordered_map<Dim, std::unordered_map<Value, Value>> biases_;
};

}  // namespace

Graph append_to_caches_in_place(const Graph& graph, StateLayout& layout) { return CacheRewrite(graph, layout).run(); }

}  // namespace kiln
