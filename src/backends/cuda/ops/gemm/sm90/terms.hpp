#pragma once

#include <optional>

#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// Appends the product of `node`'s first two operands to the plan's terms, inputs and nodes, if the kernel can take it.
bool add_term(Plan& plan, const Node& node, const Region& region);

/// Whether bulk copies can move it: its rows are dense, and start at multiples of 16 bytes.
bool suits_bulk_copies(const Operand& operand);

}  // namespace kiln::cuda::hopper
