// EPContext nodes, in which a model that ONNX Runtime has compiled keeps its engines.
#pragma once

#include <string>

#include "kiln/engine.hpp"
#include "plugins/onnxruntime/options.hpp"

namespace kiln::ort {

bool is_our_context_node(Ort::ConstNode node);
/// The node that takes the place of `fused`. An engine that is not embedded is saved beside the compiled model.
/// `graph` has the nodes that it was built from.
Ort::Node make_context_node(const Engine& engine, Ort::ConstNode fused, Ort::ConstGraph graph, const Options& options);
/// Refuses if the session's options replace an initializer that is now inside the engine.
Engine load_context_node(Ort::ConstNode node, const std::string& model_path, const Options& options);

}  // namespace kiln::ort
