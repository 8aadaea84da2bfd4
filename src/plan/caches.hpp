#pragma once

#include "plan/state_layout.hpp"

namespace kiln {

/// Turns each `present = Concat(past, new)` of a state into an Append to a buffer of fixed capacity, and has Attention
/// read that whole buffer and its length from the device. Fills in the slots' `cache`, and `step_symbols`.
Graph append_to_caches_in_place(const Graph& graph, StateLayout& layout);

}  // namespace kiln
