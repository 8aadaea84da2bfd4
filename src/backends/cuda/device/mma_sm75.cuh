// mma.cuh's `mma` for Turing, with its operands and results in the same lanes. In `a`, words 0 and 1 are the upper and
// lower 8 rows over the first half of K, and words 2 and 3 over the second; `b` has a word for each half.
#pragma once

/// Turing has no TF32, so the host gives FP32 no tensor cores there.
template <int kCount>
DEV void round_to_tf32(u32 (&)[kCount]) {}

DEV void mma_m16n8k8(f32 (&d)[4], u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(upper), "r"(lower), "r"(b));
}

template <class A, class B>
DEV void mma_m8n8k16(i32* d, u32 a, u32 b) {
#define MMA(types)                                                                         \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(d[0]), "+r"(d[1])                                                             \
      : "r"(a), "r"(b))
  if constexpr (kSame<A, i8> && kSame<B, i8>)
    MMA("s8.s8");
  else if constexpr (kSame<A, i8>)
    MMA("s8.u8");
  else if constexpr (kSame<B, i8>)
    MMA("u8.s8");
  else
    MMA("u8.u8");
#undef MMA
}

/// Turing has no BF16 either, and FP16 lacks its range. So a lane multiplies in FP32, fetching each pair of K from the
/// lane that holds it. Four neighbouring lanes hold a row of `a`, and likewise a column of `b`.
DEV void mma_by_shuffles(f32 (&d)[4], const u32 (&a)[4], const u32* b) {
  const auto low = [](u32 pair) { return __uint_as_float(pair << 16); };
  const auto high = [](u32 pair) { return __uint_as_float(pair & 0xffff0000); };
  const int first_column = threadIdx.x % 4 * 2;
  NO_UNROLL
  for (int holder = 0; holder < 4; ++holder) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      u32 rows[2], columns[2];
      UNROLL
      for (int i = 0; i < 2; ++i) {
        rows[i] = __shfl_sync(~0u, a[2 * half + i], holder, 4);
        columns[i] = __shfl_sync(~0u, b[half], (first_column + i) * 4 + holder);
      }
      UNROLL
      for (int i = 0; i < 4; ++i) {
        d[i] = fmaf(low(rows[i / 2]), low(columns[i % 2]), d[i]);
        d[i] = fmaf(high(rows[i / 2]), high(columns[i % 2]), d[i]);
      }
    }
  }
}

template <class A, class B, class Sum>
DEV void mma(Sum (&d)[4], const u32 (&a)[4], const u32* b) {
  static_assert(!kSame<A, f32>, "sm_75 has no TF32");
  if constexpr (kSame<A, bf16>) {
    mma_by_shuffles(d, a, b);
  } else if constexpr (kSame<A, f16>) {
    mma_m16n8k8(d, a[0], a[1], b[0]);
    mma_m16n8k8(d, a[2], a[3], b[1]);
  } else {
    UNROLL
    for (int i = 0; i < 4; ++i) mma_m8n8k16<A, B>(d + i % 2 * 2, a[i], b[i / 2]);
  }
}
