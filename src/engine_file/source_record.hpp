// What an engine remembers of its source model, for the sake of a refit.
#pragma once

#include "engine_file/model.hpp"

namespace kiln {

/// Whether the build chose precisions by measuring the error on data.
bool rests_on_data(const Model& model);

/// Notes what a refit of `model` must know of `source`, the graph as it was read.
void note_source(const Graph& source, Model& model);

}  // namespace kiln
