// Ops on small integer tensors whose elements are Dims, done while the graph is built.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// Integer tensors up to this size are tracked.
constexpr std::int64_t kMostTrackedElements = 64;

/// The elements of a Dims node or of a small integer or bool literal.
std::optional<Shape> tracked_elements(Value value);

/// The whole parts of a small float tensor that an exporter computed from sizes, as in ceil(height / 2), where Dims
/// give the very same result.
std::optional<Shape> truncated_float_sizes(Value value);

/// The elements of a small float tensor as numerators and denominators, if it is no more than quotients of sizes.
std::optional<std::pair<Shape, Shape>> float_size_quotients(Value value);

/// The elements of `op`'s result, if they follow from tracked operands.
std::optional<Shape> compute_on_sizes(const Op& op, const std::vector<Value>& operands, const TensorType& result,
                                      Evaluator evaluator);

}  // namespace kiln
