#pragma once

#include "ir/builder.hpp"

namespace kiln::onnx {

/// Spells out, in other core ops, the nodes that have no ONNX op of their own.
Graph lower_for_onnx(const Graph& graph, Evaluator evaluator);

}  // namespace kiln::onnx
