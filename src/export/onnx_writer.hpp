// Writes each core op as ONNX nodes.
#pragma once

#include <unordered_map>

#include "export/onnx_programs.hpp"
#include "ir/builder.hpp"

namespace kiln::onnx {

class GraphWriter {
 public:
  GraphWriter(const Graph& graph, GraphText text, Evaluator evaluator)
      : graph_(graph), text_(std::move(text)), evaluator_(evaluator) {}

  /// The GraphProto. A subgraph reads the tensors `captured` from around it, in place of its last inputs.
  std::string write(bool is_main, const Tensors& captured, const std::map<std::string, Shape>& absent_axes = {});

 private:
  // onnx_export.cpp
  Tensors write_node(const Node& node);
  void move_steps(const Node& node);
  Tensors write_control(const Node& node);
  std::string write_movement(const Node& node);
  std::string write_movement(const Node& node, const Tensors& in);
  std::string write_resize(const Node& node, const op::Resize& resize);
  std::string write_random(const Node& node, const op::Random& random);
  std::string reshaped(const std::string& x, const Shape& shape);
  Tensors operands(const Node& node) const;
  std::string as_type(Value value, DType dtype) { return text_.cast(names_.at(value), value.dtype(), dtype); }

  // onnx_packed.cpp
  std::string write_unpack(const Node& node, const op::Unpack& unpack);

  // onnx_guards.cpp
  /// Nodes that fail wherever the engine would refuse its sizes. Returns a vector of one zero that depends on them, for
  /// the outputs to depend on; or nothing, if every size is allowed.
  std::string write_guards(bool is_main);

  // onnx_layers.cpp
  /// `program` on `inputs` and then the node's operands from `first` on, with channels first if `turned`.
  std::string write_elementwise(const Node& node, const Program& program, std::vector<ProgramInput> inputs,
                                std::size_t first, bool turned);
  std::string write_product(const Node& node);
  std::string padded_input(const Node& product, const std::string& x, DType dtype, double fill);
  Steps steps_of(Value bytes);
  std::pair<std::string, double> dequantized_operand(const Node& node, int index);
  std::string dequantized_sums(const Node& node);
  std::string quantized_sums(const Node& node, Program& epilogue);
  std::string product_sums(const Node& node, const std::string& x, const std::string& weights, bool on_integers,
                           double fill);
  std::string product_weights(const Node& node, const std::string& name);
  /// Whether a tensor comes straight from one that has its channels first.
  bool is_turned(Value value) const;
  std::string write_pool(const Node& node, const op::Pool& pool);
  /// `value`, which broadcasts to a channels-last tensor of rank `rank`, with its channels first.
  std::string channels_first(Value value, int rank);
  std::string channels_first(const std::string& x, Shape shape, int rank);
  std::string channels_last(const std::string& x, int rank);

  const Graph& graph_;
  GraphText text_;
  Evaluator evaluator_;
  std::unordered_map<Value, std::string> names_;
  std::unordered_map<Value, Steps> steps_;
};

}  // namespace kiln::onnx
