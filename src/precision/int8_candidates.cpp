#include "precision/int8_candidates.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "precision/hazards.hpp"
#include "precision/integer_ops.hpp"
#include "precision/layer_rules.hpp"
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
bool may_overflow(const Node& node) {
  const std::span<const Dim> filters = node.inputs[1].shape();
  const Dim depth = node.op.is<op::MatMul>() ? node.inputs[0].dim(-1) : product(filters.subspan(1));
  // Both operands may be unsigned, which halves the depth that is safe.
  return depth.max() > kDeepestIntegerSum / 2;
}

bool is_wanted_in_int8(const Node& node, const Config& config) {
  const std::optional<Precision> assigned = assigned_precision(node, config);
  return (assigned ? assigned : config.precision) == Precision::kInt8;
}

class IntegerForms {
 public:
  explicit IntegerForms(const Graph& graph)
      : hazards_(find_hazards(graph, DType::kFloat16)),
        after_input_(nodes_after(graph, [](const Op& op) { return op.is<op::Input>(); })) {}

  bool has(const Node& node) const {
    if (!is_weighted_layer(node) && !is_product_of_tensors(node)) return false;
    return std::all_of(node.inputs.begin(), node.inputs.end(), [](Value operand) {
      return !operand.constant() || std::isfinite(largest_magnitude(*operand.constant(), false));
    });
  }

 private:
  bool is_product_of_tensors(const Node& node) const {
    if (!is_bare_product(node.op) || node.output().dtype() != DType::kFloat32) return false;
    const Value left = node.inputs[0], right = node.inputs[1];
    if (!node.op.is<op::MatMul>() && (!has_integer_form(node) || left.constant())) return false;
    if (may_overflow(node) || product(left.shape()) == 0 || product(right.shape()) == 0) return false;
    for (const Value value : {left, right, node.output()}) {
      if (hazards_[value.id()] >= Hazard::kExact) return false;
    }
    // Weights that are still to be computed, as a model's own quantised ones are, must not get a single scale.
    const std::vector<Value> activations = activations_of(node);
    return std::all_of(activations.begin(), activations.end(),
                       [&](Value v) { return v.as<op::Input>() || after_input_[v.node().position]; });
  }

  std::vector<Hazard> hazards_;
  std::vector<bool> after_input_;
};

}  // namespace

std::vector<const Node*> int8_candidates(const Graph& graph, const Config& config) {
  const IntegerForms forms(graph);
  const std::vector<bool> after_product = nodes_after(graph, is_product);
  const std::vector<bool> unmeasurable = follows_selection(graph);
  std::vector<const Node*> layers, stems;
  for (const Node* node : graph.nodes()) {
    if (!is_product(node->op) || !is_wanted_in_int8(*node, config) || !forms.has(*node)) continue;
    if (unmeasurable[node->position] && !assigned_precision(*node, config)) continue;
    const bool stem = !assigned_precision(*node, config) && node->op.is<op::Conv>() && !after_product[node->position] &&
                      node->inputs[0].dim(-1).max() <= kMostStemChannels;
    (stem ? stems : layers).push_back(node);
  }
  return layers.empty() ? stems : layers;
}

LeftWide layers_left_wide(const Graph& graph, const Config& config, const std::vector<const Node*>& candidates) {
  const std::unordered_set<const Node*> served(candidates.begin(), candidates.end());
  LeftWide wide;
  for (const Node* node : graph.nodes()) {
    if (!is_product(node->op) && !node->op.is<op::Attention>()) continue;
    if (!is_float(node->inputs[0].dtype()) || served.contains(node) || !is_wanted_in_int8(*node, config)) continue;
    if ((node->op.is<op::MatMul>() || node->op.is<op::Conv>()) && may_overflow(*node)) {
      wide.too_deep.push_back(layer_name(*node));
    } else if (assigned_precision(*node, config)) {
      wide.requested.push_back(layer_name(*node));
    }
  }
  return wide;
}

}  // namespace kiln
