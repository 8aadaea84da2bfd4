#pragma once

#include "device/prelude.cuh"

/// The kTeam threads, kAcross apart, that share one row; with kCluster above 1, those of several blocks. A team that
/// spans more than a warp has its block to itself and the kAcross - 1 teams between its threads.
template <int kTeam, int kAcross = 1, int kCluster = 1>
struct Team {
  static constexpr int kSpan = kTeam * kAcross;
  static constexpr int kLanes = kTeam * kCluster;
  static constexpr int kThreads = kSpan > 32 ? kSpan : 128;

  static DEV u32 index() {
    return blockIdx.x / kCluster * (kThreads / kTeam) + threadIdx.x / kSpan * kAcross + threadIdx.x % kAcross;
  }
  static DEV int lane() { return blockIdx.x % kCluster * kTeam + threadIdx.x / kAcross % kTeam; }

  /// Merges the values of a team's threads, and gives each of them the totals. `merge` must commute.
  template <int kCount, class T, class Merge>
  static DEV void merge_all(T (&values)[kCount], T identity, Merge merge) {
    const auto within_warp = [&]() INLINED {
      UNROLL
      for (int mask = kAcross; mask < smaller(kSpan, 32); mask *= 2) {
        UNROLL
        for (T& value : values) value = merge(value, shuffle_xor(value, mask));
      }
    };
    within_warp();
    if constexpr (kSpan > 32) {
      constexpr int kWarps = kSpan / 32;
      __shared__ T partial[kWarps + 1][kCount][kAcross];
      const int lane = threadIdx.x % 32, column = lane % kAcross;
      const auto publish = [&](int slot) INLINED {
        UNROLL
        for (int j = 0; j < kCount; ++j) partial[slot][j][column] = values[j];
      };
      const auto collect = [&](int count, auto slot) INLINED {
        UNROLL
        for (int j = 0; j < kCount; ++j) {
          values[j] = identity;
          for (int part = lane / kAcross; part < count; part += 32 / kAcross)
            values[j] = merge(values[j], slot(part)[j * kAcross + column]);
        }
      };
      if (lane < kAcross) publish(threadIdx.x / 32);
      __syncthreads();
      collect(kWarps, [&](int part) { return partial[part][0]; });
      within_warp();
      if constexpr (kCluster > 1) {
        const auto meet = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
        if (threadIdx.x < kAcross) publish(kWarps);
        meet();
        collect(kCluster, [&](int block) {
          const T* remote;
          asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(partial[kWarps][0]), "r"(block));
          return remote;
        });
        within_warp();
        meet();
      } else {
        __syncthreads();
      }
    }
  }
};
