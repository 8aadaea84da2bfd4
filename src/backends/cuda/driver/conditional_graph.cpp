#include "backends/cuda/driver/conditional_graph.hpp"

#include <algorithm>

namespace kiln::cuda {

ConditionalGraph::ConditionalGraph(const Gpu& gpu, ConditionKind kind, const ChainMaker& chains_for)
    : conditions_(kind == ConditionKind::kIf ? 2 : 1) {
  const Driver& api = driver();
  Handle graph = nullptr, instance = nullptr, context = nullptr;
  check(api.current_context(&context), "find the context");
  check(api.create_graph(&graph, 0), "create a graph");
  graph_ = gpu.own(graph, api.destroy_graph);
  for (std::uint64_t& condition : conditions_) {
    check(api.create_condition(&condition, graph, context, 0, 0), "create a graph's condition");
  }
  chains_ = chains_for(conditions_);
  Handle last = nodes_.emplace_back(add_chain(graph, chains_[0], false)).back();
  for (const std::uint64_t condition : conditions_) {
    ConditionalNodeParameters parameters{.condition = condition, .kind = kind, .context = context};
    const Handle before = last;
    check(api.add_node(&last, graph, &before, nullptr, 1, &parameters), "add a conditional node to a graph");
    nodes_.push_back(add_chain(parameters.bodies[0], chains_[nodes_.size()], false));
  }
  check(api.instantiate_graph(&instance, graph, 0), "instantiate a graph");
  instance_ = gpu.own(instance, api.destroy_instance);
}

bool ConditionalGraph::update(const ChainMaker& chains_for) {
  const Chains chains = chains_for(conditions_);
  const auto is_same_launch = [](const KernelCall& a, const KernelCall& b) {
    return a.function == b.function && a.shape == b.shape;
  };
  const auto is_same_chain = [&](const auto& a, const auto& b) { return std::ranges::equal(a, b, is_same_launch); };
  if (!std::ranges::equal(chains, chains_, is_same_chain)) return false;
  for (std::size_t chain = 0; chain < chains.size(); ++chain) {
    for (std::size_t i = 0; i < chains[chain].size(); ++i) {
      if (chains[chain][i].parameters == chains_[chain][i].parameters) continue;
      update_launch(instance_.get(), nodes_[chain][i], chains[chain][i]);
      chains_[chain][i] = chains[chain][i];
    }
  }
  return true;
}

void ConditionalGraph::launch(Handle stream) const {
  check(driver().launch_graph(instance_.get(), stream), "launch a graph");
}

}  // namespace kiln::cuda
