// Hopper's matrix instruction, for four warps that hold A in registers as `mma` does and read B from a tile of mma.cuh.
#pragma once

#include "device/mma.cuh"

/// Lets the instruction see what this thread has copied to shared memory. A barrier must follow.
DEV void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Keeps the compiler from moving uses of these registers across this point.
template <int kBlocks, class Word>
DEV void hold(Word (&registers)[kBlocks][4]) {
  UNROLL
  for (int i = 0; i < kBlocks * 4; ++i) {
    if constexpr (kSame<Word, f32>)
      asm volatile("" : "+f"(registers[i / 4][i % 4])::"memory");
    else
      asm volatile("" : "+r"(registers[i / 4][i % 4])::"memory");
  }
}

/// Runs the `warpgroup_mma` calls of `issue`, which use these registers, to their end.
template <class Sums, class Left, class Issue>
DEV void run_warpgroup(Sums& sums, Left& left, Issue issue) {
  hold(sums), hold(left);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  hold(sums);
}

/// Adds the product of 64 rows and kColumns columns over 16 of K. The rows of `b` lie along N, or if kTransposed along
/// K; `offset` leads to the first, which is a multiple of 8.
template <class Element, int kColumns, bool kTransposed>
DEV void warpgroup_mma(f32 (*d)[4], const u32 (&a)[4], const char* b, u32 offset) {
  constexpr u64 kShuffled = 1ull << 62, kEightRows = 8 * kPitch / 16;
  const u32 place = u32(kEightRows << 16) + shared_address(b) % (1 << 18) / 16 + offset / 16;
  const u64 tile = kShuffled | kEightRows << 32 | place;
#define SUMS(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define WGMMA_OF(shape, type, operands, ...)                                        \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type operands \
               : __VA_ARGS__                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(tile), "n"(int(kTransposed)))
#define WGMMA(shape, ...)                \
  if constexpr (kSame<Element, f16>)     \
    WGMMA_OF(shape, "f16", __VA_ARGS__); \
  else                                   \
    WGMMA_OF(shape, "bf16", __VA_ARGS__)
  if constexpr (kColumns == 16) {
    WGMMA("m64n16k16", "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, 1, 1, 1, %13;", SUMS(0), SUMS(1));
  } else if constexpr (kColumns == 32) {
    WGMMA("m64n32k16",
          "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, "
          "%21;",
          SUMS(0), SUMS(1), SUMS(2), SUMS(3));
  } else {
    static_assert(kColumns == 64);
    WGMMA("m64n64k16",
          "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
          "%23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;",
          SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7));
  }
#undef WGMMA
#undef WGMMA_OF
#undef SUMS
}
