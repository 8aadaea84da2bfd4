// Optimum's merged decoders: one If on `use_cache_branch`, between a model that extends a past and one that starts it.
//
// Each branch is planned as a whole model with the same inputs and outputs, and both write the state's own buffers.
// Nothing assumes that the two agree: the flag chooses between them, as it does in the file.
#pragma once

#include <optional>
#include <vector>

#include "plan/state_layout.hpp"

namespace kiln {

/// The model as it is where its flag is true, and where it is false; nothing unless it is a merged decoder.
std::vector<Graph> split_on_cache_flag(const Graph& graph, const StateLayout& layout);

/// Has `without_past` write the caches of `layout` from their start. It gets the inputs and outputs of `appending`, the
/// other branch as append_to_caches_in_place left it. Nothing if their caches differ in shape.
std::optional<Graph> start_caches_in_place(const Graph& without_past, const Graph& appending,
                                           const StateLayout& layout);

/// One If between the branches. Where their results differ in size, it takes the symbols of `model`.
Graph join_branches(Graph appending, Graph starting, const Graph& model);

}  // namespace kiln
