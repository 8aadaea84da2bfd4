#pragma once

#include "backends/cpu/simd/packed_floats.hpp"
#include "backends/cpu/simd/packed_rounded.hpp"

namespace kiln::cpu {
namespace {

constexpr PackedRoutines kPackedRoutines = {kFloatRows, kRoundedRows,    find_float_multiply, find_rounded_multiply,
                                            round_row,  widen_to_floats, widen_to_bytes};

}  // namespace
}  // namespace kiln::cpu
