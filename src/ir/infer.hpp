#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// The types of `op`'s results. Refuses operands and attributes that do not fit; leaves guards with `builder`.
std::vector<TensorType> infer_types(Builder& builder, const Op& op, const std::vector<Value>& operands);

}  // namespace kiln
