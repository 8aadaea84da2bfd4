// Nodes that are left to a custom op or to the fallback.
#pragma once

#include "readers/onnx/ops/call.hpp"

namespace kiln::onnx {

bool is_custom(const ReadContext& context, const NodeDef& node);
Items add_custom_node(const Call& call, const Opsets& opsets);

}  // namespace kiln::onnx
