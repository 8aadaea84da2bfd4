#pragma once

#include <span>

#include "ir/ops.hpp"

namespace kiln::cpu {

/// NonMaxSuppression on the host, for every device but the reference. It compares a box only with those nearby.
Tensor suppress_nearby_boxes(const op::NonMaxSuppression& op, std::span<const TensorView> operands);

}  // namespace kiln::cpu
