// The main loop and the epilogue of a product in tiles. With kSplits, the blocks along y each sum a part of K into the
// workspace.
#pragma once

#include "ops/gemm/product_tile.cuh"

template <class C, class Loader, class Accumulators>
struct TiledProduct : Bounds<ProductTile<C>::kThreads> {
  using Tile = ProductTile<C>;
  using Sum = typename C::Sum;

  /// Runs the epilogue on the tile's sums, a few vectors at a time so that their operands are fetched together.
  static DEV void write_tile(const C& p, const Geometry<C>& geometry, const Sum* tile, int m, int n) {
    constexpr int kAcross = C::kTileN / C::kWidth, kTurns = C::kTileM * kAcross / Tile::kThreads,
                  kTogether = smaller(kTurns, 4);
    NO_UNROLL
    for (int turn = 0; turn < kTurns; turn += kTogether) {
      Extras<C, C::kWidth> extras[kTogether];
      int at[kTogether], place[kTogether];
      UNROLL
      for (int j = 0; j < kTogether; ++j) {
        const int item = threadIdx.x + (turn + j) * Tile::kThreads, row = u32(item) / kAcross,
                  column = u32(item) % kAcross * C::kWidth;
        const int start = geometry.result_row(m + row);
        at[j] = m + row < p.m() && n + column < p.n() && start >= 0 ? start + n + column : -1;
        place[j] = row * Tile::kSumPitch + column;
        if (C::kSplits == 1) p.fetch(max(at[j], 0), extras[j]);
      }
      UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (at[j] < 0) continue;
        Sum sums[C::kWidth];
        load<C::kWidth>(tile + place[j], sums);
        if (C::kSplits == 1)
          p.write(at[j], extras[j], sums);
        else
          store<C::kWidth>(static_cast<Sum*>(p.workspace) + blockIdx.y * u64(p.count()) + at[j], sums);
      }
    }
  }

  static DEV void run(const C& p) {
    const WorkItem item(p, blockIdx.x, divide_up(p.m(), C::kTileM), divide_up(p.n(), C::kTileN));
    if (C::kSkipsRows && item.batch > 0) return;
    const Geometry<C> geometry(p, item.batch);
    const int m = item.row * C::kTileM, n = item.column * C::kTileN;
    const int warp_m = threadIdx.x / 32 / C::kWarpsN * Tile::kWarpM,
              warp_n = threadIdx.x / 32 % C::kWarpsN * Tile::kWarpN;
    const int all = divide_up(p.k(), Tile::kSlab), first = C::kSplits > 1 ? all * blockIdx.y / C::kSplits : 0;
    const int slabs = C::kSplits > 1 ? all * (blockIdx.y + 1) / C::kSplits - first : all;
    const Loader loader(p, geometry, m, n);
    Accumulators accumulators;
    // Weights set out while the previous kernel still runs.
    NO_UNROLL
    for (int slab = 0; C::kBConstant && slab < min(C::kStages - 1, slabs); ++slab) {
      loader.load_b(first + slab, shared_memory + slab * Tile::kStageBytes);
    }
    p.begin();
    NO_UNROLL
    for (int slab = 1 - C::kStages, stage = 0; slab < slabs; ++slab) {
      if (slab >= 0) {
        wait_for_copies<C::kStages - 2>();
        __syncthreads();
      }
      if (slab + C::kStages - 1 < slabs) {
        char* to = shared_memory + stage * Tile::kStageBytes;
        loader.load_a(first + slab + C::kStages - 1, to);
        if (!C::kBConstant || slab >= 0) loader.load_b(first + slab + C::kStages - 1, to);
      }
      commit_copies();
      stage = stage + 1 == C::kStages ? 0 : stage + 1;
      if (slab < 0) continue;
      const char* a = shared_memory + stage * Tile::kStageBytes;
      accumulators.add(a, a + C::kTileM * kPitch, warp_m, warp_n);
    }
    __syncthreads();
    Sum* tile = reinterpret_cast<Sum*>(shared_memory);
    accumulators.save(tile + warp_m * Tile::kSumPitch + warp_n);
    __syncthreads();
    write_tile(p, geometry, tile, m, n);
  }
};

/// Adds up the parts of a split product, always in one order, and runs the epilogue.
template <class C>
struct SplitSum : Bounds<128> {
  using Sum = typename C::Sum;

  static DEV void run(const C& p) {
    p.begin();
    const u32 i = thread_index() * C::kWidth;
    if (i >= p.count()) return;
    Extras<C, C::kWidth> extras;
    p.fetch(i, extras);
    Sum sums[C::kWidth] = {};
    UNROLL
    for (int split = 0; split < C::kSplits; ++split) {
      Sum part[C::kWidth];
      load<C::kWidth>(static_cast<const Sum*>(p.workspace) + split * u64(p.count()) + i, part);
      UNROLL
      for (int j = 0; j < C::kWidth; ++j) sums[j] += part[j];
    }
    p.write(i, extras, sums);
  }
};
