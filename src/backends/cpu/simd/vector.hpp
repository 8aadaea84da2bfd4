// The widest vectors that this translation unit is compiled for. Everything in this folder has internal linkage and
// uses no library templates, so that no instruction set's code can stand in for another's.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "backends/cpu/simd/routines.hpp"

#define KILN_INLINE inline __attribute__((always_inline))
#define KILN_UNROLL _Pragma("GCC unroll 36")

namespace kiln::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kIsPortable = false;
#else
constexpr bool kIsPortable = true;  ///< Such a unit favours small code over speed.
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr int kVectorBytes = 4 * kLanes;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = std::int32_t __attribute__((vector_size(kVectorBytes)));
using UnsignedWords = std::uint32_t __attribute__((vector_size(kVectorBytes)));

template <class T = Floats>
KILN_INLINE T load(const void* from) {
  typedef T Unaligned __attribute__((aligned(1)));
  return *static_cast<const Unaligned*>(from);
}
template <class T>
KILN_INLINE void store(void* to, T value) {
  typedef T Unaligned __attribute__((aligned(1)));
  *static_cast<Unaligned*>(to) = value;
}

/// Copies fewer than twice `Most` elements, as two pieces that may overlap.
template <class T, int Most = kLanes / 2>
KILN_INLINE void copy_few(T* to, const T* from, Index count) {
  if (count >= Most) {
    __builtin_memcpy(to, from, Most * sizeof(T));
    __builtin_memcpy(to + count - Most, from + count - Most, Most * sizeof(T));
  } else if constexpr (Most > 1) {
    copy_few<T, Most / 2>(to, from, count);
  }
}

KILN_INLINE Floats splat(float value) { return value - Floats{}; }
KILN_INLINE Words bits(Floats value) { return reinterpret_cast<Words>(value); }
KILN_INLINE Floats from_bits(Words value) { return reinterpret_cast<Floats>(value); }
KILN_INLINE Floats to_floats(Words value) { return __builtin_convertvector(value, Floats); }
KILN_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }

KILN_INLINE Words lane_numbers() {
  static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}
KILN_INLINE Words first_lanes(Index count) { return lane_numbers() < static_cast<std::int32_t>(count); }

KILN_INLINE Floats permuted(Floats x, Words from) {
#ifdef __clang__
  Floats result = {};
  KILN_UNROLL for (int i = 0; i < kLanes; ++i) result[i] = x[from[i] & (kLanes - 1)];
  return result;
#else
  return __builtin_shuffle(x, from);
#endif
}

// `at_least` and `at_most` pass on a NaN in `x`. `load_first` gives zero in the other lanes.
#if defined(__AVX512F__)
// The masked forms avoid a false warning about GCC 12's own header.
constexpr __mmask16 kAllLanes = 0xffff;
KILN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KILN_INLINE Floats at_least(Floats x, Floats low) { return _mm512_maskz_max_ps(kAllLanes, low, x); }
KILN_INLINE Floats at_most(Floats x, Floats high) { return _mm512_maskz_min_ps(kAllLanes, high, x); }
KILN_INLINE Floats square_root(Floats x) { return _mm512_maskz_sqrt_ps(kAllLanes, x); }
KILN_INLINE Floats nearest(Floats x) { return _mm512_maskz_roundscale_ps(kAllLanes, x, 8); }
KILN_INLINE Floats load_first(const float* from, Index count) { return _mm512_maskz_loadu_ps((1U << count) - 1, from); }
KILN_INLINE void store_first(float* to, Floats x, Index count) { _mm512_mask_storeu_ps(to, (1U << count) - 1, x); }
/// Replaces the bytes at `places` with those of the 16 at `from` that `picks` names.
KILN_INLINE Words with_bytes(Words x, std::uint64_t places, const std::byte* from, Words picks) {
  const __m512i source = _mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(from));
  return reinterpret_cast<Words>(
      _mm512_mask_shuffle_epi8(reinterpret_cast<__m512i>(x), places, source, reinterpret_cast<__m512i>(picks)));
}
/// Assembly keeps VNNI out of the unit's other code.
KILN_INLINE Words add_byte_products(Words sums, Words unsigned_bytes, Words signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}
#elif defined(__AVX2__)
KILN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KILN_INLINE Floats at_least(Floats x, Floats low) { return _mm256_max_ps(low, x); }
KILN_INLINE Floats at_most(Floats x, Floats high) { return _mm256_min_ps(high, x); }
KILN_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
KILN_INLINE Floats nearest(Floats x) { return _mm256_round_ps(x, 8); }
KILN_INLINE Floats load_first(const float* from, Index count) {
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(first_lanes(count)));
}
KILN_INLINE void store_first(float* to, Floats x, Index count) {
  if (count >= kLanes) return store(to, x);
  // AMD's cores take many times as long for a masked store.
  copy_few(to, reinterpret_cast<const float*>(&x), count);
}
#elif defined(__aarch64__)
KILN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
KILN_INLINE Floats at_least(Floats x, Floats low) { return low > x ? low : x; }
KILN_INLINE Floats at_most(Floats x, Floats high) { return high < x ? high : x; }
KILN_INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
KILN_INLINE Floats nearest(Floats x) { return vrndnq_f32(x); }
#else
KILN_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
KILN_INLINE Floats at_least(Floats x, Floats low) { return low > x ? low : x; }
KILN_INLINE Floats at_most(Floats x, Floats high) { return high < x ? high : x; }
KILN_INLINE Floats square_root(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
KILN_INLINE Floats nearest(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_rintf(x[i]);
  return x;
}
#endif
#ifndef __AVX2__
inline Floats load_first(const float* from, Index count) {
  Floats x = {};
  for (Index i = 0; i < count; ++i) x[i] = from[i];
  return x;
}
inline void store_first(float* to, Floats x, Index count) {
  for (Index i = 0; i < count; ++i) to[i] = x[i];
}
#endif

#ifdef __aarch64__
/// Adds the products of four signed bytes with those of word `Lane` of `b`. Assembly keeps the dot-product extension
/// out of the unit's other code.
template <int Lane>
KILN_INLINE Words add_signed_quads(Words sums, Words a, Words b) {
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_laneq_s32(sums, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b), Lane);
#else
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(a), "w"(b), "n"(Lane));
  return sums;
#endif
}
#endif

/// Fewer than `kLanes`, to or from a buffer of that size.
#ifdef __AVX512F__
KILN_INLINE void load_few_bytes(std::byte* to, const std::byte* from, Index count) {
  store(to, _mm_maskz_loadu_epi8(static_cast<__mmask16>((1U << count) - 1), from));
}
KILN_INLINE void store_few_bytes(std::byte* to, const std::byte* from, Index count) {
  _mm_mask_storeu_epi8(to, static_cast<__mmask16>((1U << count) - 1), load<__m128i>(from));
}
#else
KILN_INLINE void load_few_bytes(std::byte* to, const std::byte* from, Index count) { copy_few(to, from, count); }
KILN_INLINE void store_few_bytes(std::byte* to, const std::byte* from, Index count) { copy_few(to, from, count); }
#endif

/// Both pass on a NaN in either operand.
KILN_INLINE Floats maximum(Floats a, Floats b) { return from_bits(bits(at_least(a, b)) | (b != b)); }  // NOLINT
KILN_INLINE Floats minimum(Floats a, Floats b) { return from_bits(bits(at_most(a, b)) | (b != b)); }   // NOLINT

/// Combines all the lanes, pairwise.
template <class Combine>
KILN_INLINE float across(Floats x, Combine combine) {
  KILN_UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Floats other = {};
    KILN_UNROLL for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ distance];
    x = combine(x, other);
  }
  return x[0];
}
KILN_INLINE float total(Floats x) {
  return across(x, [](Floats a, Floats b) { return a + b; });
}

/// The float part of a Head, on one whole vector.
KILN_INLINE Floats apply_head(const Head& head, Floats x, Index row, Index col) {
  if (head.addends[0] != nullptr) x += load(head.addends[0] + row * head.strides[0] + col);
  if (head.addends[1] != nullptr) x += load(head.addends[1] + row * head.strides[1] + col);
  return at_most(at_least(x, splat(head.low)), splat(head.high));
}

}  // namespace
}  // namespace kiln::cpu
