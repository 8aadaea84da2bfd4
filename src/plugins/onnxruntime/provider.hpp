#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plugins/onnxruntime/engine_node.hpp"
#include "plugins/onnxruntime/options.hpp"

namespace kiln::ort {

/// The execution provider of one session.
class Provider final : public OrtEp {
 public:
  /// `gpu` is where the session keeps the provider's tensors, if not on the host.
  Provider(Options options, const Gpus& gpus, std::optional<int> gpu);

 private:
  void claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims);
  void take_model_inputs(Ort::ConstGraph graph);
  Engine engine_for(Ort::ConstGraph graph) const;
  void compile(Ort::ConstGraph graph, Ort::ConstNode fused, OrtNodeComputeInfo** computation, OrtNode** context_node);

  Options options_;
  const Gpus& gpus_;
  std::optional<int> gpu_;
  std::vector<std::string> model_inputs_;
  std::exception_ptr wrong_setting_;
  std::vector<std::unique_ptr<EngineNode>> nodes_;
};

}  // namespace kiln::ort
