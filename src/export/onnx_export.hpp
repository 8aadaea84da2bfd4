#pragma once

#include <string>

#include "ir/builder.hpp"

namespace kiln {

/// An optimised graph as an ONNX file's bytes. Narrow floats become casts, and 8-bit layers Q/DQ nodes.
std::string to_onnx(const Graph& graph, Evaluator evaluator);

}  // namespace kiln
