// The two products of attention.cuh, for 16-bit floats.
#pragma once

#include "device/warpgroup.cuh"
#include "ops/attention/attention_tile.cuh"

/// The left operands, which both instructions take in the same registers.
template <class C>
struct HalfOperands {
  using Tile = AttentionTile<C>;

  u32 queries[Tile::kPaddedDepth / 16][4];

  DEV void load_queries(int first_row) {
    UNROLL
    for (int d = 0; d < Tile::kPaddedDepth / 16; ++d) {
      load_matrices(queries[d],
                    tile_place<Tile::kQueries>(shared_memory, a_lane_offset<Tile::kQueries>(first_row), 0, d * 2));
    }
  }
};

/// With mma.sync.
template <class C>
struct WarpMultiplier : HalfOperands<C> {
  using Tile = AttentionTile<C>;
  using HalfOperands<C>::queries;

  template <int kCount>
  DEV void multiply_keys(f32 (&scores)[kCount / 8][4], const char* keys) {
    UNROLL
    for (int j = 0; j < kCount / 16; ++j) {
      UNROLL
      for (int d = 0; d < Tile::kPaddedDepth / 16; ++d) {
        u32 right[4];
        load_matrices(right, tile_place<Tile::kKeys>(keys, b_lane_offset<Tile::kKeys>(0), j * 16, d * 2));
        mma<typename C::T, typename C::T>(scores[2 * j], queries[d], right);
        mma<typename C::T, typename C::T>(scores[2 * j + 1], queries[d], right + 2);
      }
    }
  }

  template <int kCount>
  DEV void multiply_values(f32 (&values)[Tile::kPaddedValues / 8][4], const f32 (&scores)[kCount / 8][4],
                           const char* rows) {
    u32 weights[kCount / 16][4];
    round_weights<typename C::T>(scores, weights);
    UNROLL
    for (int j = 0; j < kCount / 16; ++j) {
      UNROLL
      for (int d = 0; d < Tile::kPaddedValues / 16; ++d) {
        u32 right[4];
        load_matrices<true>(right, tile_place<Tile::kKeys>(rows, a_lane_offset<Tile::kKeys>(0), j * 16, d * 2));
        mma<typename C::T, typename C::T>(values[2 * d], weights[j], right);
        mma<typename C::T, typename C::T>(values[2 * d + 1], weights[j], right + 2);
      }
    }
  }
};

/// With wgmma.
template <class C>
struct WarpgroupMultiplier : HalfOperands<C> {
  using Tile = AttentionTile<C>;
  using HalfOperands<C>::queries;

  template <int kCount>
  DEV void multiply_keys(f32 (&scores)[kCount / 8][4], const char* keys) {
    run_warpgroup(scores, queries, [&]() INLINED {
      UNROLL
      for (int j = 0; j < kCount; j += 64) {
        UNROLL
        for (int d = 0; d < Tile::kPaddedDepth / 16; ++d) {
          warpgroup_mma<typename C::T, smaller(kCount, 64), false>(scores + j / 8, queries[d], keys,
                                                                   tile_offset<Tile::kKeys>(j, d * 2));
        }
      }
    });
  }

  template <int kCount>
  DEV void multiply_values(f32 (&values)[Tile::kPaddedValues / 8][4], const f32 (&scores)[kCount / 8][4],
                           const char* rows) {
    u32 weights[kCount / 16][4];
    round_weights<typename C::T>(scores, weights);
    run_warpgroup(values, weights, [&]() INLINED {
      UNROLL
      for (int j = 0; j < kCount / 16; ++j) {
        UNROLL
        for (int d = 0; d < Tile::kPaddedValues; d += 64) {
          warpgroup_mma<typename C::T, smaller(Tile::kPaddedValues, 64), true>(values + d / 8, weights[j], rows,
                                                                               tile_offset<Tile::kKeys>(j * 16, d / 8));
        }
      }
    });
  }
};
