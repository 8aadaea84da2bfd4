#pragma once

#include <span>
#include <string>
#include <vector>

#include "backends/cuda/driver/gpu.hpp"

namespace kiln::cuda {

/// One launch, as a value.
struct KernelCall {
  Function function;
  LaunchShape shape;
  std::string parameters;
};

/// `dependent` lets the kernel start before the one ahead of it ends.
void launch_on(Handle stream, const CompiledFunction& function, const LaunchShape& shape, const void* parameters,
               bool dependent);

/// Adds a node for each call, each behind the one before.
std::vector<Handle> add_chain(Handle graph, std::span<const KernelCall> calls, bool dependent);
void update_launch(Handle instance, Handle node, const KernelCall& call);

/// A chain of launches as a CUDA graph. Its members need the GPU's context to be current.
class KernelGraph {
 public:
  KernelGraph(const Gpu& gpu, std::span<const KernelCall> calls, bool dependent);

  /// Changes one launch for later runs; runs already enqueued keep what they had.
  void update(std::size_t index, const KernelCall& call);
  void launch(Handle stream) const;

 private:
  Resource graph_, instance_;
  std::vector<Handle> nodes_;
};

}  // namespace kiln::cuda
