// Nodes that are left to a custom op.
#pragma once

#include <optional>

#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {

/// Where a named output starts among a node's, by the op's OpDef. Empty if that has no such output.
std::optional<int> first_output_in(const Message& op_def, const NodeDef& node, std::string_view output_name);
std::vector<Value> add_custom_node(const Call& call);

}  // namespace kiln::tensorflow
