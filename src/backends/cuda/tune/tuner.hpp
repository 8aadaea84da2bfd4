#pragma once

#include <functional>
#include <span>

#include "backends/cuda/jit/library.hpp"

namespace kiln::cuda {

/// Gives every TunableKernel among `steps` a choice for each of the profile's shapes, and compiles all requested code.
/// A choice comes from the engine, else from the timing cache, else from timing; at level 0 it is the first candidate.
void choose_kernels(Library& library, std::span<Step* const> steps, const std::vector<Bindings>& shapes,
                    const std::function<Trial(const Bindings&)>& trial);

}  // namespace kiln::cuda
