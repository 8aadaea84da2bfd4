// The two products of attention.cuh, for 32-bit floats. The queries would take too many registers, and stay in shared
// memory.
#pragma once

#include "ops/attention/attention_tile.cuh"

template <class C>
struct Tf32Multiplier {
  using Tile = AttentionTile<C>;

  int first_query;

  DEV void load_queries(int first_row) { first_query = first_row; }

  template <int kCount>
  DEV void multiply_keys(f32 (&scores)[kCount / 8][4], const char* keys) {
    UNROLL
    for (int d = 0; d < C::kDepth / 8; ++d) {
      u32 left[4];
      load_matrices(left,
                    tile_place<Tile::kQueries>(shared_memory, a_lane_offset<Tile::kQueries>(first_query), 0, d * 2));
      round_to_tf32(left);
      UNROLL
      for (int j = 0; j < kCount / 16; ++j) {
        u32 right[4];
        load_matrices(right, tile_place<Tile::kKeys>(keys, b_lane_offset<Tile::kKeys>(0), j * 16, d * 2));
        round_to_tf32(right);
        mma<f32, f32>(scores[2 * j], left, right);
        mma<f32, f32>(scores[2 * j + 1], left, right + 2);
      }
    }
  }

  /// The instruction wants keys 4 apart in a lane. The lane has neighbours, and so reads the values of those.
  template <int kCount>
  DEV void multiply_values(f32 (&values)[Tile::kPaddedValues / 8][4], const f32 (&scores)[kCount / 8][4],
                           const char* rows) {
    const u32 key = threadIdx.x % 4 * 2, column = threadIdx.x / 4 % 8;
    UNROLL
    for (int j = 0; j < kCount / 8; ++j) {
      u32 left[4];
      UNROLL
      for (int i = 0; i < 4; ++i) left[i] = __float_as_uint(scores[j][i % 2 * 2 + i / 2]);
      round_to_tf32(left);
      UNROLL
      for (int d = 0; d < C::kValues / 8; ++d) {
        u32 right[2];
        UNROLL
        for (int i = 0; i < 2; ++i) {
          const u32 from = tile_offset<Tile::kKeys>(key + i, column / 4) + column % 4 * 4;
          right[i] = *reinterpret_cast<const u32*>(tile_place<Tile::kKeys>(rows, from, j * 8, d * 2));
        }
        round_to_tf32(right);
        mma<f32, f32>(values[d], left, right);
      }
    }
  }
};

/// Plain multiplications, which leave their results in the lanes that the tensor cores would.
template <class C>
struct PlainMultiplier {
  using Tile = AttentionTile<C>;

  int first_query;

  DEV void load_queries(int first_row) { first_query = first_row; }

  template <int kCount>
  DEV void multiply_keys(f32 (&scores)[kCount / 8][4], const char* keys) {
    _Pragma("unroll 2") for (int chunk = 0; chunk < C::kDepth / 4; ++chunk) {
      f32 queries[2][4];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const u32 row = first_query + threadIdx.x / 4 % 8 + 8 * r;
        load<4>(reinterpret_cast<const f32*>(shared_memory + tile_offset<Tile::kQueries>(row, chunk)), queries[r]);
      }
      UNROLL
      for (int e = 0; e < kCount / 4; ++e) {
        f32 key[4];
        const u32 from = tile_offset<Tile::kKeys>(threadIdx.x % 4 * 2 + e % 2, chunk);
        load<4>(reinterpret_cast<const f32*>(keys + from + e / 2 * 8 * kPitch), key);
        UNROLL
        for (int i = 0; i < 8; ++i) scores[e / 2][i % 2 * 2 + e % 2] += queries[i % 2][i / 2] * key[i / 2];
      }
    }
  }

  /// Each of a query's four lanes in turn hands its weights to the others.
  template <int kCount>
  DEV void multiply_values(f32 (&values)[Tile::kPaddedValues / 8][4], const f32 (&scores)[kCount / 8][4],
                           const char* rows) {
    NO_UNROLL
    for (int owner = 0; owner < 4; ++owner) {
      UNROLL
      for (int e = 0; e < kCount / 4; ++e) {
        const f32 weights[2] = {__shfl_sync(~0u, scores[e / 2][e % 2], owner, 4),
                                __shfl_sync(~0u, scores[e / 2][2 + e % 2], owner, 4)};
        const u32 from = tile_offset<Tile::kKeys>(owner * 2 + e % 2, threadIdx.x / 2 % 2) + threadIdx.x % 2 * 8;
        UNROLL
        for (int d = 0; d < C::kValues / 8; ++d) {
          f32 pair[2];
          load<2>(reinterpret_cast<const f32*>(tile_place<Tile::kKeys>(rows, from, e / 2 * 8, d * 2)), pair);
          UNROLL
          for (int i = 0; i < 4; ++i) values[d][i] += weights[i / 2] * pair[i % 2];
        }
      }
    }
  }
};
