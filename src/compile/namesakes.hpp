// An exporter's caller often gives one name to axes that may differ, such as the lengths of a source and a target.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ir/graph.hpp"

namespace kiln {

/// The input axes that have a symbol of their own, in order: that symbol's name, and the one that the model gives them.
using Namesakes = std::vector<std::pair<std::string, std::string>>;

/// Finds in the guards of `graph` which of the `split` axes its nodes need to be equal. Gives for each the symbol that
/// it should have: the model's name, its own, or that of another of them.
std::map<std::string, std::string> tie_namesakes(const Graph& graph, const Namesakes& split);

}  // namespace kiln
