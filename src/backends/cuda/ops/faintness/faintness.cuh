// Reports a row of some inputs that is not all zeros, but has no element as large as it should. Several rows take a
// warp each, and a lone one the whole grid.
#pragma once

#include "device/faults.cuh"
#include "ops/faintness/faintness_parameters.cuh"

/// Of the elements of a row that fall to one of `lanes` threads. A warp stops at its first large element, which is
/// nearly always among the first.
DEV f32 peak_of_share(const FaintnessParameters& p, i64 row, int lane, int lanes) {
  constexpr int kTogether = 8;
  f32 peak = 0;
  for (int input = 0; input < p.count; ++input) {
    const i64 length = p.lengths[input];
    for (i64 start = 0; start < length && !__any_sync(~0u, peak >= p.least_peak); start += kTogether * lanes) {
      UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const f32 size = fabsf(p.inputs[input][row * length + min(start + i * lanes + lane, length - 1)]);
        peak = size < infinity() ? fmaxf(peak, size) : peak;
      }
    }
  }
  return peak;
}

DEV bool is_row_faint(const FaintnessParameters& p, i64 row) {
  const f32 peak = peak_of_share(p, row, threadIdx.x % 32, 32);
  return __any_sync(~0u, peak > 0) && !__any_sync(~0u, peak >= p.least_peak);
}

/// Only a block whose own share is faint reads it all.
DEV bool is_whole_faint(const FaintnessParameters& p) {
  const auto is_faint = [&](f32 peak) { return __syncthreads_or(peak > 0) && !__syncthreads_or(peak >= p.least_peak); };
  return is_faint(peak_of_share(p, 0, blockIdx.x * kFaintnessThreads + threadIdx.x, gridDim.x * kFaintnessThreads)) &&
         is_faint(peak_of_share(p, 0, threadIdx.x, kFaintnessThreads));
}

extern "C" __global__ void __launch_bounds__(kFaintnessThreads)
    find_faint_rows(const __grid_constant__ FaintnessParameters p) {
  wait_for_previous_kernel();
  release_next_kernel();
  const i64 row = (i64(blockIdx.x) * kFaintnessThreads + threadIdx.x) / 32;
  Faults faults;
  faults.note(p.rows == 1 ? is_whole_faint(p) : row < p.rows && is_row_faint(p, row), Fault::kFaintInput);
  faults.report(p.fault_sink);
}
