// What a GraphDef does not state: which tensors are its outputs, and the types of its inner tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/builder.hpp"
#include "readers/tensorflow/flat_graph.hpp"
#include "readers/tensorflow/model.hpp"

namespace kiln::tensorflow {

/// The numeric tensors that nothing reads. If `required`, refuses a graph in which these cannot be the outputs.
std::vector<Edge> guess_outputs(FlatGraph& graph, bool required);

struct GuessedType {
  DType dtype;
  std::optional<Ints> shape;  ///< -1 for an open size; empty if even the rank is unknown.
};

/// The type of a tensor that is to be fed. Nothing is added to `builder`.
GuessedType guess_type(Model& model, FlatGraph& graph, Edge edge, const Builder& builder);

/// "nhwc" or "nchw", from the first convolution among `order`; empty if that says nothing about the inputs.
std::string guess_image_format(FlatGraph& graph, const std::vector<int>& order);

}  // namespace kiln::tensorflow
