#pragma once

#include <span>

#include "ir/graph.hpp"

namespace kiln {

/// About how many steps of arithmetic the reference back end takes for an op. Every shape must be static.
double steps_of(const Op& op, std::span<const Value> operands, std::span<const TensorType> results);

}  // namespace kiln
