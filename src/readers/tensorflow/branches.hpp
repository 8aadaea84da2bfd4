// TensorFlow 1's conditionals, which are also what freezing makes of an If.
#pragma once

#include <vector>

#include "readers/tensorflow/flat_graph.hpp"

namespace kiln::tensorflow {

bool is_switch(const FlatNode& node);
bool is_merge(const FlatNode& node);

/// Turns the Merge nodes among `ids` into If nodes with `merges`, and the Switch nodes into forwarding ones. `ids` are
/// in order, and include those that are needed only for control. Refuses an output that only one branch has.
void gather_branches(FlatGraph& graph, const std::vector<int>& ids, const std::vector<Edge>& outputs);

}  // namespace kiln::tensorflow
