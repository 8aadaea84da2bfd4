// The setting `padding_mask`.
#pragma once

#include "engine_file/model.hpp"
#include "precision/precision.hpp"

namespace kiln {

/// Refuses a `padding_mask` that the model's inputs do not suit.
void check_padding_mask(const Model& model);

/// `graph` with its real tokens packed, if there is a mask. Refuses a model whose answers would change by that.
Graph skip_padding(Graph graph, const Config& config, const PrecisionHost& host);
/// The same check for a graph from `skip_padding` that has new weights: the old ones may have been zeros.
void require_padding_to_stay_unread(const Graph& refitted, const Config& config, const PrecisionHost& host);

}  // namespace kiln
