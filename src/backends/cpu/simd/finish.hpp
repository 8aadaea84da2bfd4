// A whole Head on a block of sums: what integer layers, byte results and ragged edges go through.
#pragma once

#include "backends/cpu/simd/moves.hpp"

namespace kiln::cpu {
namespace {

/// Up to two vectors of columns. With `Ragged`, it is one vector that holds only `count`.
template <int Vectors, bool Ragged>
struct Columns {
  Index first, count;

  KILN_INLINE Floats floats(const void* row, int v) const {
    const float* from = static_cast<const float*>(row) + first + v * kLanes;
    return Ragged ? load_first(from, count) : load(from);
  }
  KILN_INLINE Floats factors(const Factors& from, int v) const {
    return from.varies ? floats(from.values, v) : splat(*from.values);
  }

  template <class Byte>
  KILN_INLINE Floats bytes(const std::byte* row, int v) const {
    std::byte part[kLanes] = {};
    if (Ragged) __builtin_memcpy(part, row + first, count);
    Words wide;
    convert_vector<Byte, std::int32_t>(reinterpret_cast<std::byte*>(&wide), Ragged ? part : row + first + v * kLanes);
    return to_floats(wide);
  }

  /// Rounds and stores values that are no larger than a `Byte` holds. A NaN gives the lowest.
  template <class Byte>
  KILN_INLINE void store_bytes(std::byte* row, const Floats (&x)[Vectors]) const {
    std::byte part[2 * kLanes];
    std::byte* to = Vectors == 2 ? row + first : part;
    constexpr bool kSigned = Byte(-1) < 0;
#if defined(__AVX512F__)
    const __m512i pairs = _mm512_packs_epi32(_mm512_maskz_cvtps_epi32(kAllLanes, x[0]),
                                             _mm512_maskz_cvtps_epi32(kAllLanes, x[Vectors - 1]));
    const __m512i quads = kSigned ? _mm512_packs_epi16(pairs, pairs) : _mm512_packus_epi16(pairs, pairs);
    const Words order = {0, 4, 8, 12, 1, 5, 9, 13};
    const __m512i sorted = _mm512_maskz_permutexvar_epi32(kAllLanes, reinterpret_cast<__m512i>(order), quads);
    store(to, load<__m256i>(&sorted));
#elif defined(__AVX2__)
    const __m256i pairs = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[Vectors - 1]));
    const __m256i quads = kSigned ? _mm256_packs_epi16(pairs, pairs) : _mm256_packus_epi16(pairs, pairs);
    store(to, _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(quads, _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0))));
#elif defined(__aarch64__)
    const auto whole = [](Floats value) { return vcvtnq_s32_f32(vmaxnmq_f32(value, splat(kSigned ? -128 : 0))); };
    store(to, vmovn_s16(vmovn_high_s32(vmovn_s32(whole(x[0])), whole(x[Vectors - 1]))));
#else
    const Floats lowest = splat(kSigned ? -128 : 0);
    for (int v = 0; v < Vectors; ++v) {
      const Words whole = __builtin_convertvector(nearest(x[v] > lowest ? x[v] : lowest), Words);
      store(to + v * kLanes, __builtin_convertvector(whole, typename VectorOf<Byte, kLanes>::Type));
    }
#endif
    if (Vectors == 1) __builtin_memcpy(row + first, part, Ragged ? count : kLanes);
  }
};

#define KILN_EACH_SUM KILN_UNROLL for (int r = 0; r < Rows; ++r) KILN_UNROLL for (int v = 0; v < Vectors; ++v)

/// Scales to steps, and takes off what is too large. With `is_signed` a NaN becomes 0, and otherwise it stays.
template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void encode(Floats (&x)[Rows][Vectors], const Encoding& to, Columns<Vectors, Ragged> at) {
  const Floats scales[2] = {at.factors(to.scales, 0), at.factors(to.scales, Vectors - 1)};
  KILN_EACH_SUM x[r][v] *= scales[v];
  if (to.rounds_first) KILN_EACH_SUM x[r][v] = nearest(x[r][v]);
  if (to.zero != nullptr) KILN_EACH_SUM x[r][v] += *to.zero;
  if (to.is_signed) {
    KILN_EACH_SUM x[r][v] = from_bits(bits(at_most(x[r][v], splat(127))) & (x[r][v] == x[r][v]));  // NOLINT
  } else {
    KILN_EACH_SUM x[r][v] = at_most(x[r][v], splat(255));
  }
}

template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void decode(Floats (&x)[Rows][Vectors], const Encoding& from, Columns<Vectors, Ragged> at) {
  const Floats scales[2] = {at.factors(from.scales, 0), at.factors(from.scales, Vectors - 1)};
  if (from.zero != nullptr) KILN_EACH_SUM x[r][v] -= *from.zero;
  KILN_EACH_SUM x[r][v] *= scales[v];
}

/// Adds `rows`, each `stride` after the last.
template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void add_rows(Floats (&x)[Rows][Vectors], const float* rows, Index stride, Columns<Vectors, Ragged> at) {
  if (stride == 0) {
    const Floats same[2] = {at.floats(rows, 0), at.floats(rows, Vectors - 1)};
    KILN_EACH_SUM x[r][v] += same[v];
  } else {
    KILN_EACH_SUM x[r][v] += at.floats(rows + r * stride, v);
  }
}

template <class Byte, int Rows, int Vectors, bool Ragged>
KILN_INLINE void add_bytes(Floats (&x)[Rows][Vectors], const ByteTensor& bytes, Index row,
                           Columns<Vectors, Ragged> at) {
  const std::byte* first = bytes.data + row * bytes.stride;
  const Encoding& from = bytes.encoding;
  const Floats scales[2] = {at.factors(from.scales, 0), at.factors(from.scales, Vectors - 1)};
  if (from.zero != nullptr) {
    KILN_EACH_SUM x[r][v] += (at.template bytes<Byte>(first + r * bytes.stride, v) - *from.zero) * scales[v];
  } else {
    KILN_EACH_SUM x[r][v] += at.template bytes<Byte>(first + r * bytes.stride, v) * scales[v];
  }
}

template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void add_addends(Floats (&x)[Rows][Vectors], const Head& head, Index row, Columns<Vectors, Ragged> at) {
  if (head.addends[0] != nullptr) add_rows(x, head.addends[0] + row * head.strides[0], head.strides[0], at);
  if (head.addends[1] != nullptr) add_rows(x, head.addends[1] + row * head.strides[1], head.strides[1], at);
}

template <int Rows, int Vectors>
KILN_INLINE void clamp_rows(Floats (&x)[Rows][Vectors], const Head& head) {
  if (head.low != -kInfinity) KILN_EACH_SUM x[r][v] = at_least(x[r][v], splat(head.low));
  if (head.high != kInfinity) KILN_EACH_SUM x[r][v] = at_most(x[r][v], splat(head.high));
}

template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void store_rows(const Floats (&x)[Rows][Vectors], float* out, Index stride, Columns<Vectors, Ragged> at) {
  out += at.first;
  KILN_EACH_SUM Ragged ? store_first(out + r * stride, x[r][v], at.count)
                       : store(out + r * stride + v * kLanes, x[r][v]);
}

/// Several rows at a time, so that each of the head's options costs one branch for them all.
template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void finish_rows(Floats (&x)[Rows][Vectors], const Head& head, Index row, Columns<Vectors, Ragged> at,
                             float* out, Index out_stride) {
  if (head.offsets != nullptr) {
    const Words offsets[2] = {bits(at.floats(head.offsets, 0)), bits(at.floats(head.offsets, Vectors - 1))};
    KILN_EACH_SUM x[r][v] = from_bits(bits(x[r][v]) + offsets[v]);
  }
  if (head.scales.values != nullptr) {
    const Floats scales[2] = {at.factors(head.scales, 0), at.factors(head.scales, Vectors - 1)};
    KILN_EACH_SUM x[r][v] = to_floats(bits(x[r][v])) * scales[v];
  }
  add_addends(x, head, row, at);
  if (head.to_bytes.scales.values != nullptr) {
    encode(x, head.to_bytes, at);
    const Floats lowest = splat(head.to_bytes.is_signed ? -128 : 0);
    KILN_EACH_SUM x[r][v] = nearest(x[r][v] > lowest ? x[r][v] : lowest);
    decode(x, head.from_bytes, at);
  }
  if (const ByteTensor& residual = head.residual; residual.data != nullptr) {
    residual.encoding.is_signed ? add_bytes<std::int8_t>(x, residual, row, at)
                                : add_bytes<std::uint8_t>(x, residual, row, at);
  }
  clamp_rows(x, head);

  const ByteTensor& result = head.result;
  if (result.data == nullptr) return store_rows(x, out + row * out_stride, out_stride, at);
  encode(x, result.encoding, at);
  const Index stride = result.stride;
  std::byte* bytes = result.data + row * stride;
  if (result.encoding.is_signed) {
    KILN_UNROLL for (int r = 0; r < Rows; ++r) at.template store_bytes<std::int8_t>(bytes + r * stride, x[r]);
  } else {
    KILN_UNROLL for (int r = 0; r < Rows; ++r) at.template store_bytes<std::uint8_t>(bytes + r * stride, x[r]);
  }
}

template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void finish_rows(const Head& head, const Sums& sums, Columns<Vectors, Ragged> at, Index row) {
  Floats x[Rows][Vectors];
  const Columns<Vectors, Ragged> in_block = {at.first - sums.first_col, at.count};
  KILN_EACH_SUM x[r][v] = in_block.floats(sums.data + (row + r) * sums.stride, v);
  if (sums.kind == Sums::kWholeFloats) KILN_EACH_SUM x[r][v] = from_bits(__builtin_convertvector(x[r][v], Words));
  finish_rows(x, head, row, at, sums.out, sums.out_stride);
}

#undef KILN_EACH_SUM

/// A head is one long chain of operations, so it takes many rows at a time to keep the units busy.
template <int Vectors, bool Ragged>
KILN_INLINE void finish_columns(const Head& head, const Sums& sums, Columns<Vectors, Ragged> at) {
  constexpr int kMany = kLanes == 16 ? 7 : kLanes == 8 ? 6 : 3;
  Index row = 0;
  for (; row + kMany <= sums.rows; row += kMany) finish_rows<kMany>(head, sums, at, row);
  for (; row + 2 <= sums.rows; row += 2) finish_rows<2>(head, sums, at, row);
  if (row < sums.rows) finish_rows<1>(head, sums, at, row);
}

__attribute__((noinline)) inline void finish_sums(const Head& head, const Sums& sums) {
  Index col = sums.first_col;
  for (; col + 2 * kLanes <= sums.end_col; col += 2 * kLanes) finish_columns(head, sums, Columns<2, false>{col});
  for (; col + kLanes <= sums.end_col; col += kLanes) finish_columns(head, sums, Columns<1, false>{col});
  if (col < sums.end_col) finish_columns(head, sums, Columns<1, true>{col, sums.end_col - col});
}

}  // namespace
}  // namespace kiln::cpu
