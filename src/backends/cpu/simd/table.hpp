#pragma once

#include "backends/cpu/simd/depthwise.hpp"
#include "backends/cpu/simd/folds.hpp"
#include "backends/cpu/simd/look_up.hpp"
#include "backends/cpu/simd/multiply.hpp"
#include "backends/cpu/simd/operations.hpp"
#include "backends/cpu/simd/winograd.hpp"

namespace kiln::cpu {
namespace {

constexpr Routines routines_named(const char* name) {
  return {name,          kLanes,           kStripRows,  kPairing,     find_operation, look_up,
          find_multiply, find_large_pairs, finish_sums, word_factors, balance_panel,  balance_rows,
          depthwise_row, find_winograd,    fold_rows,   fold_windows, fold_run,       dot_rows,
          softmax,       scaled_tanh,      normalize};
}

}  // namespace
}  // namespace kiln::cpu
