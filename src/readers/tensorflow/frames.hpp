// TensorFlow 1's loops, which are also what freezing makes of a While.
#pragma once

#include <vector>

#include "readers/tensorflow/flat_graph.hpp"

namespace kiln::tensorflow {

/// Turns each frame of Enter, Merge, Switch, NextIteration and Exit nodes that `outputs` need into one While node with
/// a `frame`. Only the loop variables that they need are kept.
/// Returns the assertions that this cuts off from the outputs.
std::vector<int> gather_frames(FlatGraph& graph, const std::vector<Edge>& outputs);

}  // namespace kiln::tensorflow
