#pragma once

#include <functional>
#include <span>

#include "backends/cuda/tune/choice_cache.hpp"

namespace kiln::cuda {

/// Gives every TunableKernel among `steps` a choice for each of the profile's shapes, settles their rivalries, and
/// compiles all requested code. A choice comes from the cache, else from timing; at level 0 it is the first candidate.
/// Returns whether it raced routes, after which the steps must be lowered again.
bool choose_kernels(Library& library, const ChoiceCache& cache, std::span<Step* const> steps,
                    const std::vector<Bindings>& shapes, const std::function<Trial(const Bindings&)>& trial);

}  // namespace kiln::cuda
