#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace kiln {

int gate_count(RecurrentCell cell);
int state_count(RecurrentCell cell);
/// The op's result, from a Loop for each direction.
Value spell_recurrence(Builder& b, const op::Recurrent& recurrent, const std::vector<Value>& operands);

}  // namespace kiln
