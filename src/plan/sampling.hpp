#pragma once

#include "plan/state_layout.hpp"

namespace kiln {

/// Gives a decoder's graph the input and the output that `Decoder` describes.
Graph with_sampling(const Graph& graph, const StateLayout& layout);

}  // namespace kiln
