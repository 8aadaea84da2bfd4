// The second kernel of slab.cuh's Norm. It goes backwards, to start on what the first has left in the L2 cache.
#pragma once

#include "ops/rows/slab.cuh"

template <class C>
struct NormalizeSlabs : Bounds<C::kTeam, C::kCluster> {
  using S = Slab<C>;

  static DEV void run(const C& p) {
    __shared__ f32 means[C::kGroups], factors[C::kGroups];
    const S slab(p);
    int turn = slab.turns_of(slab.row) - 1;
    typename S::Batch values;
    const auto read = [&]() INLINED {
      UNROLL
      for (int i = 0; i < S::kTogether; ++i) p.read_slab(slab.at(max(turn - i, 0)), values[i]);
    };
    p.begin();
    Extras<C, S::kWidth> extras;
    if (turn >= 0) read();
    if (turn >= 0 && C::kExtrasByChannel) p.fetch(slab.at(0), extras);
    S::merge_groups(
        gridDim.y, [&](int group, int i) { return slab.parts(group)[i]; },
        [&](int i) { return slab.pixels_of(i) * C::kGroupChannels; },
        [&](int group, Moments all, f32 count) {
          means[group] = C::kRms ? 0 : all.mean;
          factors[group] = rsqrt(all.squares / count + (C::kRms ? all.mean * all.mean : 0) + f32(C::kEpsilon));
        });
    __syncthreads();
    f32 mean[S::kRuns], factor[S::kRuns];
    UNROLL
    for (int run = 0; run < S::kRuns; ++run) {
      const int group = (slab.column * S::kWidth + run * S::kRun) / C::kGroupChannels;
      mean[run] = means[group], factor[run] = factors[group];
    }
    NO_UNROLL
    while (turn >= 0) {
      UNROLL
      for (int i = 0; i < S::kTogether; ++i) {
        if (turn < i) break;
        if (!C::kExtrasByChannel) p.fetch(slab.at(turn - i), extras);
        UNROLL
        for (int j = 0; j < S::kWidth; ++j) values[i][j] = (values[i][j] - mean[j / S::kRun]) * factor[j / S::kRun];
        p.write(slab.at(turn - i), extras, values[i]);
      }
      turn -= S::kTogether;
      if (turn >= 0) read();
    }
  }
};
