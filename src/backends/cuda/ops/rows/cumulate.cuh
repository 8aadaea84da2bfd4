// A running `merge` along the middle axis of [..., length, inner]. kLanes threads of one warp scan each row.
#pragma once

#include "device/prelude.cuh"

template <class C>
struct Cumulate : Bounds<128> {
  using Total = typename C::Total;
  static constexpr int kLanes = C::kLanes;

  static DEV void run(const C& p) {
    const u32 team = thread_index() / kLanes, row = min(team, p.rows() - 1);
    const int lane = threadIdx.x % kLanes, base = row / p.inner() * p.length() * p.inner() + row % p.inner();
    p.begin();
    Total carried = C::identity();
    for (int start = 0; start < p.length(); start += kLanes) {
      const int step = min(start + lane, p.length() - 1),
                i = base + (C::kReverse ? p.length() - 1 - step : step) * p.inner();
      Wide<typename C::T> x;
      p.read(i, &x);
      Total through = x, before = carried;
      if (kLanes > 1) {
        UNROLL
        for (int distance = 1; distance < kLanes; distance *= 2) {
          const Total earlier = __shfl_up_sync(~0u, through, distance, kLanes);
          if (lane >= distance) through = C::merge(earlier, through);
        }
      }
      carried = through = C::merge(carried, through);
      if (kLanes > 1) {
        const Total previous = __shfl_up_sync(~0u, through, 1, kLanes);
        if (lane > 0) before = previous;
        carried = __shfl_sync(~0u, through, kLanes - 1, kLanes);
      }
      const Total result = C::kExclusive ? before : through;
      if (team < p.rows() && start + lane < p.length()) p.write(i, {}, &result);
    }
  }
};
