#pragma once

#include <vector>

#include "kiln/engine.hpp"
#include "plugins/onnxruntime/gpu.hpp"

namespace kiln::ort {

/// An engine as a node of a session. Many threads may run it at once.
class EngineNode final : public OrtNodeComputeInfo {
 public:
  /// `gpus` is null unless the session keeps the node's tensors on another device than the engine's.
  EngineNode(Engine engine, Ort::ConstNode fused, const Gpus* gpus);

 private:
  void run(const Ort::KernelContext& context) const;
  void run_through_host(const Ort::KernelContext& context, std::vector<TensorView>& inputs) const;

  Engine engine_;
  const Gpus* gpus_;
  /// For each of the engine's inputs and outputs, its position among the node's.
  std::vector<std::size_t> inputs_, outputs_;
};

}  // namespace kiln::ort
