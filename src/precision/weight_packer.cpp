#include "precision/weight_packer.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "ir/packed_weights.hpp"
#include "passes/match.hpp"
#include "precision/hazards.hpp"
#include "precision/layer_rules.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::int64_t kPackedBlock = 32;
/// A smaller matrix is not worth its error.
constexpr std::int64_t kFewestPackedElements = 1024;

/// By value, whether it goes on to a layer as features do. Rows of rotary angles are multiplied by data instead, and
/// those of a mask end in a Softmax; both must stay exact.
std::vector<bool> feature_values(const Graph& graph) {
  std::vector<bool> features(graph.value_count());
  for (const Port& port : graph.outputs()) features[port.value.id()] = true;
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    if (node.results.empty()) continue;
    const Op& op = node.op;
    const bool scales = is(node.output(), BinaryFn::kMul) &&
                        std::ranges::any_of(node.inputs, [](Value operand) { return operand.constant() != nullptr; });
    const bool passes_on = is_view(op) || op.is<op::Cast>() || op.is<op::Concat>() || op.is<op::Reduce>() ||
                           is(node.output(), BinaryFn::kAdd) || scales;
    if (!is_product(op) && !op.is<op::Norm>() && !(passes_on && features[node.output().id()])) continue;
    for (const Value operand : node.inputs) features[operand.id()] = true;
  }
  return features;
}

struct PackableLayer {
  std::size_t operand = 0;
  bool transposed = false;  ///< Whether its sums run down the columns of its weights.
  std::string name;
};

std::unordered_map<const Node*, PackableLayer> packable_layers(const Graph& graph, const Config& config) {
  const std::vector<Hazard> hazards = find_hazards(graph, DType::kFloat16);
  const std::vector<bool> features = feature_values(graph);
  std::unordered_map<const Node*, PackableLayer> layers;
  std::unordered_map<Value, std::string> names;
  for (const Node* node : graph.nodes()) {
    const bool multiplies = node->op.is<op::MatMul>();
    const bool embeds = !multiplies && matrix_read_by_rows(*node) && features[node->output().id()];
    if ((!multiplies && !embeds) || assigned_precision(*node, config)) continue;
    const Value weights = node->inputs[multiplies ? 1 : 0];
    if (!weights.is_weight() || weights.rank() != 2 || compute_type(weights.dtype()) != DType::kFloat32) continue;
    const bool transposed = !matrix_read_by_rows(*node);
    const Tensor& data = *weights.constant();
    if (data.shape()[transposed ? 0 : 1] < kPackedBlock || data.size() < kFewestPackedElements) continue;
    if (hazards[weights.id()] >= Hazard::kExact || !std::isfinite(largest_magnitude(data, false))) continue;
    layers[node] = {multiplies ? 1U : 0U, transposed, names.try_emplace(weights, layer_name(*node)).first->second};
  }
  return layers;
}

}  // namespace

int weight_bits(const Config& config) {
  if (config.weight_precision.empty()) return 0;
  const std::string name = lowercase(config.weight_precision);
  if (name != "int4" && name != "int8") refuse("weight_precision: '{}' is none of int8, int4", printable(name));
  return name == "int4" ? 4 : 8;
}

std::vector<std::string> WeightPacker::layers(const Graph& graph) const {
  std::vector<std::string> names;
  if (weight_bits(config_) == 0) return names;
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  const auto packable = packable_layers(graph, config_);
  for (const Node* node : graph.nodes()) {
    for (const auto& inner : subgraphs_of(node->op)) std::ranges::for_each(layers(*inner), add);
    if (packable.contains(node)) add(packable.at(node).name);
  }
  return names;
}

void WeightPacker::warn_if_idle(const Graph& graph, const Reporter& reporter) const {
  if (weight_bits(config_) == 0 || !layers(graph).empty()) return;
  reporter.warn(
      "`weight_precision` has no effect: it packs the float weights of matrix products and embedding tables, and this "
      "model has none to pack");
}

Value WeightPacker::packed(Builder& b, Value weights, bool transposed, int bits) {
  const Tensor& data = *weights.constant();
  Packed& known = known_[{data.data(), data.shape(), transposed, bits}];
  if (known.constants.empty()) {
    known.source = data;
    Builder own(evaluator_);  // So that a transposed copy does not outlive this call.
    Value rows = copy_constant(own, weights);
    if (transposed) rows = own.fold(op::Transpose{{1, 0}}, {rows})[0];
    for (const Value part : own.fold(op::Pack{bits, kPackedBlock}, {rows})) known.constants.push_back(part.node().op);
  }
  std::vector<Value> parts;
  for (const Op& constant : known.constants) parts.push_back(b.add(constant));
  return b.add(op::Unpack{bits, kPackedBlock, data.shape()[transposed ? 0 : 1], data.dtype(), true}, parts);
}

Graph WeightPacker::run(const Graph& graph, const Reporter& reporter, const WiderWeights& wider) {
  return transform_with_subgraphs(graph, evaluator_, [&](const Graph& part) {
    const auto packable = packable_layers(part, config_);
    std::map<std::pair<std::size_t, bool>, Value> made;
    double done = 0;
    return rewrite(part, evaluator_, [&](Rewriter& rewriter, const Node& node) -> Replacement {
      if (!packable.contains(&node)) return {};
      reporter.progress("Packing weights", ++done / static_cast<double>(packable.size()));
      const PackableLayer& layer = packable.at(&node);
      const int bits = wider.contains(layer.name) ? wider.at(layer.name) : weight_bits(config_);
      if (bits == 0) return {};
      std::vector<Value> operands = rewriter.operands(node);
      Value& weights = made[{node.inputs[layer.operand].id(), layer.transposed}];
      if (!weights) weights = packed(rewriter.builder(), operands[layer.operand], layer.transposed, bits);
      operands[layer.operand] = weights;
      const Op op = layer.transposed ? op::MatMul{true, *epilogue_of(node.op)} : node.op;
      return {rewriter.builder().add(op, operands)};
    });
  });
}

}  // namespace kiln
