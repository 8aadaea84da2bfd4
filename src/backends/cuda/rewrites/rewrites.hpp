// The GPU's passes that rewrite a graph before it is planned. Each gives nothing if it finds nothing to do.
#pragma once

#include <optional>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// Lets attention under `padding_mask` read the packed tokens as one sequence, in which each sees only its own.
std::optional<Graph> pack_attention(const Graph& graph, const BackendOptions& options);
/// Stores the channels between convolutions in whole vectors, and in the order in which they are read. The weights
/// then do the work of shuffles and splits.
std::optional<Graph> pack_channels(const Graph& graph, const Reporter& reporter);
/// Moves a Reshape that strides cannot express past the Slice or MatMul that reads it, which spares a copy.
std::optional<Graph> untangle_views(const Graph& graph);
/// Makes a Resize that doubles each pixel, and the 3 x 3 convolution after it, a 2 x 2 one of the small image.
std::optional<Graph> fold_upsampling(const Graph& graph, const BackendOptions& options);

/// Runs those, and concat_chaining.
std::optional<Graph> rewrite_layouts(const Graph& graph, const DeviceProperties& gpu, const BackendOptions& options);

}  // namespace kiln::cuda
