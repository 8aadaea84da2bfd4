#pragma once

#include <string_view>
#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// numpy.einsum, as transposes, sums and one MatMul for each pair of operands, from left to right.
Value einsum(Builder& b, std::string_view equation, std::vector<Value> operands);

}  // namespace kiln
