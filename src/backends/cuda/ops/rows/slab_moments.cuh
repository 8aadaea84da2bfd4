// The first kernel of slab.cuh's Norm: each group's moments in each slab.
#pragma once

#include "ops/rows/slab.cuh"

template <class C>
struct SlabMoments : Bounds<C::kTeam, C::kCluster> {
  using S = Slab<C>;

  static DEV void run(const C& p) {
    __shared__ Moments found[S::kThreads * S::kRuns];
    const S slab(p);
    const int turns = slab.turns_of(slab.row);
    f32 centre[S::kRuns] = {}, sum[S::kRuns] = {}, squares[S::kRuns] = {};
    p.begin();
    NO_UNROLL
    for (int turn = 0; turn < turns; turn += S::kTogether) {
      typename S::Batch values;
      UNROLL
      for (int i = 0; i < S::kTogether; ++i) p.read_slab(slab.at(min(turn + i, turns - 1)), values[i]);
      UNROLL
      for (int run = 0; run < S::kRuns; ++run) centre[run] = turn == 0 ? values[0][run * S::kRun] : centre[run];
      UNROLL
      for (int i = 0; i < S::kTogether; ++i) {
        UNROLL
        for (int j = 0; j < S::kWidth; ++j) {
          const f32 distance = turn + i < turns ? values[i][j] - centre[j / S::kRun] : 0;
          sum[j / S::kRun] += distance, squares[j / S::kRun] += distance * distance;
        }
      }
    }
    UNROLL
    for (int run = 0; run < S::kRuns; ++run) {
      found[threadIdx.x * S::kRuns + run] = S::around(centre[run], sum[run], squares[run], turns * S::kRun);
    }
    __syncthreads();
    constexpr int kGroupRuns = C::kGroupChannels / S::kRun;
    S::merge_groups(
        S::kRows * kGroupRuns,
        [&](int group, int i) { return found[(i / kGroupRuns * C::kGroups + group) * kGroupRuns + i % kGroupRuns]; },
        [&](int i) { return slab.turns_of(i / kGroupRuns) * S::kRun; },
        [&](int group, Moments moments, f32) { slab.parts(group)[blockIdx.y] = moments; });
  }
};
