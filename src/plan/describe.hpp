// What an engine tells about itself.
#pragma once

#include <string>
#include <vector>

#include "kiln/engine.hpp"
#include "plan/compiled.hpp"

namespace kiln {

TensorSpec spec_of(const Port& port, const Bindings& optimal_sizes);
std::vector<TensorSpec> specs_of(const std::vector<Port>& ports, const Compiled& compiled);
std::vector<Layer> layers_of(const Compiled& compiled);
std::vector<Segment> segments_of(const Compiled& compiled);
MemoryUse memory_use_of(const Compiled& compiled);

/// Each segment with its share of the source's nodes, and the reason for the cut before it.
std::string segment_table(const Compiled& compiled);
std::string summary_of(const Compiled& compiled);

}  // namespace kiln
