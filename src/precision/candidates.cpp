#include "precision/candidates.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "precision/hazards.hpp"
#include "precision/layer_rules.hpp"
#include "precision/quantized_ops.hpp"
#include "precision/selections.hpp"

namespace kiln {
namespace {

constexpr std::int64_t kMostStemChannels = 4;

/// By node, whether some node before it is of that kind.
std::vector<bool> nodes_after(const Graph& graph, bool (*is_kind)(const Op&)) {
  std::vector<bool> after(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    after[node->position] = std::any_of(node->inputs.begin(), node->inputs.end(), [&](Value input) {
      return is_kind(input.node().op) || after[input.node().position];
    });
  }
  return after;
}

/// Whether the integer sums of a product that is no weighted layer could pass 32 bits.
bool may_overflow(const Node& node, const Config& config) {
  if (wants_fp8(config)) return false;
  const std::span<const Dim> filters = node.inputs[1].shape();
  const Dim depth = node.op.is<op::MatMul>() ? node.inputs[0].dim(-1) : product(filters.subspan(1));
  // Both operands may be unsigned, which halves the depth that is safe.
  return depth.max() > kDeepestIntegerSum / 2;
}

bool is_wanted_quantized(const Node& node, const Config& config) {
  return is_quantized(assigned_precision(node, config).value_or(config.precision.value_or(Precision::kFp32)));
}

bool gains_little(const Node& node, bool follows_product, const Config& config) {
  const auto* conv = node.op.as<op::Conv>();
  if (!conv) return false;
  const bool is_stem = !follows_product && node.inputs[0].dim(-1).max() <= kMostStemChannels;
  return is_stem || (conv->groups > 1 && wants_fp8(config));
}

class QuantizedForms {
 public:
  QuantizedForms(const Graph& graph, const Config& config)
      : config_(config),
        hazards_(find_hazards(graph, DType::kFloat16)),
        after_input_(nodes_after(graph, [](const Op& op) { return op.is<op::Input>(); })) {}

  bool has(const Node& node) const {
    if (!is_weighted_layer(node) && !is_product_of_tensors(node)) return false;
    return std::all_of(node.inputs.begin(), node.inputs.end(), [](Value operand) {
      return !operand.constant() || std::isfinite(largest_magnitude(*operand.constant(), false));
    });
  }

 private:
  bool is_product_of_tensors(const Node& node) const {
    if (!is_bare_product(node.op) || node.inputs[0].dtype() != DType::kFloat32) return false;
    const Value left = node.inputs[0], right = node.inputs[1];
    if (!node.op.is<op::MatMul>() && (!has_layer_form(node) || left.constant())) return false;
    if (may_overflow(node, config_) || product(left.shape()) == 0 || product(right.shape()) == 0) return false;
    for (const Value value : {left, right, node.output()}) {
      if (hazards_[value.id()] >= Hazard::kExact) return false;
    }
    // Weights that are still to be computed, as a model's own quantised ones are, must not get a single scale.
    const std::vector<Value> activations = activations_of(node);
    return std::all_of(activations.begin(), activations.end(),
                       [&](Value v) { return v.as<op::Input>() || after_input_[v.node().position]; });
  }

  const Config& config_;
  std::vector<Hazard> hazards_;
  std::vector<bool> after_input_;
};

}  // namespace

std::vector<const Node*> quantization_candidates(const Graph& graph, const Config& config) {
  const QuantizedForms forms(graph, config);
  const std::vector<bool> after_product = nodes_after(graph, is_product);
  const std::vector<bool> unmeasurable = follows_selection(graph);
  std::vector<const Node*> layers, spares;
  for (const Node* node : graph.nodes()) {
    if (!is_product(node->op) || !is_wanted_quantized(*node, config) || !forms.has(*node)) continue;
    if (unmeasurable[node->position] && !assigned_precision(*node, config)) continue;
    const bool is_spare =
        !assigned_precision(*node, config) && gains_little(*node, after_product[node->position], config);
    (is_spare ? spares : layers).push_back(node);
  }
  return layers.empty() ? spares : layers;
}

LeftWide layers_left_wide(const Graph& graph, const Config& config, const std::vector<const Node*>& candidates) {
  const std::unordered_set<const Node*> served(candidates.begin(), candidates.end());
  LeftWide wide;
  for (const Node* node : graph.nodes()) {
    if (!is_product(node->op) && !node->op.is<op::Attention>()) continue;
    if (!is_float(node->inputs[0].dtype()) || is_fp8(node->inputs[0].dtype())) continue;
    if (served.contains(node) || !is_wanted_quantized(*node, config)) continue;
    if ((node->op.is<op::MatMul>() || node->op.is<op::Conv>()) && may_overflow(*node, config)) {
      wide.too_deep.push_back(layer_name(*node));
    } else if (assigned_precision(*node, config)) {
      wide.requested.push_back(layer_name(*node));
    }
  }
  return wide;
}

}  // namespace kiln
