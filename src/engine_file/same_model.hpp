// Whether a model differs from an engine's in anything but the values of its weights.
#pragma once

#include <cstdint>
#include <vector>

#include "engine_file/model.hpp"

namespace kiln {

/// A checksum for each node of a graph as it was read, over its op, its attributes and all that leads to it; and last,
/// one for the whole. Weights count by name and type. The names of nodes and of sizes do not count.
std::vector<std::uint64_t> signature_of(const Graph& source);

/// Refuses `given`, a graph as it was read, and names the first difference.
void require_same_model(const Graph& given, const Model& model);

}  // namespace kiln
