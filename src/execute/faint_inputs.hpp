#pragma once

#include <span>

#include "execute/executor.hpp"
#include "plan/compiled.hpp"

namespace kiln {

/// Refuses inputs that are below the model's `faint_limits`; of those on a GPU, a kernel reports that as a fault. It
/// reads up to the first element that is large enough, which is nearly always among the first few.
void check_faint_inputs(const Compiled& compiled, std::span<const Ints> shapes, std::span<const Address> inputs,
                        Queue& queue);

}  // namespace kiln
