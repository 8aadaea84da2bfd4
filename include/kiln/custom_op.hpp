// Ops that the user supplies. docs/fallback.md has worked examples.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kiln/engine.hpp"

namespace kiln {

/// One use of a custom op in a model.
struct CustomNode {
  std::string op;
  std::string attributes;  ///< A JSON object.
  std::string onnx;        ///< A whole ONNX model that holds this node alone; empty for another format.
  /// For a Paddle or MXNet model, a JSON object from which the framework can make the node again.
  std::string source = {};
};

/// One run of a node.
struct CustomCall {
  std::vector<TensorView> inputs;  ///< Row-major, in the memory of the kernel's device.
  /// Gives the row-major buffer of a result. Call it once for each.
  std::function<TensorView(std::size_t index, const Ints& shape)> output;
  void* stream = nullptr;  ///< The `cudaStream_t` on which a CUDA kernel must enqueue its work.
};

/// Several threads may call one at once. It reports a failure by throwing.
using CustomKernel = std::function<void(const CustomCall& call)>;

struct CustomOp {
  /// The op's type, or "domain::type". "*" is how the Python package supplies a framework as the `fallback`.
  std::string name;
  /// The `dtype`, `shape` and `dim_names` of each result. A dynamic size that keeps an input's name for it is that
  /// size; any other is whatever the kernel gives.
  std::function<std::vector<TensorSpec>(const CustomNode& node, const std::vector<TensorSpec>& inputs)> shape_rule;
  /// Each makes a node's kernel, at build and at load. One of them is enough.
  std::function<CustomKernel(const CustomNode& node)> cpu, cuda;
};

}  // namespace kiln

/// What a plugin library defines: it appends its ops.
extern "C" [[gnu::visibility("default")]] void kiln_register_ops_v1(std::vector<kiln::CustomOp>& ops);
