// Programs read and write any float type, so element-wise ops and products deliver whatever their readers want. Other
// ops follow their operands. A Cast is added only where the two do not meet.
#include "precision/narrowing.hpp"

#include <algorithm>
#include <map>

#include "passes/match.hpp"
#include "precision/hazards.hpp"
#include "precision/layer_rules.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr DType kWide = DType::kFloat32;

bool is_retypable(DType dtype) { return dtype == kWide || is_half(dtype); }

DType float_type_of(Precision precision) {
  if (precision == Precision::kBf16) return DType::kBFloat16;
  return precision == Precision::kFp16 || is_quantized(precision) ? DType::kFloat16 : kWide;
}

/// `program` with its float result stored as `to`.
Program storing_as(Program program, DType to) {
  const Instruction last = program.code.back();
  const bool rounds = last.code == Opcode::kCast && is_half(last.type);
  if (rounds && last.a + 2 == std::ssize(program.code) && program.code[last.a].type == kWide) {
    program.code.pop_back();
  } else if (rounds) {
    program.code.back().type = kWide;
  }
  if (to != kWide) program.cast(static_cast<int>(program.code.size()) - 1, to);
  return program;
}

class Narrowing {
 public:
  Narrowing(const Graph& graph, const Config& config, const KeptWide& kept, const std::vector<Demand>& of_outputs)
      : graph_(graph), layer_type_(graph.nodes().size()), must_be_wide_(graph.value_count()) {
    const std::optional<DType> fallback = default_float_type(config);
    hazards_ = find_hazards(graph, fallback == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16, of_outputs);
    for (const Node* node : graph.nodes()) {
      if (node->results.empty()) continue;
      const Value result = node->output();
      auto assigned = assigned_precision(*node, config);
      if (assigned && is_quantized(*assigned)) assigned.reset();
      const bool widened = assigned ? float_type_of(*assigned) == kWide : kept.layers.contains(layer_name(*node));
      layer_type_[node->position] = widened ? kWide : assigned ? float_type_of(*assigned) : fallback;
      if (kept.tensors.contains(source_name(result))) hazards_[result.id()] = Hazard::kHuge;
      for (std::size_t i = 0; i < node->inputs.size() && is_view(node->op); ++i) {
        hazards_[result.id()] = std::max(hazards_[result.id()], hazards_[node->inputs[i].id()]);
      }
      // With no precision to aim at, the model's own types stand.
      const bool at_risk = layer_type_[node->position] && hazards_[result.id()] != Hazard::kNone;
      must_be_wide_[result.id()] = at_risk || (widened && !node->op.is<op::Constant>());
    }
    plan_storage();
  }

  Graph run(Evaluator evaluator) && {
    Builder b(evaluator);
    b.inherit(graph_);
    mapped_.resize(graph_.value_count());
    for (const Port& port : graph_.inputs())
      mapped_[port.value.id()] = b.input(port.name, port.value.type(), port.format);
    for (const Node* node : graph_.nodes()) {
      if (node->op.is<op::Input>()) continue;
      b.set_sources(node->sources);
      const std::vector<Value> results = retyped(b, *node);
      for (const Value old : node->outputs()) {
        mapped_[old.id()] = results[old.index()];
        if (!old.name().empty()) b.name(results[old.index()], old.name());
      }
    }
    for (const Port& port : graph_.outputs())
      b.output(port.name, stored(b, port.value, port.value.dtype()), port.format);
    return std::move(b).finish_pruned();
  }

 private:
  /// The type in which a product or an Attention takes its operands.
  DType operand_type(const Node& node) const {
    const std::size_t count = is_product(node.op) ? 2 : 3;
    const std::optional<DType> type = layer_type_[node.position];
    const Hazard least = type == DType::kBFloat16 ? Hazard::kExact : Hazard::kSquare;
    const bool risky = std::any_of(node.inputs.begin(), node.inputs.begin() + count,
                                   [&](Value v) { return hazards_[v.id()] >= least; });
    return !type ? node.inputs[0].dtype() : risky ? kWide : *type;
  }

  /// The type that operand `index` should have; nothing if any will do.
  std::optional<DType> wanted_by(const Node& node, std::size_t index) const {
    if (is_product(node.op) || node.op.is<op::Attention>()) {
      return index < (is_product(node.op) ? 2U : 3U) ? std::optional(operand_type(node)) : std::nullopt;
    }
    // Only the product narrows: the state stays as it is. A ReLU cell's state has no bound.
    if (const auto* recurrent = node.op.as<op::Recurrent>(); recurrent && index == 1) {
      const bool keeps_type = recurrent->cell == RecurrentCell::kRelu || hazards_[node.inputs[1].id()] != Hazard::kNone;
      if (!keeps_type && layer_type_[node.position]) return layer_type_[node.position];
    }
    if (shares_result_type(node, index)) return storage_[node.output().id()];
    if (is_elementwise(node.op) || node.op.is<op::Norm>() || node.op.is<op::ArgReduce>()) return std::nullopt;
    return node.inputs[index].dtype();
  }

  /// From the outputs back: a value takes the type that all its readers want, or else its own layer's.
  void plan_storage() {
    storage_.resize(graph_.value_count());
    for (auto it = graph_.nodes().rbegin(); it != graph_.nodes().rend(); ++it) {
      const Node& node = **it;
      if (node.results.empty() || !is_retypable(node.output().dtype())) continue;
      const Value value = node.output();
      const DType own = layer_type_[node.position].value_or(value.dtype());
      bool wide = graph_.is_output(value) && value.dtype() == kWide, only_wide = wide, others = false;
      std::optional<DType> narrow;
      if (graph_.is_output(value) && !wide) narrow = value.dtype();
      bool only_products = !graph_.is_output(value);
      for (const Node* user : graph_.users(value)) {
        only_products = only_products && is_product(user->op);
        for (std::size_t i = 0; i < user->inputs.size(); ++i) {
          if (user->inputs[i] != value) continue;
          const std::optional<DType> type = wanted_by(*user, i);
          if (!type) others = true;
          if (type && *type != kWide) narrow = type;
          wide = wide || type == kWide;
          // A wide result cannot be made from an operand that was already rounded without a Cast.
          only_wide =
              only_wide || (type == kWide && shares_result_type(*user, i) && must_be_wide_[user->output().id()]);
        }
      }
      const bool rounded_anyway = narrow && !wide && !others && (only_products || graph_.is_output(value));
      if (rounded_anyway) {
        storage_[value.id()] = *narrow;
      } else {
        storage_[value.id()] = must_be_wide_[value.id()] || only_wide || (wide && !narrow) ? kWide : own;
      }
    }
  }

  /// The new value for `old` as `type`.
  Value stored(Builder& b, Value old, DType type) {
    const Value value = mapped_[old.id()];
    if (value.dtype() == type) return value;
    Value& converted = casts_[{old.id(), type}];
    if (converted) return converted;
    if (!value.as<op::Unpack>()) return converted = add_or_fold(b, op::Cast{type}, {value});
    op::Unpack unpack = *value.as<op::Unpack>();
    unpack.to = type;
    return converted = b.add(unpack, value.node().inputs);
  }

  std::vector<Value> retyped(Builder& b, const Node& node) {
    const bool floats = !node.results.empty() && is_retypable(node.output().dtype());
    const DType result = !floats                       ? kWide
                         : shares_result_type(node, 0) ? shared_type(node)
                                                       : storage_[node.output().id()];
    std::vector<Value> operands;
    bool changed = floats && result != node.output().dtype();
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Value old = node.inputs[i];
      std::optional<DType> type;
      if (is_retypable(old.dtype())) type = shares_result_type(node, i) ? result : wanted_by(node, i);
      if (!type && floats && old.constant() && is_half(old.dtype()) && layer_type_[node.position]) type = kWide;
      operands.push_back(type ? stored(b, old, *type) : mapped_[old.id()]);
      changed = changed || operands.back().dtype() != old.dtype();
    }
    if (changed && is_product(node.op)) {
      Program epilogue = *epilogue_of(node.op);
      const DType bare_result = is_half(operands[0].dtype()) ? operands[0].dtype() : kWide;
      if (epilogue.empty() && floats && result != bare_result) epilogue.input(0, kWide);
      if (!epilogue.empty() && floats) epilogue = storing_as(std::move(epilogue), result);
      return {b.add(with_epilogue(node.op, std::move(epilogue)), operands)};
    }
    if (changed && is_elementwise(node.op)) {
      if (floats && node.op.is<op::Cast>() && operands[0].dtype() == result) return {operands[0]};
      const auto fits = [&](Value v) { return !is_retypable(v.dtype()) || v.dtype() == result; };
      const bool plain = node.op.is<op::Unary>() || node.op.is<op::Binary>() || node.op.is<op::Where>();
      if (plain && floats && std::all_of(operands.begin(), operands.end(), fits)) return {b.add(node.op, operands)};
      const Program program = to_program(node.op, dtypes_of(node.inputs));
      return {b.add(op::Map{floats ? storing_as(program, result) : program}, operands)};
    }
    return b.add_multi(node.op, operands);
  }

  /// The type of an op whose result has its operands' type.
  DType shared_type(const Node& node) const {
    const Value result = node.output();
    if (node.op.is<op::Attention>()) return must_be_wide_[result.id()] ? kWide : operand_type(node);
    if (must_be_wide_[result.id()] && storage_[result.id()] == kWide) return kWide;
    std::optional<DType> agreed;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Value operand = mapped_[node.inputs[i].id()];
      if (!shares_result_type(node, i) || operand.constant() || operand.as<op::Unpack>()) continue;
      if (agreed && agreed != operand.dtype()) return storage_[result.id()];
      agreed = operand.dtype();
    }
    // A view changes no value, so it never needs a Cast; any other op of a float32 build does.
    if (!is_view(node.op) && layer_type_[node.position] == kWide && !graph_.is_output(result)) return kWide;
    return agreed.value_or(storage_[result.id()]);
  }

  const Graph& graph_;
  std::vector<Hazard> hazards_;
  std::vector<std::optional<DType>> layer_type_;
  std::vector<bool> must_be_wide_;
  std::vector<DType> storage_;
  std::vector<Value> mapped_;
  std::map<std::pair<std::size_t, DType>, Value> casts_;
};

bool has_half_values(const Graph& graph) {
  return std::any_of(graph.nodes().begin(), graph.nodes().end(),
                     [](const Node* node) { return !node->results.empty() && is_half(node->output().dtype()); });
}

/// `of_outputs` is what the graph around `graph` asks of its outputs.
Graph narrowed(const Graph& graph, const Config& config, Evaluator evaluator, const KeptWide& kept,
               const std::vector<Demand>& of_outputs) {
  const auto has_subgraphs = [](const Node* node) { return !subgraphs_of(node->op).empty(); };
  if (std::ranges::none_of(graph.nodes(), has_subgraphs))
    return Narrowing(graph, config, kept, of_outputs).run(evaluator);
  const std::vector<Demand> demands = find_demands(graph, {}, of_outputs);
  const Graph outer = rewrite(graph, evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    auto subgraphs = subgraphs_of(node.op);
    if (subgraphs.empty()) return {};
    const std::vector<Demand> of_inner_outputs = demands_on_inner_outputs(node, demands);
    for (auto& inner : subgraphs) {
      inner = std::make_shared<const Graph>(narrowed(*inner, config, evaluator, kept, of_inner_outputs));
      rewriter.builder().inherit({}, inner->pinned_params());
    }
    return rewriter.builder().add_multi(with_subgraphs(node.op, subgraphs), rewriter.operands(node));
  });
  return Narrowing(outer, config, kept, of_outputs).run(evaluator);
}

}  // namespace

std::optional<DType> default_float_type(const Config& config) {
  return config.precision ? std::optional(float_type_of(*config.precision)) : std::nullopt;
}

bool narrows_to_fp16(const Config& config) {
  const auto asks_for_it = [](const auto& entry) { return entry.second == Precision::kFp16; };
  return default_float_type(config) == DType::kFloat16 || std::ranges::any_of(config.layer_precisions, asks_for_it);
}

Graph narrow_floats(const Graph& graph, const Config& config, const PassContext& context, const KeptWide& kept) {
  const std::optional<DType> type = default_float_type(config);
  if (!config.layer_precisions.empty() || (type && type != kWide)) {
    return narrowed(graph, config, context.evaluator, kept, {});
  }
  return transform_with_subgraphs(graph, context.evaluator, [&](const Graph& part) {
    if (!type || !has_half_values(part)) return copy_graph(part, context.evaluator);
    return Narrowing(part, config, kept, {}).run(context.evaluator);
  });
}

}  // namespace kiln
