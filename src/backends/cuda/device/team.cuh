// A team is the TEAM threads, ACROSS apart, that share one row; with CLUSTER above 1, those of several blocks. A team
// that spans more than a warp has its block to itself and the ACROSS - 1 teams between its threads.
#pragma once

constexpr int kSpan = TEAM * ACROSS;
constexpr int kLanes = TEAM * CLUSTER;
constexpr int kThreads = kSpan > 32 ? kSpan : 128;

DEV u32 team_index() {
  return blockIdx.x / CLUSTER * (kThreads / TEAM) + threadIdx.x / kSpan * ACROSS + threadIdx.x % ACROSS;
}
DEV int team_lane() { return blockIdx.x % CLUSTER * TEAM + threadIdx.x / ACROSS % TEAM; }

/// Merges the values of a team's threads, and gives each of them the totals. `merge` must commute.
template <int kCount, class T, class Merge>
DEV void team_merge(T (&values)[kCount], T identity, Merge merge) {
  const auto within_warp = [&]() INLINED {
    UNROLL
    for (int mask = ACROSS; mask < smaller(kSpan, 32); mask *= 2) {
      UNROLL
      for (T& value : values) value = merge(value, shuffle_xor(value, mask));
    }
  };
  within_warp();
  if constexpr (kSpan > 32) {
    constexpr int kWarps = kSpan / 32;
    __shared__ T partial[kWarps + 1][kCount][ACROSS];
    const int lane = threadIdx.x % 32, column = lane % ACROSS;
    const auto publish = [&](int slot) INLINED {
      UNROLL
      for (int j = 0; j < kCount; ++j) partial[slot][j][column] = values[j];
    };
    const auto collect = [&](int count, auto slot) INLINED {
      UNROLL
      for (int j = 0; j < kCount; ++j) {
        values[j] = identity;
        for (int part = lane / ACROSS; part < count; part += 32 / ACROSS)
          values[j] = merge(values[j], slot(part)[j * ACROSS + column]);
      }
    };
    if (lane < ACROSS) publish(threadIdx.x / 32);
    __syncthreads();
    collect(kWarps, [&](int part) { return partial[part][0]; });
    within_warp();
#if CLUSTER > 1
    const auto meet = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
    if (threadIdx.x < ACROSS) publish(kWarps);
    meet();
    collect(CLUSTER, [&](int block) {
      const T* remote;
      asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(partial[kWarps][0]), "r"(block));
      return remote;
    });
    within_warp();
    meet();
#else
    __syncthreads();
#endif
  }
}
