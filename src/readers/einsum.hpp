#pragma once

#include <string_view>
#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// numpy.einsum, as transposes, sums and one MatMul for each pair of operands, from left to right. With `exact_sums`,
/// as in TensorFlow, an axis that is summed over has one size in both operands and does not broadcast.
Value einsum(Builder& b, std::string_view equation, std::vector<Value> operands, bool exact_sums = false);

}  // namespace kiln
