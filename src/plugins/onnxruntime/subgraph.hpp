// Some of ONNX Runtime's nodes as a model that Tensorkiln can read.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "plugins/onnxruntime/options.hpp"

namespace kiln::ort {

struct Subgraph {
  std::vector<Ort::ConstNode> nodes;  ///< In an order in which they can run.
  std::vector<Ort::ConstValueInfo> inputs, outputs;
};

struct SubgraphModel {
  std::string onnx;
  /// The session's settings as far as they concern these nodes. Its `param_arrays` are ONNX Runtime's own weights.
  Config config;

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(onnx)); }
};

/// `model_inputs` are the names of the inputs of the session's model.
SubgraphModel model_of(const Subgraph& part, const std::vector<Ort::OperatorSet>& opsets,
                       const std::vector<std::string>& model_inputs, const Options& options);

}  // namespace kiln::ort
