// Attention without the matrix of scores: keys pass through shared memory, and each query keeps a running maximum, sum
// and weighted values. A warp takes 16 queries and kWarpKeys keys of each tile; kKeyWarps above 1 share out the keys,
// which shortens the kernel when there are too few queries to fill the GPU. With kWarpgroups, four warps multiply as
// one. With kCached the blocks along y share out the tiles of keys too, and merge_key_splits.cuh merges their results.
// kGroup heads that share their keys run as one: a row is then one query of one of them.
#pragma once

#include "ops/attention/attention_half.cuh"
#include "ops/attention/attention_single.cuh"
#include "ops/attention/attention_softmax.cuh"
#include "ops/attention/key_spans.cuh"

template <class C, class Multiplier>
struct AttendToKeys : Bounds<AttentionTile<C>::kThreads> {
  using Tile = AttentionTile<C>;
  using Softmax = RunningSoftmax<C, Multiplier>;

  static DEV void run(const C& p) {
    const int rows = p.queries() * C::kGroup;
    const u32 tiles = divide_up(rows, Tile::kQueries), groups = p.heads() / C::kGroup;
    const int first = blockIdx.x % tiles * Tile::kQueries, head = blockIdx.x / tiles % groups * C::kGroup,
              batch = blockIdx.x / tiles / groups;
    if (C::kSkipsRows && batch > 0) return;
    // The shuffle tells the compiler that the branches on `warp` never split a warp.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const int warp_query = warp % C::kQueryWarps * 16, key_warp = warp / C::kQueryWarps;
    const int query = first + warp_query + threadIdx.x / 4 % 8, lane_key = threadIdx.x % 4 * 4;
    const int group_query = first + warp_query / Tile::kTogether * Tile::kTogether;
    int first_key = C::kCached ? blockIdx.y * Tile::kKeys : 0;
    const int stride = C::kCached ? gridDim.y * Tile::kKeys : Tile::kKeys;
    if (C::kCached) {
      Tile::template prefetch_rows<C::kDepth>(p.k(batch, head), p.k_stride(), first_key, p.capacity());
      Tile::template prefetch_rows<C::kValues>(p.v(batch, head), p.v_stride(), first_key, p.capacity());
    }
    p.begin();
    const int all_keys = key_count(p);
    const auto keys_of = [&](int row) {
      return C::kCausal ? min(all_keys, row / C::kGroup + all_keys - p.queries() + 1) : all_keys;
    };
    int keys = keys_of(first + Tile::kQueries - 1);
    if constexpr (C::kHasSpans) {
      const KeySpan span = span_of_queries<Tile::kQueries>(p, batch, first);
      keys = min(keys, span.end);
      first_key = max(min(span.first, keys), 0) / Tile::kKeys * Tile::kKeys;
    }
    char* stages = shared_memory + Tile::kQueries * Tile::kKeyBytes;
    const auto copy_tile = [&](int start) INLINED {
      char* stage = stages + u32(start) / stride % 2 * Tile::kStageBytes;
      if (start < keys) {
        Tile::template copy_rows<Tile::kKeys, C::kDepth, true>(
            stage, p.k(batch, head), [&](u32 row) { return row * p.k_stride(); }, start, keys);
        Tile::template copy_rows<Tile::kKeys, C::kValues, true>(
            stage + Tile::kKeys * Tile::kKeyBytes, p.v(batch, head), [&](u32 row) { return row * p.v_stride(); }, start,
            keys);
      }
      commit_copies();
    };
    const auto query_offset = [&](u32 row) {
      return row / C::kGroup * p.q_stride() + row % C::kGroup * p.q_head_stride();
    };
    Tile::template copy_rows<Tile::kQueries, C::kDepth, false>(shared_memory, p.q(batch, head), query_offset, first,
                                                               rows);
    copy_tile(first_key);
    Softmax softmax;
    NO_UNROLL
    for (int start = first_key; start < keys; start += stride) {
      const int key = start + key_warp * C::kWarpKeys, present = keys_of(group_query + Tile::kTogether - 1) - key;
      if constexpr (C::kHasBias) {
        UNROLL
        for (int e = 0; e < C::kWarpKeys / 4; e += C::kBiasWidth) {
          const int column = min(key + lane_key + Softmax::key_of(e), all_keys - C::kBiasWidth);
          UNROLL
          for (int r = 0; r < 2; ++r) {
            const int row = min(query + r * 8, rows - 1), own_head = head + row % C::kGroup,
                      own_query = row / C::kGroup;
            softmax.bias[r][e / C::kBiasWidth] = p.bias(batch, own_head, own_query, column, Width<C::kBiasWidth>());
          }
        }
      }
      wait_for_copies<0>();
      if constexpr (Tile::kWarpgroups) publish_to_warpgroups();
      __syncthreads();
      copy_tile(start + stride);
      // Warpgroups load them anew for each tile: CUDA 13.0 can overwrite a wgmma's operand that a later turn still
      // needs.
      if (Tile::kWarpgroups || start == first_key) softmax.multiplier.load_queries(warp_query);
      if (group_query < rows && present > 0) {
        const char* tile = stages + u32(start) / stride % 2 * Tile::kStageBytes + key_warp * C::kWarpKeys * kPitch;
        const int visible[2] = {keys_of(query) - key - lane_key, keys_of(query + 8) - key - lane_key};
        const bool has_queries = first + warp_query < rows;
        // With fixed sizes, the compiler drops the forms that never come up.
        const bool ragged = C::kCausal || all_keys % C::kWarpKeys != 0;
        if (!ragged || key + C::kWarpKeys <= keys_of(group_query))
          softmax.template add<C::kWarpKeys, true>(tile, has_queries, visible);
        else if (C::kWarpKeys > 16 && (C::kCausal ? present : all_keys % C::kWarpKeys) <= 16)
          softmax.template add<16, false>(tile, has_queries, visible);
        else
          softmax.template add<C::kWarpKeys, false>(tile, has_queries, visible);
      }
    }
    wait_for_copies<0>();  // With no keys, the queries are still on their way into the memory that the results take.
    __syncthreads();
    f32* results = reinterpret_cast<f32*>(shared_memory);
    softmax.save(results + (key_warp * Tile::kQueries + warp_query) * Tile::kResultPitch);
    __syncthreads();
    UNROLL
    for (int start = 0; start < Tile::kQueries * (C::kValues / 8); start += Tile::kThreads) {
      const int row = (start + threadIdx.x) / (C::kValues / 8), column = (start + threadIdx.x) % (C::kValues / 8) * 8;
      if (row >= Tile::kQueries || first + row >= rows) break;
      const int result_row =
          (batch * p.queries() + (first + row) / C::kGroup) * p.heads() + head + (first + row) % C::kGroup;
      const bool is_split = C::kCached && gridDim.y > 1;
      Extras<C, 8> extras;
      if (!is_split) p.fetch(result_row * C::kValues + column, extras);
      Partial<C> partial(results + row * Tile::kResultPitch, Tile::kQueries * Tile::kResultPitch, C::kKeyWarps, column);
      if (is_split)
        partial.save(static_cast<f32*>(p.workspace) + (blockIdx.y * p.rows() + result_row) * Tile::kResultPitch,
                     column);
      else
        partial.finish(p, result_row * C::kValues + column, extras, all_keys > 0);
    }
  }
};

template <class C>
using AttentionMultiplier =
    Either<kIsHalf<typename C::T>, Either<AttentionTile<C>::kWarpgroups, WarpgroupMultiplier<C>, WarpMultiplier<C>>,
           Either<C::kTensorCores, Tf32Multiplier<C>, PlainMultiplier<C>>>;

template <class C>
using Attention = AttendToKeys<C, AttentionMultiplier<C>>;
