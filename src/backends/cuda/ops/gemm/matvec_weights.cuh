// The weights of matvec.cuh, on their way through shared memory. Copies hold no registers, so a block is small enough
// to start, and fetch, while the previous kernel still runs.
#pragma once

#include "device/packed.cuh"
#include "ops/gemm/matvec_layout.cuh"

/// 16 bytes of one result's weights.
template <class C>
struct Chunk {
  static constexpr int kBits = C::kBits;

  Vec<u32, 4> words;
  f32 scale;  // Of packed weights, as is the zero point.
  u32 zero;

  DEV f32 element(int index) const {
    if constexpr (kBits < 16) {
      constexpr int kInWord = 32 / kBits;
      return (biased_code<kBits>(words.at[index / kInWord], index % kInWord) - __uint_as_float(0x4b000000 | zero)) *
             scale;
    } else {
      return __uint_as_float(words.at[index]);
    }
  }

  /// The 16-bit weights that meet word `j` of a unit of the rows.
  DEV u32 pair(int unit, int j) const {
    if constexpr (kBits >= 16) {
      return words.at[j];
    } else if constexpr (!MatvecLayout<C>::kPairsNibbles) {
      return pack_pair<typename C::A>(element(8 * unit + 2 * j), element(8 * unit + 2 * j + 1));
    } else {
      // Under these bits, a nibble is the float16 1024 + nibble.
      constexpr u32 kBias = 0x64006400;
      u32 both;
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
          : "=r"(both)
          : "r"(words.at[unit] >> 4 * j), "r"(kBias));  // a & b | c
      asm("sub.f16x2 %0, %0, %1;" : "+r"(both) : "r"(zero * 0x10001 + kBias));
      asm("mul.f16x2 %0, %0, %1;" : "+r"(both) : "r"(pack_pair<f16>(scale, scale)));
      return both;
    }
  }
};

/// The scales or the zero points of all the block's results, from byte `kStart` of shared memory.
template <class C, class T, int kStart>
struct BlockNumbers {
  using Layout = MatvecLayout<C>;
  static constexpr int kRowBytes = C::kBlocks * sizeof(T);
  /// Padding keeps eight rows in different banks.
  static constexpr int kRowPitch = kRowBytes % 32 == 0 ? kRowBytes + 16 : kRowBytes;
  static constexpr int kEnd = kStart + Layout::kColumns * kRowPitch;

  /// Its last piece may pass the end of the numbers, but not that of their aligned buffer.
  static DEV void fetch(const T* all, int first_n) {
    const char* from = reinterpret_cast<const char*>(all) + u64(first_n) * kRowBytes;
    NO_UNROLL
    for (u32 at = 16 * threadIdx.x; at < Layout::kColumns * kRowBytes; at += 16 * Layout::kThreads) {
      char* to = shared_memory + kStart + at + at / kRowBytes * (kRowPitch - kRowBytes);
      const bool exists = C::kN % Layout::kColumns == 0 || at < u64(C::kN - first_n) * kRowBytes;
      copy_async<16>(to, exists ? from + at : from, exists);
    }
  }

  static DEV T at(u32 column, u32 block) {
    return reinterpret_cast<T*>(shared_memory + kStart + column * kRowPitch)[block];
  }
};

/// Each thread has a ring of kDepth steps to itself, so only the scales need a barrier.
template <class C>
struct WeightStream {
  using Layout = MatvecLayout<C>;
  using Scales = BlockNumbers<C, typename C::Scale, Layout::kRingBytes>;
  using Zeros = BlockNumbers<C, u8, Scales::kEnd>;
  static constexpr bool kIsPacked = C::kBits < 16;
  /// Of shared memory.
  static constexpr int kBytes = !kIsPacked ? Layout::kRingBytes : C::kHasZeros ? Zeros::kEnd : Scales::kEnd;

  const C& p;
  const int first_n, first_step = threadIdx.x / 32 % C::kSplit;
  const u32 column = threadIdx.x / 32 / C::kSplit * 16 + threadIdx.x % 32 / 4;

  DEV WeightStream(const C& params, int block_n) : p(params), first_n(block_n) {
    if constexpr (kIsPacked) Scales::fetch(p.scales(), first_n);
    if constexpr (C::kHasZeros) Zeros::fetch(p.zeros(), first_n);
    commit_copies();
    UNROLL
    for (int slot = 0; slot < C::kDepth; ++slot) fetch(slot, first_step + slot * C::kSplit);
  }

  static DEV u32* place(int slot, int half) {
    return reinterpret_cast<u32*>(shared_memory + ((2 * slot + half) * Layout::kThreads + threadIdx.x) * 16);
  }

  DEV void fetch(int slot, int step) const {
    const u32 chunk = 4 * step + threadIdx.x % 4;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 n = min(first_n + int(column) + 8 * half, C::kN - 1);
      if (chunk < Layout::kChunks) copy_async<16>(place(slot, half), p.matrix() + C::chunk_offset(n, chunk), true);
    }
    commit_copies();
  }

  DEV Chunk<C> take(int slot, int step, int half) const {
    const u32 chunk = 4 * step + threadIdx.x % 4;
    if (Layout::kChunks % 4 != 0 && chunk >= Layout::kChunks) return {};
    Chunk<C> taken = {load_raw<4>(place(slot, half))};
    if constexpr (kIsPacked) {
      taken.scale = widen(Scales::at(column + 8 * half, chunk / (C::kBlock / Layout::kChunk)));
      taken.zero =
          C::kHasZeros ? Zeros::at(column + 8 * half, chunk / (C::kBlock / Layout::kChunk)) : 1 << C::kBits - 1;
    }
    return taken;
  }

  /// A barrier must follow.
  DEV void wait_for_scales() const { wait_for_copies<C::kDepth>(); }

  template <class Sums>
  DEV void multiply(Sums& sums, int rows) const {
    NO_UNROLL
    for (int step = first_step, slot = 0; step < Layout::kSteps;
         step += C::kSplit, slot = slot + 1 == C::kDepth ? 0 : slot + 1) {
      wait_for_copies<C::kDepth - 1>();
      const Chunk<C> chunks[2] = {take(slot, step, 0), take(slot, step, 1)};
      sums.add(chunks, step, rows);
      fetch(slot, step + C::kDepth * C::kSplit);
    }
  }
};
