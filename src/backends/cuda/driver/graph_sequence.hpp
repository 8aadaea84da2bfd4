#pragma once

#include <memory>
#include <span>

#include "backends/cuda/driver/queue.hpp"

namespace kiln::cuda {

/// Launches `calls` one by one the first time, so that a shape seen once costs no graph, and from then on as a CUDA
/// graph. A custom kernel may do what no graph can hold, so it runs by itself, between two graphs.
std::unique_ptr<Sequence> make_graph_sequence(StreamQueue& queue, std::span<Call> calls, bool use_graphs);

}  // namespace kiln::cuda
