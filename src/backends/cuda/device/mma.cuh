// Asynchronous copies and warp-wide matrix instructions, as sm_80 has them. On sm_75 they are made of its own.
#pragma once

#include "device/scalar.cuh"

extern __shared__ __align__(1024) char shared_memory[];

DEV u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

#if KILN_ARCH >= 800

/// Copies 4, 8 or 16 bytes to shared memory, or if not `present` zeros, and then never reads `from`.
template <int kBytes>
DEV void copy_async(void* to, const void* from, bool present) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(kBytes),
                 "r"(present ? kBytes : 0)
                 : "memory");
  }
}
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
DEV void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else

// A plain copy is done by the next barrier, which every caller needs anyway to see other threads' copies.
template <int kBytes>
DEV void copy_async(void* to, const void* from, bool present) {
  Vec<u32, kBytes / 4> words = {};
  if (present) words = load_raw<kBytes / 4>(static_cast<const u32*>(from));
  store_raw(static_cast<u32*>(to), words);
}
DEV void commit_copies() {}
template <int kPending>
DEV void wait_for_copies() {}

#endif

/// Four blocks of 8 rows of 16 bytes. Lane l names row l % 8 of block l / 8.
template <bool kTransposed = false>
DEV void load_matrices(u32 (&r)[4], const char* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// A tile in shared memory is panels of kRows rows of 128 bytes, whose 16-byte chunks are shuffled by the row, so that
// eight rows fall in different banks. Padding would do that too, but halves the speed of the copies.
constexpr int kPitch = 128;
template <int kRows>
DEV u32 tile_offset(u32 row, u32 chunk) {
  return (chunk / 8 * kRows + row) * kPitch + (chunk % 8 ^ row % 8) * 16;
}
/// A place that is known at compile time to be `rows` below `from`, with the bits of `chunks` flipped in its chunk.
template <int kRows>
DEV const char* tile_place(const char* tile, u32 from, u32 rows, u32 chunks) {
  return tile + (from ^ (chunks ^ rows) % 8 * 16) + (chunks / 8 * kRows + rows) * kPitch;
}

// Where a lane points load_matrices, in 16 rows of 2 chunks. The first order gives an A operand, or when transposed
// two B operands from rows along K; the second gives two B operands from rows along N.
template <int kRows>
DEV u32 a_lane_offset(int row, int chunk = 0) {
  return tile_offset<kRows>(row + threadIdx.x % 16, chunk + threadIdx.x / 16 % 2);
}
template <int kRows>
DEV u32 b_lane_offset(int row) {
  return tile_offset<kRows>(row + threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2);
}

#if KILN_ARCH < 800
#include "device/mma_sm75.cuh"
#else

/// The instruction would truncate, which biases a long sum.
template <int kCount>
DEV void round_to_tf32(u32 (&words)[kCount]) {
  UNROLL
  for (u32& word : words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
}

template <class A, class B, class Sum>
DEV void mma(Sum (&d)[4], const u32 (&a)[4], const u32* b);

/// FP8 as two FP16 products, which is also what Hopper makes of the FP8 instruction. K's order is the same on both
/// sides.
template <class Sum>
DEV void mma_as_halves(Sum (&d)[4], const u32 (&a)[4], const u32* b) {
  UNROLL
  for (int shift = 0; shift < 32; shift += 16) {
    const auto halves = [&](u32 word) { return widen_fp8_pair(word >> shift); };
    const u32 left[4] = {halves(a[0]), halves(a[1]), halves(a[2]), halves(a[3])},
              right[2] = {halves(b[0]), halves(b[1])};
    mma<f16, f16>(d, left, right);
  }
}

/// Adds the product of 16 rows and 8 columns over 32 bytes of K. Lane l holds columns l % 4 * 2 and the next, of rows
/// l / 4 and 8 further. 32-bit floats are multiplied as TF32.
template <class A, class B, class Sum>
DEV void mma(Sum (&d)[4], const u32 (&a)[4], const u32* b) {
#define MMA(form, sum)                                                                            \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<A, f16>)
    MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (kSame<A, bf16>)
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (kSame<A, f32>)
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else if constexpr (kSame<A, e4m3>)
    mma_as_halves(d, a, b);
  else if constexpr (kSame<A, i8> && kSame<B, i8>)
    MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  else if constexpr (kSame<A, i8>)
    MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
  else if constexpr (kSame<B, i8>)
    MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  else
    MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
#undef MMA
}

#endif
