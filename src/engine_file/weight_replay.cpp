#include "engine_file/weight_replay.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "backends/reference/reference.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "precision/half_range.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

using RecipePointer = std::shared_ptr<const Recipe>;

/// An Opaque node of this name has a weight's type. Its operand is an empty constant with the weight's recipe.
constexpr std::string_view kAbsentWeight = "(absent weight)";

std::string first_param(const Recipe& recipe) {
  std::string name = recipe.param;
  for (const RecipePointer& operand : recipe.operands) name = name.empty() ? first_param(*operand) : name;
  return name;
}

class Replay {
 public:
  Replay(const std::map<std::string, Tensor>& fresh, const std::map<std::string, Tensor>& held)
      : fresh_(fresh), held_(held) {}

  /// Calls `rule` on the nodes of the graph and of its subgraphs.
  Graph run(const Graph& graph, const Rewriter::Rule& rule) {
    Graph replayed = transform_with_subgraphs(
        graph, reference::evaluate, [&](const Graph& each) { return rewrite(each, reference::evaluate, rule); });
    if (missing_.empty()) return replayed;
    refuse("these weights are folded together with others, which must be given too: {}",
           printable(join(std::vector(missing_.begin(), missing_.end()))));
  }

  bool changes(const RecipePointer& recipe) { return renewed(recipe) != recipe; }

  /// Nothing if a Param is missing.
  std::optional<op::Constant> weight(const op::Constant& old, const TensorType& type) {
    const RecipePointer recipe = renewed(old.recipe);
    if (!is_complete(*recipe)) return std::nullopt;
    const Tensor data = compute(*recipe);
    if (data.dtype() == DType::kFloat16 && recipe->op && recipe->op->is<op::Cast>()) {
      const double peak = largest_magnitude(compute(*recipe->operands[0]));
      if (peak > 0 && peak < kFaintForHalf && largest_magnitude(old.data) >= kFaintForHalf) {
        refuse("the weight '{}' is now too small for FP16, in which the engine holds it; build the model again",
               printable(first_param(*recipe)));
      }
    }
    large_steps_.clear();
    if (TensorType{data.dtype(), to_shape(data.shape())} != type) refuse("a weight's recipe does not give its type");
    return op::Constant{is_fresh(data) ? Tensor::copy_of(data.view()) : data, recipe};
  }

 private:
  /// The recipe itself if none of its Params changes.
  RecipePointer renewed(const RecipePointer& old) {
    if (const auto known = renewed_.find(old.get()); known != renewed_.end()) return known->second;
    Recipe recipe = *old;
    for (RecipePointer& operand : recipe.operands) operand = renewed(operand);
    const auto given = fresh_.find(recipe.param);
    if (given != fresh_.end() && recipe.data) recipe.data = Tensor::copy_of(given->second.view());
    const bool changes = given != fresh_.end() || recipe.operands != old->operands;
    return renewed_[old.get()] = changes ? std::make_shared<const Recipe>(std::move(recipe)) : old;
  }

  bool is_complete(const Recipe& recipe) {
    if (!recipe.param.empty() && !fresh_.contains(recipe.param) && !held_.contains(recipe.param)) {
      missing_.insert(recipe.param);
    }
    if (checked_.insert(&recipe).second) {
      for (const RecipePointer& operand : recipe.operands) is_complete(*operand);
    }
    return missing_.empty();
  }

  Tensor compute(const Recipe& recipe) {
    if (!recipe.param.empty()) return (fresh_.contains(recipe.param) ? fresh_ : held_).at(recipe.param);
    if (!recipe.op) return *recipe.data;
    for (const auto* steps : {&small_steps_, &large_steps_}) {
      if (const auto known = steps->find(&recipe); known != steps->end()) return known->second;
    }
    Builder builder(reference::evaluate);
    std::vector<Value> operands;
    for (const RecipePointer& operand : recipe.operands) operands.push_back(builder.literal(compute(*operand)));
    const std::vector<Value> results = builder.fold(*recipe.op, operands);
    if (recipe.result < 0 || recipe.result >= std::ssize(results)) refuse("a weight's recipe is malformed");
    const Tensor& result = *results[recipe.result].constant();
    if (result.dtype() == DType::kFloat16 && recipe.op->is<op::Cast>() &&
        has_overflowed(*operands[0].constant(), result)) {
      refuse("the weight '{}' is now too large for FP16, in which the engine holds it; build the model again",
             printable(first_param(recipe)));
    }
    return (result.bytes() <= kMostSharedBytes ? small_steps_ : large_steps_)[&recipe] = result;
  }

  /// Whether these are still the caller's own elements, which may change or go away.
  bool is_fresh(const Tensor& data) const {
    return std::ranges::any_of(fresh_, [&](const auto& entry) { return entry.second.data() == data.data(); });
  }

  const std::map<std::string, Tensor>& fresh_;
  const std::map<std::string, Tensor>& held_;
  std::unordered_map<const Recipe*, RecipePointer> renewed_;
  /// Small results, such as a layer's scales, serve several weights. Large ones are kept only within one.
  static constexpr std::size_t kMostSharedBytes = std::size_t{64} << 10;
  std::unordered_map<const Recipe*, Tensor> small_steps_, large_steps_;
  std::unordered_set<const Recipe*> checked_;
  std::set<std::string> missing_;
};

}  // namespace

void ParamIndex::add(const Graph& graph) {
  for (const Node* node : graph.nodes()) {
    for (const auto& subgraph : subgraphs_of(node->op)) add(*subgraph);
    const auto* constant = node->op.as<op::Constant>();
    if (!constant || !constant->recipe) continue;
    if (!constant->recipe->param.empty()) held.emplace(constant->recipe->param, constant->data);
    add(*constant->recipe);
  }
}

void ParamIndex::add(const Recipe& recipe) {
  if (!seen_.insert(&recipe).second) return;
  if (!recipe.param.empty()) types.emplace(recipe.param, recipe.type);
  if (!recipe.param.empty() && recipe.data) held.emplace(recipe.param, *recipe.data);
  for (const RecipePointer& operand : recipe.operands) add(*operand);
}

Graph replay_weights(const Graph& graph, const std::map<std::string, Tensor>& fresh,
                     const std::map<std::string, Tensor>& held) {
  Replay replay(fresh, held);
  return replay.run(graph, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const auto* old = node.op.as<op::Constant>();
    if (!old || !old->recipe || !replay.changes(old->recipe)) return {};
    const std::optional<op::Constant> weight = replay.weight(*old, node.output().type());
    if (!weight) return {};
    return {rewriter.builder().add(*weight)};
  });
}

Graph without_weights(const Graph& source, const ParamIndex& refittable) {
  const auto leave_out = [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const auto* weight = node.op.as<op::Constant>();
    if (!weight || !weight->recipe) return {};
    const std::string param = first_param(*weight->recipe);
    if (!refittable.types.contains(param) || std::ranges::binary_search(source.pinned_params(), param)) return {};
    Builder& b = rewriter.builder();
    const Value recipe = b.add(op::Constant{Tensor(), weight->recipe});
    return {b.add(op::Opaque{std::string(kAbsentWeight), "", {node.output().type()}}, {recipe})};
  };
  return transform_with_subgraphs(source, reference::evaluate, [&](const Graph& each) {
    return rewrite(eliminate_dead_code(each, {reference::evaluate}), reference::evaluate, leave_out);
  });
}

Graph with_weights(const Graph& skeleton, const std::map<std::string, Tensor>& params) {
  Replay replay(params, params);
  return replay.run(skeleton, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const auto* absent = node.op.as<op::Opaque>();
    if (!absent || absent->name != kAbsentWeight) return {};
    if (node.inputs.size() != 1 || node.results.size() != 1 || !node.inputs[0].is_weight()) {
      refuse("a weight has no recipe");
    }
    const auto weight = replay.weight(*node.inputs[0].as<op::Constant>(), node.output().type());
    return weight ? Replacement{rewriter.builder().add(*weight)} : Replacement{};
  });
}

}  // namespace kiln
