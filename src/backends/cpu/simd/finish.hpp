// A whole Head on a block of sums: what integer layers, byte results and ragged edges go through.
#pragma once

#include "backends/cpu/simd/moves.hpp"

namespace kiln::cpu {
namespace {

/// Rounds four vectors, of values no larger than a `Byte` holds, to one of bytes. A NaN gives the lowest.
template <class Byte>
KILN_INLINE Words packed_bytes(const Floats (&x)[4]) {
  constexpr bool kSigned = Byte(-1) < 0;
#ifdef __AVX2__
#ifdef __AVX512F__
  const auto whole = [&](int i) { return _mm512_maskz_cvtps_epi32(kAllLanes, x[i]); };
  const __m512i first = _mm512_packs_epi32(whole(0), whole(1)), second = _mm512_packs_epi32(whole(2), whole(3));
  const __m512i quads = kSigned ? _mm512_packs_epi16(first, second) : _mm512_packus_epi16(first, second);
#else
  const auto whole = [&](int i) { return _mm256_cvtps_epi32(x[i]); };
  const __m256i first = _mm256_packs_epi32(whole(0), whole(1)), second = _mm256_packs_epi32(whole(2), whole(3));
  const __m256i quads = kSigned ? _mm256_packs_epi16(first, second) : _mm256_packus_epi16(first, second);
#endif
  // Each 128 bits now hold one word from each of the four.
  constexpr int kParts = kLanes / 4;
  return bits(permuted(reinterpret_cast<Floats>(quads), lane_numbers() % kParts * 4 + lane_numbers() / kParts));
#elif defined(__aarch64__)
  const auto whole = [&](int i) { return vcvtnq_s32_f32(vmaxnmq_f32(x[i], splat(kSigned ? -128 : 0))); };
  const auto halves = [&](int i) { return vmovn_high_s32(vmovn_s32(whole(i)), whole(i + 1)); };
  return vreinterpretq_s32_s8(vmovn_high_s16(vmovn_s16(halves(0)), halves(2)));
#else
  const Floats lowest = splat(kSigned ? -128 : 0);
  Words result = {};
  for (int i = 0; i < 4; ++i) {
    const Words whole = __builtin_convertvector(nearest(x[i] > lowest ? x[i] : lowest), Words);
    result[i] = __builtin_bit_cast(std::int32_t, __builtin_convertvector(whole, typename VectorOf<Byte, kLanes>::Type));
  }
  return result;
#endif
}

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
    if (Ragged) load_few_bytes(part, row + first, count);
    return floats_of_bytes<Byte>(Ragged ? part : row + first + v * kLanes);
  }
};

#define KILN_EACH_SUM KILN_UNROLL for (int r = 0; r < Rows; ++r) KILN_UNROLL for (int v = 0; v < Vectors; ++v)

template <int Rows, int Vectors>
KILN_INLINE void check_for_nan(const Floats (&x)[Rows][Vectors], const Head& head) {
  if (!head.refuses_nan) return;
  Words marks = {};
  KILN_EACH_SUM marks |= x[r][v] != x[r][v];  // NOLINT
  refuse_marked_nan(marks);
}

/// Scales to steps, and takes off what is too large. With `is_signed` a NaN becomes 0, and otherwise it stays.
template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void encode(Floats (&x)[Rows][Vectors], const Encoding& to, Columns<Vectors, Ragged> at) {
  const Floats scales[2] = {at.factors(to.scales, 0), at.factors(to.scales, Vectors - 1)};
  KILN_EACH_SUM x[r][v] *= scales[v];
  if (to.rounds_first) KILN_EACH_SUM x[r][v] = nearest(x[r][v]);
  if (to.zero != nullptr) KILN_EACH_SUM x[r][v] += *to.zero;
  KILN_EACH_SUM x[r][v] = at_most(x[r][v], splat(to.is_signed ? 127 : 255));
  if (to.is_signed) KILN_EACH_SUM x[r][v] = from_bits(bits(x[r][v]) & (x[r][v] == x[r][v]));  // NOLINT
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

template <class Byte, int Rows, int Vectors, bool Ragged>
KILN_INLINE void store_bytes(const Floats (&x)[Rows][Vectors], std::byte* out, Index stride,
                             Columns<Vectors, Ragged> at) {
  constexpr int kRowBytes = Vectors * kLanes, kPackedRows = 4 / Vectors;
  out += at.first;
  KILN_UNROLL for (int first = 0; first < Rows; first += kPackedRows) {
    Floats four[4];
    KILN_UNROLL for (int i = 0; i < 4; ++i) four[i] = x[smaller(first + i / Vectors, Rows - 1)][i % Vectors];
    const Words packed = packed_bytes<Byte>(four);
    KILN_UNROLL for (int r = 0; r < kPackedRows; ++r, out += stride) {
      if (first + r >= Rows) break;
      const std::byte* row = reinterpret_cast<const std::byte*>(&packed) + r * kRowBytes;
      Ragged ? store_few_bytes(out, row, at.count) : store(out, load<typename VectorOf<Byte, kRowBytes>::Type>(row));
    }
  }
}

/// Positive scales keep the order of values, so the upper bound can follow them, and saturation is the lower one.
template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void finish_plainly(Floats (&x)[Rows][Vectors], const Head& head, Index row, Columns<Vectors, Ragged> at) {
  check_for_nan(x, head);
  KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Floats bias = at.floats(head.addends[0], v), inverse = at.factors(head.result.encoding.scales, v);
    const Floats top = at_most(inverse * head.high, splat(255));
    KILN_UNROLL for (int r = 0; r < Rows; ++r) x[r][v] = at_most((x[r][v] + bias) * inverse, top);
  }
  store_bytes<std::uint8_t>(x, head.result.data + row * head.result.stride, head.result.stride, at);
}

/// Several rows at a time, so that each of the head's options costs one branch for them all.
template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void finish_rows(Floats (&x)[Rows][Vectors], const Head& head, Index row, Columns<Vectors, Ragged> at,
                             float* out, Index out_stride, Sums::Kind kind = Sums::kAsTheyAre) {
  if (kind == Sums::kWholeFloats && (head.offsets != nullptr || head.scales.values == nullptr)) {
    KILN_EACH_SUM x[r][v] = from_bits(__builtin_convertvector(x[r][v], Words));
    kind = Sums::kAsTheyAre;
  }
  if (head.offsets != nullptr) {
    const Words offsets[2] = {bits(at.floats(head.offsets, 0)), bits(at.floats(head.offsets, Vectors - 1))};
    KILN_EACH_SUM x[r][v] = from_bits(bits(x[r][v]) + offsets[v]);
  }
  if (head.scales.values != nullptr) {
    const Floats scales[2] = {at.factors(head.scales, 0), at.factors(head.scales, Vectors - 1)};
    if (kind == Sums::kAsTheyAre) KILN_EACH_SUM x[r][v] = to_floats(bits(x[r][v]));
    KILN_EACH_SUM x[r][v] *= scales[v];
  }
  if (head.is_plain) return finish_plainly(x, head, row, at);
  add_addends(x, head, row, at);
  if (head.to_bytes.scales.values != nullptr) {
    check_for_nan(x, head);
    encode(x, head.to_bytes, at);
    const Floats lowest = splat(head.to_bytes.is_signed ? -128 : 0);
    KILN_EACH_SUM x[r][v] = nearest(x[r][v] > lowest ? x[r][v] : lowest);
    decode(x, head.from_bytes, at);
  }
  if (head.late_bias != nullptr) add_rows(x, head.late_bias, 0, at);
  if (const ByteTensor& residual = head.residual; residual.data != nullptr) {
    residual.encoding.is_signed ? add_bytes<std::int8_t>(x, residual, row, at)
                                : add_bytes<std::uint8_t>(x, residual, row, at);
  }
  clamp_rows(x, head);

  const ByteTensor& result = head.result;
  if (result.data == nullptr) return store_rows(x, out + row * out_stride, out_stride, at);
  check_for_nan(x, head);
  encode(x, result.encoding, at);
  std::byte* bytes = result.data + row * result.stride;
  result.encoding.is_signed ? store_bytes<std::int8_t>(x, bytes, result.stride, at)
                            : store_bytes<std::uint8_t>(x, bytes, result.stride, at);
}

template <int Rows, int Vectors, bool Ragged>
KILN_INLINE void finish_rows(const Head& head, const Sums& sums, Columns<Vectors, Ragged> at, Index row) {
  Floats x[Rows][Vectors];
  const Columns<Vectors, Ragged> in_block = {at.first - sums.first_col, at.count};
  KILN_EACH_SUM x[r][v] = in_block.floats(sums.data + (row + r) * sums.stride, v);
  finish_rows(x, head, row, at, sums.out, sums.out_stride, sums.kind);
}

#undef KILN_EACH_SUM

/// A head is one long chain of operations, so it takes many rows at a time to keep the units busy.
template <int Vectors, bool Ragged>
KILN_INLINE void finish_columns(const Head& head, const Sums& sums, Columns<Vectors, Ragged> at) {
  constexpr int kMany = kLanes == 16 ? 7 : kLanes == 8 ? 6 : 3;
  Index row = sums.first_row;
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
