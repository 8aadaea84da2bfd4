// The inner loops of a product in tiles: on the tensor cores with mma.sync, or without them.
#pragma once

#include "ops/gemm/product_tile.cuh"

/// One warp's part of the tile, from row `m` and column `n` on.
template <class C>
struct TensorCoreAccumulators {
  using Tile = ProductTile<C>;
  using A = typename C::A;
  using B = typename C::B;
  using Sum = typename C::Sum;

  Sum sums[Tile::kWarpM / 16][Tile::kWarpN / 8][4] = {};

  DEV void add(const char* a, const char* b, int m, int n) {
    UNROLL
    for (int step = 0; step < smaller(4, divide_up(C::kMostK, 2 * Tile::kChunk)); ++step) {
      u32 left[Tile::kWarpM / 16][4], right[4];
      UNROLL
      for (int i = 0; i < Tile::kWarpM / 16; ++i) {
        load_matrices(left[i], tile_place<C::kTileM>(a, a_lane_offset<C::kTileM>(m), i * 16, step * 2));
        if (kSame<A, f32>) round_to_tf32(left[i]);
      }
      UNROLL
      for (int j = 0; j < Tile::kWarpN / 16; ++j) {
        if constexpr (!C::kBAlongN) {
          load_matrices(right, tile_place<C::kTileN>(b, b_lane_offset<C::kTileN>(n), j * 16, step * 2));
        } else if constexpr (sizeof(B) == 2) {
          load_matrices<true>(
              right, tile_place<Tile::kSlab>(b, a_lane_offset<Tile::kSlab>(0, n / Tile::kChunk), step * 16, j * 2));
        } else {
          UNROLL
          for (int r = 0; r < 4; ++r) {
            const int line = step * 8 + r % 2 * 4 + threadIdx.x % 4,
                      column = n + j * 16 + r / 2 * 8 + threadIdx.x / 4 % 8;
            right[r] = reinterpret_cast<const u32*>(b + tile_offset<Tile::kSlab>(line, column / 4))[column % 4];
          }
        }
        if (kSame<A, f32>) round_to_tf32(right);
        UNROLL
        for (int i = 0; i < Tile::kWarpM / 16; ++i) {
          mma<A, B>(sums[i][2 * j], left[i], right);
          mma<A, B>(sums[i][2 * j + 1], left[i], right + 2);
        }
      }
    }
  }

  DEV void save(Sum* tile) const {
    tile += threadIdx.x / 4 % 8 * Tile::kSumPitch + threadIdx.x % 4 * 2;
    UNROLL
    for (int i = 0; i < Tile::kWarpM / 8; ++i) {
      UNROLL
      for (int j = 0; j < Tile::kWarpN / 8; ++j)
        store<2>(tile + i * 8 * Tile::kSumPitch + j * 8, sums[i / 2][j] + i % 2 * 2);
    }
  }
};

/// In true FP32. The lanes form 4 rows and 8 columns, ordered so that pairs of them share each 16-byte read.
template <class C>
struct PlainAccumulators {
  using Tile = ProductTile<C>;
  static constexpr int kM = Tile::kWarpM / 4, kN = Tile::kWarpN / 8;
  const int lane_m = threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2, lane_n = threadIdx.x / 2 % 8;
  f32 sums[kM][kN] = {};

  DEV int column(int j) const { return C::kBAlongN ? j / 4 * 32 + lane_n * 4 + j % 4 : j * 8 + lane_n; }

  DEV void add(const char* a, const char* b, int m, int n) {
    const auto read = [](const char* from, f32* values)
                          INLINED { load<4>(reinterpret_cast<const f32*>(from), values); };
    const u32 from_a = tile_offset<C::kTileM>(m + lane_m, 0);
    const u32 from_b =
        C::kBAlongN ? tile_offset<Tile::kSlab>(0, n / 4 + lane_n) : tile_offset<C::kTileN>(n + lane_n, 0);
#pragma unroll(kM* kN > 32 ? 4 : 8)
    for (u32 k = 0; k < smaller(Tile::kSlab, C::kMostK); k += 4) {
      f32 left[kM][4];
      UNROLL
      for (int i = 0; i < kM; ++i) read(tile_place<C::kTileM>(a, from_a ^ k * 4, i * 4, 0), left[i]);
      UNROLL
      for (int j = 0; j < kN; ++j) {
        // Four depths of column j, or four columns at depth j % 4.
        f32 right[4];
        read(C::kBAlongN ? tile_place<Tile::kSlab>(b + k / 8 * 8 * kPitch, from_b, k % 8 + j % 4, j / 4 * 8)
                         : tile_place<C::kTileN>(b, from_b ^ k * 4, j * 8, 0),
             right);
        UNROLL
        for (int e = 0; e < 4; ++e) {
          UNROLL
          for (int i = 0; i < kM; ++i)
            sums[i][C::kBAlongN ? j / 4 * 4 + e : j] += left[i][C::kBAlongN ? j % 4 : e] * right[e];
        }
      }
    }
  }

  DEV void save(f32* tile) const {
    UNROLL
    for (int i = 0; i < kM; ++i) {
      UNROLL
      for (int j = 0; j < kN; ++j) tile[(i * 4 + lane_m) * Tile::kSumPitch + column(j)] = sums[i][j];
    }
  }
};
