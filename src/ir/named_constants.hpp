// The constants of a graph as it was read, by their names in the source.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "ir/graph.hpp"

namespace kiln {

enum class ConstantKinds { kLiterals, kAll };

/// Its named literals other than short lists of integers, and with `kAll` its Params too.
std::map<std::string, Tensor> named_constants(const Graph& graph, ConstantKinds kinds);

/// Of a tensor's elements as float32, whatever type holds them.
std::uint64_t fingerprint_of(const Tensor& weight);

}  // namespace kiln
