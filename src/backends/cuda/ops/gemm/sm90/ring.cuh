#pragma once

#include "ops/gemm/sm90/instructions.cuh"

/// One thread's place in a ring of slots in shared memory. Each slot has a barrier for being full, and one for being
/// empty again.
template <int kSlotBytes>
struct Ring {
  u32 first, barriers;
  int slots;
  int flip = 1;  ///< With 0, the slots are filled only once.
  int slot = 0, parity = 0;

  DEV u32 address() const { return first + slot * kSlotBytes; }
  DEV u32 full() const { return barriers + 16 * slot; }
  DEV u32 empty() const { return full() + 8; }
  DEV void advance() {
    if (++slot == slots) slot = 0, parity ^= flip;
  }
  /// From the first slot.
  DEV void skip(u32 count) { slot = count % slots, parity = count / slots & 1; }

  /// By all the lanes of one warp.
  DEV void initialize(int releases) const {
    const u32 lane = threadIdx.x % 32;
    if (lane < slots) barrier_init(barriers + 16 * lane, 1), barrier_init(barriers + 16 * lane + 8, releases);
  }
  DEV void wait_until_full() const { barrier_wait(full(), parity); }
  /// Waits for the slot to be free, and announces the copies that will fill it.
  DEV void claim(u32 bytes) const {
    barrier_wait(empty(), parity ^ 1);
    barrier_expect(full(), bytes);
  }
};

/// One arrival for the whole warp.
DEV void release_slot(u32 empty) {
  if (threadIdx.x % 32 == 0) barrier_arrive(empty);
}
