// Exporters leave sizes of a decoder's caches open that are in fact fixed or equal. Its masks are only recognised, and
// its state can only be allocated, once that is known.
#pragma once

#include <map>
#include <string>

#include "compile/namesakes.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// Adds to `ties`, for a graph with caches: its batch axes of one name, and caches' axes that one guard compares.
void tie_cache_sizes(const Graph& graph, const Namesakes& split, std::map<std::string, std::string>& ties);

/// `config` with a fixed size for each axis of a cache that the graph needs to have one, as the size of a head.
Config with_fixed_cache_sizes(const Graph& graph, const std::map<std::string, std::string>& ties, Config config);

}  // namespace kiln
