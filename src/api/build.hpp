#pragma once

#include "ir/graph.hpp"
#include "kiln/engine.hpp"

namespace kiln {

/// Compiles a graph that a Builder made. Of `config.dims`, only `opt` is used.
Engine build(Graph graph, const Config& config);

}  // namespace kiln
