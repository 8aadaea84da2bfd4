#pragma once

#include <map>
#include <string>

#include "ir/builder.hpp"

namespace kiln {

/// An optimised graph as an ONNX file's bytes. Narrow floats become casts, and 8-bit layers Q/DQ nodes.
/// `absent_axes` and `metadata` are those of ReadContext.
std::string to_onnx(const Graph& graph, Evaluator evaluator, const std::map<std::string, Shape>& absent_axes,
                    const std::map<std::string, std::string>& metadata);

}  // namespace kiln
