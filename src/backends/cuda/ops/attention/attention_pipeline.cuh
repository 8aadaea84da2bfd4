// Attention for Hopper, in 16-bit floats. A block stays on its SM, and takes one tile of queries after another. One
// warp keeps rings of queries, keys and values full with TMA. Each further warpgroup takes 64 queries, and computes
// the softmax of one tile of keys while the tensor cores weigh the values of the tile before. With kTakesTurns the
// warpgroups also issue their products in turn, so that those of one run during the softmax of another.
#pragma once

#include "ops/attention/pipeline_softmax.cuh"

template <class C>
struct AttentionPipeline : Bounds<C::kQueryWarps * 32 + 128, 1> {
  using Tile = QueryTile<C>;
  using Memory = PipelineMemory<C>;
  using Softmax = PipelineSoftmax<C>;
  using Weights = u32[Tile::kKeys / 16][4];
  static constexpr int kGroups = C::kQueryWarps / 4, kKeys = Tile::kKeys;
  /// An SM's registers, as the loader's warpgroup shares them with the others.
  static constexpr int kLoaderRegisters = kGroups == 2 ? 40 : 32, kRegisters = kGroups == 2 ? 232 : 160;

  static DEV void load_operands(const C& p, const TensorMap* maps, Memory memory) {
    for (u32 round = 0;; ++round) {
      const Tile tile(p, round);
      if (!tile.exists) return;
      KeySpan span = {0, p.capacity()};
      if constexpr (C::kHasSpans) span = span_of_queries<Tile::kQueries>(p, tile.batch, tile.first);
      const KeySpan keys = tile.keys(p, span);
      const int count = Tile::key_tiles(keys), key_head = tile.head / p.key_sharing();
      if (count > 0) memory.keys.fill(maps[1], tile.batch, keys.first, key_head);
      if constexpr (C::kPacked) span = marked_if_biased(p, span);
      if constexpr (C::kHasSpans) {
        memory.queries.wait_until_empty();
        if (elect()) memory.span() = span;
      }
      memory.queries.fill(maps[0], tile.batch, tile.first, tile.head);
      NO_UNROLL
      for (int i = 0; i < count; ++i) {
        if (i + 1 < count) memory.keys.fill(maps[1], tile.batch, keys.first + (i + 1) * kKeys, key_head);
        memory.values.fill(maps[2], tile.batch, keys.first + i * kKeys, key_head);
      }
    }
  }

  static DEV void wait_for_turn(int group) {
    if (C::kTakesTurns) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  static DEV void pass_turn(int group) {
    if (C::kTakesTurns) asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 == kGroups ? 1 : group + 2) : "memory");
  }

  static DEV void start_scores(typename Softmax::Scores& scores, const Memory& memory, int group) {
    const u64 queries = memory.queries.descriptor(group * 64), keys = memory.keys.descriptor();
    begin_products();
    C::first_scores(scores, queries, keys);
    UNROLL
    for (int d = 16; d < C::kDepth; d += 16) {
      C::add_scores(scores, queries + memory.queries.column_step(d), keys + memory.keys.column_step(d));
    }
    commit_products();
  }

  static DEV void start_values(typename Softmax::Values& values, Weights& weights, const Memory& memory) {
    const u64 rows = memory.values.descriptor();
    begin_products();
    UNROLL
    for (int j = 0; j < kKeys / 16; ++j) C::add_values(values, weights[j], rows + j * kDescriptorStep<true>);
    commit_products();
  }

  static DEV void attend(const C& p, const Tile& tile, Memory& memory, int warp) {
    const int group = warp / 4;
    memory.queries.wait_until_full();
    KeySpan span = {0, p.capacity()};
    if constexpr (C::kHasSpans)
      span = {__shfl_sync(~0u, memory.span().first, 0), __shfl_sync(~0u, memory.span().end, 0)};
    const KeySpan keys = tile.keys(p, span);
    const int count = Tile::key_tiles(keys);
    Softmax softmax(p, tile, warp, C::kHasSpans && span.is_plain());
    typename Softmax::Values values = {};
    if (count > 0) {
      typename Softmax::Scores scores;
      Weights weights;
      memory.keys.wait_until_full();
      wait_for_turn(group);
      start_scores(scores, memory, group);
      pass_turn(group);
      wait_for_products<0>();
      hold(scores);
      memory.keys.release();
      softmax.weigh(scores, keys.first);
      round_weights<typename C::T>(scores, weights);
      memory.values.wait_until_full();
      NO_UNROLL
      for (int i = 1; i < count; ++i) {
        hold(values), hold(weights);
        memory.keys.wait_until_full();
        wait_for_turn(group);
        start_scores(scores, memory, group);
        start_values(values, weights, memory);
        pass_turn(group);
        wait_for_products<1>();
        hold(scores);
        memory.keys.release();
        softmax.weigh(scores, keys.first + i * kKeys);
        hold(scores);
        // The assembler would move the exponentials below the wait for the product, but for a loop that needs them.
        const auto next = memory.values.next();
        barrier_wait(next.full(), next.parity + (softmax.sum[0] + softmax.sum[1] < 0));
        wait_for_products<0>();
        hold(values), hold(scores);
        memory.values.release();
        softmax.fade(values);
        round_weights<typename C::T>(scores, weights);
      }
      memory.queries.release();
      hold(values), hold(weights);
      start_values(values, weights, memory);
      wait_for_products<0>();
      hold(values);
      memory.values.release();
    } else {
      memory.queries.release();
    }
    softmax.finish(values);
  }

  static DEV void run(const C& p, const TensorMap* maps) {
    Memory memory;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 0) {
      memory.queries.initialize(C::kQueryWarps);
      memory.keys.initialize(C::kQueryWarps);
      memory.values.initialize(C::kQueryWarps);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      for (int i = 0; i < 3; ++i) prefetch_map(maps[i]);
    }
    __syncthreads();
    p.begin();
    if (warp < 4) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLoaderRegisters));
      if (warp == 0) load_operands(p, maps, memory);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
      if (warp / 4 == kGroups) pass_turn(kGroups - 1);
      for (u32 round = 0;; ++round) {
        const Tile tile(p, round);
        if (!tile.exists) break;
        attend(p, tile, memory, warp - 4);
      }
      if (warp / 4 == 1) wait_for_turn(0);
    }
  }
};
