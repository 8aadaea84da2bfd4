// The two products of attention.cuh, for 16-bit floats.

struct Multiplier {
  u32 queries[kDepth / 16][4];

  DEV void load_queries(int first_row) {
    UNROLL
    for (int d = 0; d < kDepth / 16; ++d) {
      load_matrices(queries[d], tile_place<kQueries>(shared_memory, a_lane_offset<kQueries>(first_row), 0, d * 2));
    }
  }

  template <int kCount>
  DEV void multiply_keys(f32 (&scores)[kCount / 8][4], const char* keys) {
#if WARPGROUPS
    run_warpgroup(scores, queries, [&]() INLINED {
      UNROLL
      for (int j = 0; j < kCount; j += 64) {
        UNROLL
        for (int d = 0; d < kDepth / 16; ++d) {
          warpgroup_mma<T, smaller(kCount, 64), false>(scores + j / 8, queries[d], keys, tile_offset<kKeys>(j, d * 2));
        }
      }
    });
#else
    UNROLL
    for (int j = 0; j < kCount / 16; ++j) {
      UNROLL
      for (int d = 0; d < kDepth / 16; ++d) {
        u32 right[4];
        load_matrices(right, tile_place<kKeys>(keys, b_lane_offset<kKeys>(0), j * 16, d * 2));
        mma<T, T>(scores[2 * j], queries[d], right);
        mma<T, T>(scores[2 * j + 1], queries[d], right + 2);
      }
    }
#endif
  }

  template <int kCount>
  DEV void multiply_values(f32 (&values)[kValues / 8][4], const f32 (&scores)[kCount / 8][4], const char* rows) {
    u32 weights[kCount / 16][4];
    UNROLL
    for (int i = 0; i < kCount / 4; ++i) {
      weights[i / 4][i % 4] = pack_pair<T>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }
#if WARPGROUPS
    run_warpgroup(values, weights, [&]() INLINED {
      UNROLL
      for (int j = 0; j < kCount / 16; ++j) {
        UNROLL
        for (int d = 0; d < kValues; d += 64) {
          warpgroup_mma<T, smaller(kValues, 64), true>(values + d / 8, weights[j], rows,
                                                       tile_offset<kKeys>(j * 16, d / 8));
        }
      }
    });
#else
    UNROLL
    for (int j = 0; j < kCount / 16; ++j) {
      UNROLL
      for (int d = 0; d < kValues / 16; ++d) {
        u32 right[4];
        load_matrices<true>(right, tile_place<kKeys>(rows, a_lane_offset<kKeys>(0), j * 16, d * 2));
        mma<T, T>(values[2 * d], weights[j], right);
        mma<T, T>(values[2 * d + 1], weights[j], right + 2);
      }
    }
#endif
  }
};
