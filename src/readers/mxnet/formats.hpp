// MXNet's two files.
#pragma once

#include <map>
#include <string>

#include "readers/dataflow/network.hpp"

namespace kiln::mxnet {

using Parameters = std::map<std::string, Tensor>;

bool is_params_file(std::string_view bytes);
/// By name, without "arg:" or "aux:".
Parameters read_params(const Bytes& bytes);
std::string without_role(const std::string& name);
DType dtype_of_code(std::int64_t code);

/// Variables that `parameters` lack are inputs, unless a layer takes them as its weights.
dataflow::Network read_symbol(std::string_view json, const Parameters& parameters);

/// A symbol holds no shapes, so this gives each variable what its first layer implies, if anything.
void guess_shapes(dataflow::Network& network);

}  // namespace kiln::mxnet
