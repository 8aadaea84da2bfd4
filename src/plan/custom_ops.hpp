// Connects the user's ops to Opaque nodes.
#pragma once

#include <string>
#include <vector>

#include "ir/builder.hpp"
#include "kiln/custom_op.hpp"

namespace kiln {

/// Those of `config.custom_ops` and of its plugins, which stay loaded.
std::vector<CustomOp> gather_custom_ops(const Config& config);
/// Null if nobody takes the op.
const CustomOp* find_custom_op(const std::vector<CustomOp>& ops, const std::string& name);

std::vector<Value> add_custom_node(Builder& builder, const std::vector<CustomOp>& ops, const CustomNode& node,
                                   const std::vector<Value>& operands);

struct ChosenKernel {
  CustomKernel kernel;
  bool is_cuda = false, is_framework = false;
};
ChosenKernel make_custom_kernel(const Node& opaque, const std::vector<CustomOp>& ops, bool on_gpu);

}  // namespace kiln
