#pragma once

#include <functional>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda::hopper {

/// Spares the copy of a Concat along the last axis, by moving its parts to their places in its result. A part moves if
/// every other step that touches it `takes_any_pitch` between its rows.
void join_parts(std::vector<Step>& steps, const std::function<bool(Value)>& is_read_elsewhere,
                bool (*takes_any_pitch)(const Step&), Device& device);

}  // namespace kiln::cuda::hopper
