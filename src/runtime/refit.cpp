#include "runtime/refit.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "backends/reference/reference.hpp"
#include "ir/rewrite.hpp"
#include "runtime/feed.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"

namespace kiln {
namespace {

using RecipePointer = std::shared_ptr<const Recipe>;

/// The Params behind a graph's weights.
struct ParamIndex {
  std::map<std::string, TensorType> types;
  /// The present elements of those that the engine still holds as they came.
  std::map<std::string, Tensor> held;

  explicit ParamIndex(const Graph& graph) { add(graph); }

 private:
  void add(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      for (const auto& subgraph : subgraphs_of(node->op)) add(*subgraph);
      const auto* constant = node->op.as<op::Constant>();
      if (!constant || !constant->recipe) continue;
      if (!constant->recipe->param.empty()) held.emplace(constant->recipe->param, constant->data);
      add(*constant->recipe);
    }
  }
  void add(const Recipe& recipe) {
    if (!seen_.insert(&recipe).second) return;
    if (!recipe.param.empty()) types.emplace(recipe.param, recipe.type);
    if (!recipe.param.empty() && recipe.data) held.emplace(recipe.param, *recipe.data);
    for (const RecipePointer& operand : recipe.operands) add(*operand);
  }

  std::unordered_set<const Recipe*> seen_;
};

std::uint64_t fingerprint_of(const Tensor& weight) {
  const Tensor values = weight.cast(DType::kFloat32);
  return checksum({values.as<char>(), values.bytes()});
}

Tensor fitted(const std::string& name, const Tensor& given, const TensorType& type) {
  if (!given.memory().is_host()) refuse("the weight '{}' must be in host memory", printable(name));
  if (to_shape(given.shape()) != type.shape) {
    refuse("the weight '{}' has the shape {}, not {}", printable(name), to_string(type.shape),
           to_string(given.shape()));
  }
  return converted(given, type.dtype, name);
}

/// Those of `weights` that the graph uses, in its own types.
std::map<std::string, Tensor> accepted_weights(const NamedWeights& weights, const ParamIndex& params,
                                               const Model& model) {
  std::vector<std::string> known;
  for (const auto& [name, type] : params.types) known.push_back(name);
  std::map<std::string, Tensor> accepted;
  for (const auto& [name, given] : weights.arrays) {
    const auto type = params.types.find(name);
    const auto kept = model.fixed_weights.find(name);
    if (kept != model.fixed_weights.end()) {
      if (kept->second != fingerprint_of(given)) {
        refuse("the weight '{}' cannot change, because the build relied on its values; build the model again",
               printable(name));
      }
    } else if (type != params.types.end()) {
      accepted.emplace(name, fitted(name, given, type->second));
    } else if (!weights.is_whole_model && !std::ranges::binary_search(model.unused_weights, name)) {
      refuse("the engine has no weight '{}'.{}", printable(name), suggestion(name, known));
    }
  }
  if (weights.is_whole_model) {
    std::erase_if(known, [&](const std::string& name) { return weights.arrays.contains(name); });
    if (!known.empty())
      refuse("it is another model: it lacks {} of the engine's weights, such as '{}'", known.size(),
             printable(known[0]));
  }
  if (weights.arrays.empty()) refuse("there are no weights to refit");
  return accepted;
}

bool has_half_infinity(const Tensor& tensor) {
  const std::span halves(tensor.as<std::uint16_t>(), tensor.dtype() == DType::kFloat16 ? tensor.size() : 0);
  return std::ranges::count_if(halves, [](std::uint16_t bits) { return (bits & 0x7fff) == 0x7c00; }) > 0;
}

std::string first_param(const Recipe& recipe) {
  std::string name = recipe.param;
  for (const RecipePointer& operand : recipe.operands) name = name.empty() ? first_param(*operand) : name;
  return name;
}

class Replay {
 public:
  Replay(const std::map<std::string, Tensor>& fresh, const ParamIndex& params) : fresh_(fresh), params_(params) {}

  Graph run(const Graph& graph) {
    return transform_with_subgraphs(graph, reference::evaluate, [&](const Graph& each) {
      return rewrite(each, reference::evaluate, [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
        const auto* constant = node.op.as<op::Constant>();
        if (!constant || !constant->recipe || renewed(constant->recipe) == constant->recipe) return {};
        const RecipePointer recipe = renewed(constant->recipe);
        if (!is_complete(*recipe)) return {};
        const Tensor data = compute(*recipe);
        large_steps_.clear();
        if (to_shape(data.shape()) != node.output().shape() || data.dtype() != node.output().dtype()) {
          refuse("a weight's recipe does not give its type");
        }
        return {rewriter.builder().add(op::Constant{is_fresh(data) ? Tensor::copy_of(data.view()) : data, recipe})};
      });
    });
  }

  const std::set<std::string>& missing() const { return missing_; }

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
    if (!recipe.param.empty() && !fresh_.contains(recipe.param) && !params_.held.contains(recipe.param)) {
      missing_.insert(recipe.param);
    }
    if (checked_.insert(&recipe).second) {
      for (const RecipePointer& operand : recipe.operands) is_complete(*operand);
    }
    return missing_.empty();
  }

  Tensor compute(const Recipe& recipe) {
    if (!recipe.param.empty()) return (fresh_.contains(recipe.param) ? fresh_ : params_.held).at(recipe.param);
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
    const auto is_finite = [](Value operand) {
      return std::ranges::all_of(operand.constant()->to_doubles(), [](double x) { return std::isfinite(x); });
    };
    if (has_half_infinity(result) && std::ranges::all_of(operands, is_finite)) {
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
  const ParamIndex& params_;
  std::unordered_map<const Recipe*, RecipePointer> renewed_;
  /// Small results, such as a layer's scales, serve several weights. Large ones are kept only within one.
  static constexpr std::size_t kMostSharedBytes = std::size_t{64} << 10;
  std::unordered_map<const Recipe*, Tensor> small_steps_, large_steps_;
  std::unordered_set<const Recipe*> checked_;
  std::set<std::string> missing_;
};

}  // namespace

void note_source_weights(const Graph& source, Model& model) {
  const ParamIndex used(*model.graph);
  const std::map<std::string, Tensor> literals = named_constants(source, ConstantKinds::kLiterals);
  for (const auto& [name, data] : named_constants(source, ConstantKinds::kAll)) {
    if (literals.contains(name) || std::ranges::binary_search(model.graph->pinned_params(), name)) {
      model.fixed_weights[name] = fingerprint_of(data);
    } else if (!used.types.contains(name)) {
      model.unused_weights.push_back(name);
    }
  }
}

std::shared_ptr<const Compiled> refitted(const Compiled& compiled, const NamedWeights& weights) {
  Model model = compiled.model;
  model.file = nullptr;  // It is whole again, and other threads may be reading it.
  const ParamIndex params(*model.graph);
  const std::map<std::string, Tensor> fresh = accepted_weights(weights, params, model);
  Replay replay(fresh, params);
  model.graph = std::make_shared<const Graph>(replay.run(*model.graph));
  if (!replay.missing().empty()) {
    refuse("these weights are folded together with others, which must be given too: {}",
           printable(join(std::vector(replay.missing().begin(), replay.missing().end()))));
  }
  if (model.config.precision == Precision::kInt8 || !model.report.method.empty()) {
    reporter_of(model.config)
        .warn(
            "the new weights are quantised with the old activation scales and equalisation, and without bias "
            "correction");
  }
  if (!model.config.tolerance.empty()) {
    reporter_of(model.config).warn("`tolerance` was met with the old weights, and is not measured again");
  }
  model.report = {.method = model.report.method};
  model.config.device = compiled.kernels.device;
  model.config.replan = true;
  return std::make_shared<const Compiled>(std::move(model), compiled.kernels);
}

std::vector<TensorSpec> refittable_weights(const Graph& graph) {
  std::vector<TensorSpec> specs;
  for (const auto& [name, type] : ParamIndex(graph).types) {
    if (std::ranges::binary_search(graph.pinned_params(), name)) continue;
    const Ints shape = static_sizes(type.shape);
    specs.push_back({name, type.dtype, shape, std::vector<std::string>(shape.size()), {}, shape, shape, shape});
  }
  return specs;
}

}  // namespace kiln
