#pragma once

#include "backends/cuda/driver/kernel_graph.hpp"

namespace kiln::cuda {

/// A CUDA graph of chains of launches. The first sets conditions, and each of the others is the body of a conditional
/// node: two of an If, or one of a While. Its members need the GPU's context to be current.
class ConditionalGraph {
 public:
  using Conditions = std::vector<std::uint64_t>;
  using Chains = std::vector<std::vector<KernelCall>>;
  using ChainMaker = std::function<Chains(const Conditions&)>;

  ConditionalGraph(const Gpu& gpu, ConditionKind kind, const ChainMaker& chains_for);

  /// Changes the launches' parameters for later runs. False if anything else differs.
  bool update(const ChainMaker& chains_for);
  void launch(Handle stream) const;

 private:
  Resource graph_, instance_;
  Conditions conditions_;
  Chains chains_;
  std::vector<std::vector<Handle>> nodes_;
};

}  // namespace kiln::cuda
