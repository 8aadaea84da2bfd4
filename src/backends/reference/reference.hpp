// The oracle: plain loops with double accumulators, simple enough to be read as the specification of the core ops.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/backend.hpp"

namespace kiln::reference {

/// Runs any op of fixed result shapes on row-major host tensors, composites included.
void run(const Op& op, const Bindings& symbols, std::span<const TensorView> operands,
         std::span<const TensorView> results);

/// An Evaluator.
std::vector<Tensor> evaluate(const Op& op, std::span<const Tensor> operands, std::span<const TensorType> results);

/// Runs a NonZero or a NonMaxSuppression, whose data decides the size of its result.
Tensor run_sized_by_data(const Op& op, std::span<const TensorView> operands);

/// A step that runs `node` here, which any back end on the host may use for an op that it has no kernel for.
Step make_step(const Node& node, bool reports_overflow = false);

std::unique_ptr<Backend> make_backend(const Config& config);

}  // namespace kiln::reference
