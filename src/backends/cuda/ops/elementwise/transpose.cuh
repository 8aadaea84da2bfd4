#pragma once

#include "device/prelude.cuh"

/// As Elementwise, for a result [..., rows, columns] whose input lies along the rows. A tile passes through shared
/// memory, so that both the reads and the writes of a warp are neighbours.
template <class C>
struct Transpose : Bounds<C::kThreads> {
  static DEV void run(const C& p) {
    constexpr int kTile = 32, kStep = C::kThreads / kTile;
    __shared__ typename C::Computed tile[kTile][kTile + 1];
    const u32 across = divide_up(p.columns(), kTile), down = divide_up(p.rows(), kTile);
    const int column = blockIdx.x % across * kTile, row = blockIdx.x / across % down * kTile;
    const int base = blockIdx.x / across / down * p.rows() * p.columns();
    const int lane = threadIdx.x % kTile, warp = threadIdx.x / kTile;
    p.begin();
    UNROLL
    for (int j = 0; j < kTile; j += kStep) {
      p.read(base + min(row + lane, p.rows() - 1) * p.columns() + min(column + warp + j, p.columns() - 1),
             &tile[warp + j][lane]);
    }
    __syncthreads();
    UNROLL
    for (int j = 0; j < kTile; j += kStep) {
      if (row + warp + j >= p.rows() || column + lane >= p.columns()) continue;
      p.write(base + (row + warp + j) * p.columns() + column + lane, {}, &tile[lane][warp + j]);
    }
  }
};
