// What it takes to compute only a box of a node's result.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace kiln::reference {

/// On each axis, `sizes` positions from `starts`.
struct Cuboid {
  Ints starts, sizes;
};

/// `op` makes `result` of `operands`, if it takes each box for a whole tensor.
struct Restriction {
  Op op;
  Cuboid result;
  std::vector<Cuboid> operands;
};

/// The result's box covers `wanted`. For an op with no rule here, it is all of the result.
Restriction restrict_to(const Node& node, const Cuboid& wanted, const Bindings& symbols);

}  // namespace kiln::reference
