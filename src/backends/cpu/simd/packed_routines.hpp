// The inner loops for weights that stay narrow in memory. As in routines.hpp, only plain data crosses this header.
#pragma once

#include "backends/cpu/simd/routines.hpp"

namespace kiln::cpu {

enum class Codes { kNibbles, kBytes, kHalves, kBFloats };
/// How scales or zero points are stored.
enum class Stored { kNot, kBytes, kHalves, kBFloats, kFloats };

/// A panel has two vectors of columns, and is a run of blocks. A block holds a scale and a zero point for each column,
/// and then its codes: integers as [32-bit word, column], and 16-bit floats, which have neither, as [element, column].
struct PackedLayout {
  Codes codes;
  Stored scales, zeros;
  int zero;  ///< Of every block, where none are stored.
  Index depth, block;
  Index zeros_offset, codes_offset, block_bytes, panel_bytes;
};

constexpr int kRoundedGroup = 32;
/// Nibbles that are widened to bytes have this zero point, so that none is negative.
constexpr int kWidenedZero = 15;

/// Neighbours in a row of the left operand, rounded to bytes.
struct RoundedGroup {
  std::int8_t codes[kRoundedGroup];
  float scale;
  std::int32_t sum;
  std::int32_t start;  ///< What a sum of products starts from, for weights with one zero point.
};

struct RowRounding {
  Index depth;
  int zero;          ///< The weights'.
  bool for_nibbles;  ///< Of each eight elements the even ones then come first, as the low halves of four bytes do.
};

/// A few rows times whole panels.
struct PackedStrip {
  const PackedLayout* layout;
  const std::byte* panels;
  Index panel_count;
  const float* rows[kMaxStripRows];
  const RoundedGroup* groups;  ///< [group, row], in place of `rows`.
  float* out;
  Index out_stride;
  /// What is needed next: fetched into the cache on the way, `ahead_step` bytes for each block.
  const std::byte* ahead;
  Index ahead_step;
};
using PackedMultiply = void (*)(const PackedStrip& strip);

struct PackedRoutines {
  int float_rows, rounded_rows;  ///< The most in a strip.
  PackedMultiply (*multiply_floats)(Codes codes, int rows);
  /// For blocks of whole groups, and zero points that are codes.
  PackedMultiply (*multiply_rounded)(Codes codes, int rows, bool dots);
  /// Its groups lie `stride` apart.
  void (*round_row)(const RowRounding& rounding, const float* row, RoundedGroup* groups, Index stride);
  /// To a panel of `Word::kFloat`.
  void (*widen_to_floats)(const PackedLayout& layout, const std::byte* panel, std::byte* out);
  /// From nibbles to a panel of bytes with float scales and the zero point `kWidenedZero`, in the order of nibbles.
  void (*widen_to_bytes)(const PackedLayout& layout, const std::byte* panel, std::byte* out);
};

extern const PackedRoutines portable_packed_routines, avx2_packed_routines, avx512_packed_routines;

}  // namespace kiln::cpu
