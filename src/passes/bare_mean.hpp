#pragma once

#include "ir/graph.hpp"

namespace kiln {

/// The Reduce behind the Where by which the ONNX reader makes the mean of nothing 0. Any other value is given back.
Value bare_mean(Value value);

}  // namespace kiln
