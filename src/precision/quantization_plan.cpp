#include "precision/quantization_plan.hpp"

#include <algorithm>
#include <numeric>

#include "precision/layer_rules.hpp"
#include "precision/quantized_ops.hpp"

namespace kiln {
namespace {

bool has_one_result(const Node& node) { return node.results.size() == 1 && !node.inputs.empty(); }

/// By node, whether it leads to an output with no product in between.
std::vector<bool> feeding_outputs(const Graph& graph) {
  std::vector<bool> feeds(graph.nodes().size());
  for (const Port& port : graph.outputs()) feeds[port.value.node().position] = true;
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    for (std::size_t i = 0; i < (*it)->inputs.size() && feeds[(*it)->position] && !is_product((*it)->op); ++i) {
      feeds[(*it)->inputs[i].node().position] = true;
    }
  }
  return feeds;
}

bool keeps_last_axis(const Node& node) {
  const Op& op = node.op;
  const bool same = std::all_of(node.inputs.begin(), node.inputs.end(), [&](Value input) {
    return input.rank() > 0 && node.output().rank() > 0 && input.dim(-1) == node.output().dim(-1);
  });
  return same && (op.is<op::Reshape>() || op.is<op::Pool>() || op.is<op::Concat>());
}

class QuantizationPlanner {
 public:
  QuantizationPlanner(const Graph& graph, const Config& config, const std::function<bool(Value)>& has_range)
      : graph_(graph),
        config_(config),
        has_range_(has_range),
        feeds_output_(feeding_outputs(graph)),
        is_layer_(graph.nodes().size()),
        covered_(graph.value_count()),
        wanted_(graph.value_count()),
        parent_(graph.value_count()) {
    std::iota(parent_.begin(), parent_.end(), 0);
    for (const Node* node : graph.nodes()) {
      for (const Value value : node->outputs()) covered_[value.id()] = has_range(value) || moves_covered(*node);
    }
  }

  QuantizationPlan run(const std::vector<const Node*>& layers) && {
    plan_.is_fp8 = wants_fp8(config_);
    plan_.group_of.assign(graph_.value_count(), -1);
    plan_.from_stored = plan_.only_stored = std::vector<bool>(graph_.value_count());
    for (const Node* layer : layers) {
      const std::vector<Value> activations = activations_of(*layer);
      if (!std::all_of(activations.begin(), activations.end(), [&](Value v) { return covered_[v.id()]; })) continue;
      plan_.layers.push_back(layer);
      is_layer_[layer->position] = true;
      for (const Value activation : activations) wanted_[activation.id()] = true;
    }
    for (auto it = graph_.nodes().rbegin(); it != graph_.nodes().rend(); ++it) {
      if (has_one_result(**it)) look_back(**it);
    }
    form_groups();
    return std::move(plan_);
  }

 private:
  bool moves_covered(const Node& node) const {
    return works_on_stored(node.op) && !node.op.is<op::Expand>() &&
           std::all_of(node.inputs.begin(), node.inputs.end(), [&](Value v) { return covered_[v.id()]; });
  }

  /// Whether a node that is no product may read the 8-bit form of a tensor. FP8 has too few digits for that.
  bool may_read_rounded(const Node& node) const { return !plan_.is_fp8 && !is_pinned_wide(node, config_); }

  std::size_t root(std::size_t id) {
    while (parent_[id] != id) id = parent_[id] = parent_[parent_[id]];
    return id;
  }

  /// The quantised Conv that `value` comes from, by way of nothing but its bias.
  const Node* conv_behind(Value value) const {
    if (is(value, BinaryFn::kAdd) && value.input(1).constant()) value = value.input(0);
    return value.as<op::Conv>() && is_layer_[value.node().position] ? &value.node() : nullptr;
  }

  void look_back(const Node& node) {
    const Value result = node.output();
    if (is(result, BinaryFn::kAdd) && !feeds_output_[node.position] && may_read_rounded(node)) {
      // Of two convolutions that an Add joins, the earlier one's result is stored.
      const Node *first = conv_behind(node.inputs[0]), *second = conv_behind(node.inputs[1]);
      const Value earlier = first && second ? node.inputs[first->position < second->position ? 0 : 1] : Value{};
      if (earlier && first != second && covered_[earlier.id()] && graph_.only_user(earlier))
        wanted_[earlier.id()] = true;
    }
    if (!wanted_[result.id()] || !moves_covered(node)) return;
    // A small part of a tensor, such as a class token, deserves a range of its own.
    if (node.op.is<op::Slice>() && result.dim(-1) == node.inputs[0].dim(-1) && has_range_(result)) return;
    plan_.from_stored[result.id()] = true;
    for (const Value input : node.inputs) {
      wanted_[input.id()] = true;
      parent_[root(input.id())] = root(result.id());
    }
  }

  void form_groups() {
    std::vector<int> group_of_root(graph_.value_count(), -1);
    for (const Node* node : graph_.nodes()) {
      for (const Value value : node->outputs()) {
        if (!wanted_[value.id()]) continue;
        int& index = group_of_root[root(value.id())];
        if (index < 0) {
          index = static_cast<int>(plan_.groups.size());
          plan_.groups.emplace_back();
        }
        TensorGroup& group = plan_.groups[plan_.group_of[value.id()] = index];
        group.members.push_back(value);
        if (plan_.from_stored[value.id()] && !keeps_last_axis(*node)) group.keeps_channels = false;
      }
    }
    for (const Node* layer : plan_.layers) {
      for (const Value activation : activations_of(*layer)) {
        TensorGroup& group = plan_.groups[plan_.group_of[activation.id()]];
        group.layers.push_back(layer);
        if (!is_weighted_layer(*layer)) group.keeps_channels = false;
      }
    }
    for (const TensorGroup& group : plan_.groups) {
      // The residual stream of a transformer does not survive 8 bits.
      const auto is_conv = [](const Node* layer) { return layer->op.is<op::Conv>(); };
      if (plan_.is_fp8 || !std::all_of(group.layers.begin(), group.layers.end(), is_conv)) continue;
      for (const Value value : group.members) plan_.only_stored[value.id()] = needs_no_floats(value);
    }
  }

  bool needs_no_floats(Value value) const {
    const auto users = graph_.users(value);
    if (graph_.is_output(value) || value.node().inputs.empty()) return false;
    return std::all_of(users.begin(), users.end(), [&](const Node* user) {
      if (is_layer_[user->position]) return true;
      if (feeds_output_[user->position] || !has_one_result(*user) || !is_float(user->output().dtype())) return false;
      const Op& op = user->op;
      return plan_.from_stored[user->output().id()] ||
             (may_read_rounded(*user) && (is_elementwise(op) || op.is<op::Pool>() || op.is<op::Reduce>() ||
                                          op.is<op::Concat>() || op.is<op::Resize>()));
    });
  }

  const Graph& graph_;
  const Config& config_;
  const std::function<bool(Value)>& has_range_;
  std::vector<bool> feeds_output_, is_layer_, covered_, wanted_;
  std::vector<std::size_t> parent_;
  QuantizationPlan plan_;
};

}  // namespace

QuantizationPlan plan_quantization(const Graph& graph, const Config& config, const std::vector<const Node*>& layers,
                                   const std::function<bool(Value)>& has_range) {
  return QuantizationPlanner(graph, config, has_range).run(layers);
}

std::vector<bool> non_negative_values(const Graph& graph) {
  std::vector<bool> known(graph.value_count());
  for (const Node* node : graph.nodes()) {
    if (node->results.size() != 1) continue;
    const Value v = node->output();
    const bool keeps = works_on_stored(node->op) || v.as<op::Pool>() || v.as<op::Reduce>() || is(v, BinaryFn::kMin) ||
                       is(v, BinaryFn::kAdd) || is(v, BinaryFn::kMul) || is(v, BinaryFn::kDiv);
    const bool small = v.constant() && v.constant()->size() == 1;
    known[v.id()] =
        is(v, UnaryFn::kRelu) || is(v, UnaryFn::kSigmoid) || (small && v.constant()->to_doubles()[0] >= 0) ||
        (keeps && std::all_of(node->inputs.begin(), node->inputs.end(), [&](Value x) { return known[x.id()]; }));
  }
  return known;
}

}  // namespace kiln
