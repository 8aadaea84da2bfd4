// Merges the results of the blocks among which attention.cuh has shared out a cache's keys.
#pragma once

#include "ops/attention/attention_softmax.cuh"

template <class C>
struct MergeKeySplits : Bounds<128> {
  using Tile = AttentionTile<C>;
  /// So many lanes share the splits of 8 values, and so load them all at once.
  static constexpr int kMergingLanes = 16;

  static DEV void run(const C& p) {
    p.begin();
    const int item = thread_index() / kMergingLanes, lane = threadIdx.x % kMergingLanes;
    const int row = min(item / (C::kValues / 8), p.rows() - 1), column = item % (C::kValues / 8) * 8;
    const bool has_keys = key_count(p) > 0;
    Extras<C, 8> extras;
    p.fetch(row * C::kValues + column, extras);
    Partial<C> all;
    for (int split = lane; split < p.key_splits(); split += kMergingLanes) {
      all.absorb(Partial<C>(static_cast<const f32*>(p.workspace) + (split * p.rows() + row) * Tile::kResultPitch, 0, 1,
                            column));
    }
    UNROLL
    for (int mask = 1; mask < kMergingLanes; mask *= 2) all.absorb(shuffle_xor(all, mask));
    if (lane == 0 && item < p.rows() * (C::kValues / 8)) all.finish(p, row * C::kValues + column, extras, has_keys);
  }
};
