// Copies and exact conversions between strided blocks.
#pragma once

#include "backends/cpu/simd/vector.hpp"

namespace kiln::cpu {
namespace {

template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Count)));
};

/// `marks` are the results of comparisons.
KILN_INLINE void refuse_marked_nan(Words marks) {
  const float any = across(from_bits(marks), [](Floats a, Floats b) { return from_bits(bits(a) | bits(b)); });
  if (__builtin_bit_cast(std::int32_t, any) != 0) refuse_rounded_nan();
}

/// Converts one vector's worth of the wider type. GCC 12 makes poor code of the generic form for bytes.
template <class From, class To>
KILN_INLINE void convert_vector(std::byte* to, const std::byte* from) {
  constexpr int kCount = kVectorBytes / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
  const auto x = load<typename VectorOf<From, kCount>::Type>(from);
#ifdef __AVX2__
  constexpr bool kSigned = From(-1) < From(0);
  if constexpr (sizeof(From) == 1 && sizeof(To) > 1) {
    const auto& bytes = *reinterpret_cast<const std::byte(*)[kCount]>(from);
    Words y;
    if constexpr (kSigned && sizeof(To) == 4) asm("vpmovsxbd %1, %0" : "=v"(y) : "m"(bytes));
    if constexpr (!kSigned && sizeof(To) == 4) asm("vpmovzxbd %1, %0" : "=v"(y) : "m"(bytes));
    if constexpr (kSigned && sizeof(To) == 2) asm("vpmovsxbw %1, %0" : "=v"(y) : "m"(bytes));
    if constexpr (!kSigned && sizeof(To) == 2) asm("vpmovzxbw %1, %0" : "=v"(y) : "m"(bytes));
    return store(to, y);
  }
#ifndef __AVX512F__
  if constexpr (sizeof(From) == 4 && sizeof(To) == 1) {
    const __m256i low_bytes = _mm256_shuffle_epi8(reinterpret_cast<__m256i>(x), _mm256_set1_epi32(0x0c080400));
    return _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes),
                                                                               _mm256_extracti128_si256(low_bytes, 1)));
  }
#endif
#endif
  store(to, __builtin_convertvector(x, typename VectorOf<To, kCount>::Type));
}

/// Calls `vector` for each `Count` neighbours where both sides have dense rows, and `scalar` for the rest.
template <class From, class To, int Count, class Vector, class Scalar>
KILN_INLINE void move_block(Slot out, Slot in, Index rows, Index cols, Vector vector, Scalar scalar) {
  constexpr Index kFrom = sizeof(From), kTo = sizeof(To);
  const bool dense = cols == 1 || (in.step == kFrom && out.step == kTo);
  if (dense && in.stride == cols * kFrom && out.stride == cols * kTo) {
    cols *= rows;
    rows = 1;
    in.step = kFrom;
    out.step = kTo;
  }
  for (; rows > 0; --rows, in.data += in.stride, out.data += out.stride) {
    if (dense && cols >= Count) {
      for (Index i = 0; i < cols - Count; i += Count) vector(out.data + i * kTo, in.data + i * kFrom);
      vector(out.data + (cols - Count) * kTo, in.data + (cols - Count) * kFrom);
    } else {
      for (Index i = 0; i < cols; ++i) store<To>(out.data + i * out.step, scalar(load<From>(in.data + i * in.step)));
    }
  }
}

template <class From, class To>
void convert(const Slot& out, const Slot& in, const Slot& /*b*/, const Slot& /*c*/, Index rows, Index cols) {
  move_block<From, To, kVectorBytes / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To))>(
      out, in, rows, cols, [](std::byte* to, const std::byte* from) { convert_vector<From, To>(to, from); },
      [](From x) { return static_cast<To>(x); });
}

template <class Byte>
KILN_INLINE Floats floats_of_bytes(const std::byte* from) {
  Words wide;
  convert_vector<Byte, std::int32_t>(reinterpret_cast<std::byte*>(&wide), from);
  return to_floats(wide);
}

template <class Byte>
void bytes_to_floats(const Slot& out, const Slot& in, const Slot& /*b*/, const Slot& /*c*/, Index rows, Index cols) {
  move_block<Byte, float, kLanes>(
      out, in, rows, cols, [](std::byte* to, const std::byte* from) { store(to, floats_of_bytes<Byte>(from)); },
      [](Byte x) { return static_cast<float>(x); });
}

inline void flip_sign(const Slot& out, const Slot& in, const Slot& /*b*/, const Slot& /*c*/, Index rows, Index cols) {
  using Bytes = VectorOf<std::uint8_t, 16>::Type;
  move_block<std::uint8_t, std::uint8_t, 16>(
      out, in, rows, cols, [](std::byte* to, const std::byte* from) { store(to, load<Bytes>(from) ^ 0x80); },
      [](std::uint8_t x) { return static_cast<std::uint8_t>(x ^ 0x80); });
}

/// Exact even where denormals are flushed: a subnormal half goes through an integer.
template <bool Brain>
KILN_INLINE Floats widen_half(Words x) {
  if (Brain) return from_bits(x << 16);
  const Words size = x & 0x7fff, rebiased = (size << 13) + (112 << 23);
  const Words normal = rebiased + ((size >= 0x7c00) & (112 << 23));
  return from_bits((size < 0x400 ? bits(to_floats(size) * 0x1p-24F) : normal) | (x & 0x8000) << 16);
}

template <bool Brain>
void widen_halves(const Slot& out, const Slot& in, const Slot& /*b*/, const Slot& /*c*/, Index rows, Index cols) {
  using Halves = VectorOf<std::uint16_t, kLanes>::Type;
  move_block<std::uint16_t, float, kLanes>(
      out, in, rows, cols,
      [](std::byte* to, const std::byte* from) {
        store(to, widen_half<Brain>(__builtin_convertvector(load<Halves>(from), Words)));
      },
      [](std::uint16_t x) { return widen_half<Brain>(Words{} + x)[0]; });
}

/// To the nearest, with ties to even. A NaN stays one.
KILN_INLINE Words nearest_bfloats(Floats x) {
  const auto whole = reinterpret_cast<UnsignedWords>(x);
  return reinterpret_cast<Words>((x == x ? whole + 0x7fff + (whole >> 16 & 1) : whole | 0x400000) >> 16);  // NOLINT
}

inline void round_to_bfloats(const Slot& out, const Slot& in, const Slot& /*b*/, const Slot& /*c*/, Index rows,
                             Index cols) {
  using Halves = VectorOf<std::uint16_t, kLanes>::Type;
  move_block<float, std::uint16_t, kLanes>(
      out, in, rows, cols,
      [](std::byte* to, const std::byte* from) {
        store(to, __builtin_convertvector(nearest_bfloats(load(from)), Halves));
      },
      [](float x) { return static_cast<std::uint16_t>(nearest_bfloats(splat(x))[0]); });
}

/// Turns four rows of four words into columns. With `Rows` of 3, the last row is the third again.
template <int Rows = 4>
KILN_INLINE void transpose_words(std::byte* to, Index to_stride, const std::byte* from, Index from_stride) {
  using Four = VectorOf<float, 4>::Type;
  const Four a = load<Four>(from), b = load<Four>(from + from_stride);
  const Four c = load<Four>(from + 2 * from_stride), d = load<Four>(from + (Rows - 1) * from_stride);
  const Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  const Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  store(to, Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
  store(to + to_stride, Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
  store(to + 2 * to_stride, Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
  store(to + 3 * to_stride, Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
}

/// Three planes to pixels, as a colour image needs. Each pixel's fourth word is overwritten by the next.
inline void interleave_three(Slot out, Slot in, Index pixels) {
  for (; pixels > 4; pixels -= 4, out.data += 48, in.data += 16) transpose_words<3>(out.data, 12, in.data, in.step);
  convert<std::int32_t, std::int32_t>(out, in, in, in, pixels, 3);
}

inline void move_words(const Slot& out, const Slot& in, const Slot& b, const Slot& c, Index rows, Index cols) {
  if (rows >= 4 && cols >= 4 && in.step == 4 && out.step != 4 && out.stride == 4) {
    return move_words({out.data, out.step, out.stride}, {in.data, in.step, in.stride}, b, c, cols, rows);
  }
  if (cols == 3 && in.stride == 4 && out.step == 4 && out.stride == 12) return interleave_three(out, in, rows);
  if (rows < 4 || cols < 4 || out.step != 4 || in.step == 4 || in.stride != 4) {
    return convert<std::int32_t, std::int32_t>(out, in, b, c, rows, cols);
  }
  const Slot to = out, from = in;
  for (Index first_row = 0; first_row < rows; first_row += 16) {
    for (Index col = 0; col < cols; col += 4) {
      for (Index row = first_row; row < smaller(rows, first_row + 16); row += 4) {
        const Index r = smaller(row, rows - 4), k = smaller(col, cols - 4);
        transpose_words(to.data + r * to.stride + 4 * k, to.stride, from.data + 4 * r + k * from.step, from.step);
      }
    }
  }
}

/// Fills one vector for each row with that row's word.
inline void splat_rows(const Slot& out, const Slot& in, const Slot& /*b*/, const Slot& /*c*/, Index rows, Index) {
  for (Index r = 0; r < rows; ++r) store(out.data + r * out.stride, Words{} + load<int>(in.data + r * in.stride));
}

}  // namespace
}  // namespace kiln::cpu
