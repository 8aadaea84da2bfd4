// The numbers that op::Random draws, on every device. ops/untuned/random.cuh is the GPU's form.
#pragma once

#include <array>
#include <cstdint>

#include "ir/ops.hpp"

namespace kiln::reference {

/// The elements of an op::RandomState.
struct GeneratorState {
  std::uint64_t key, draws;
};

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). The low half of each word comes first.
std::array<std::uint64_t, 2> philox(std::uint64_t key, const std::array<std::uint64_t, 2>& counter);

/// Fills elements 2 * `first` up to 2 * `end` of a dense `result`, as far as it has them.
void draw_pairs(Distribution distribution, GeneratorState state, std::int64_t first, std::int64_t end,
                const TensorView& result);

}  // namespace kiln::reference
