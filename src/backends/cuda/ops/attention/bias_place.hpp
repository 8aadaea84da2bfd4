// Where the element of a tensor lies that goes with one of attention's scores. Its address is a sum over the score's
// coordinates, so that a kernel's compiler can work out the part of a query once.
#pragma once

#include <optional>
#include <vector>

#include "backends/operand.hpp"

namespace kiln::cuda {

/// `coordinate / below % size * stride`, of the coordinate on one axis of the scores.
struct Digit {
  std::size_t axis = 0;
  Dim below, size, stride;
};

struct BiasPlace {
  Operand window;  ///< The digits count from its first element.
  std::vector<Digit> digits;
};

/// [batch, heads, queries, keys]
Shape scores_shape(const Node& attention);
BiasPlace place_of_bias(const Node& attention);
/// The places of the operands from which a kernel could compute the element at `place`; nothing if it could not. A
/// GatherElements's data has the place of index 0.
std::optional<std::vector<BiasPlace>> operand_places(const BiasPlace& place);

}  // namespace kiln::cuda
