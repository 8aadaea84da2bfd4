// Replaces bytes by their entries in a table of 256.
#pragma once

#include "backends/cpu/simd/vector.hpp"

namespace kiln::cpu {
namespace {

#if defined(__AVX2__)
/// A byte shuffle picks from 16 entries, and gives 0 for a negative index. So each part of the table is kept as its
/// difference from the one before, and an index collects differences until counting down has made it negative.
class VectorTable {
 public:
  using Codes = __m256i;

  explicit VectorTable(const std::uint8_t* table) {
    for (int part = 0; part < 16; ++part, table += 16) {
      const __m128i before = part % 8 == 0 ? _mm_setzero_si128() : load<__m128i>(table - 16);
      differences_[part] = _mm256_broadcastsi128_si256(load<__m128i>(table) ^ before);
    }
  }
  KILN_INLINE Codes operator[](Codes codes) const {
    return in_half(differences_, codes) | in_half(differences_ + 8, codes ^ _mm256_set1_epi8(-128));
  }

 private:
  static KILN_INLINE Codes in_half(const Codes* differences, Codes codes) {
    Codes entries = _mm256_shuffle_epi8(differences[0], codes);
    KILN_UNROLL for (int part = 1; part < 8; ++part) {
      codes = _mm256_subs_epi8(codes, _mm256_set1_epi8(16));
      entries ^= _mm256_shuffle_epi8(differences[part], codes);
    }
    return entries;
  }

  Codes differences_[16];
};
#elif defined(__aarch64__)
/// One instruction picks from 64 entries, and gives 0 for an index beyond them.
class VectorTable {
 public:
  using Codes = uint8x16_t;

  explicit VectorTable(const std::uint8_t* table) {
    KILN_UNROLL for (int part = 0; part < 4; ++part) parts_[part] = vld1q_u8_x4(table + 64 * part);
  }
  KILN_INLINE Codes operator[](Codes codes) const {
    Codes entries = {};
    KILN_UNROLL for (int part = 0; part < 4; ++part, codes -= 64) entries |= vqtbl4q_u8(parts_[part], codes);
    return entries;
  }

 private:
  uint8x16x4_t parts_[4];
};
#else
class VectorTable {
 public:
  using Codes = std::uint8_t;

  explicit VectorTable(const std::uint8_t* table) : table_(table) {}
  KILN_INLINE Codes operator[](Codes code) const { return table_[code]; }

 private:
  const std::uint8_t* table_;
};
#endif

inline void look_up(const std::uint8_t* table, Slot out, Slot in, Index rows, Index cols) {
  using Codes = VectorTable::Codes;
  constexpr Index kWidth = sizeof(Codes);
  const VectorTable entries(table);
  for (; rows > 0; --rows, in.data += in.stride, out.data += out.stride) {
    Index col = 0;
    for (; col + kWidth <= cols; col += kWidth) store(out.data + col, entries[load<Codes>(in.data + col)]);
    for (; col < cols; ++col) store(out.data + col, table[load<std::uint8_t>(in.data + col)]);
  }
}

}  // namespace
}  // namespace kiln::cpu
