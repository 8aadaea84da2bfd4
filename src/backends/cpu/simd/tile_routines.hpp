// The inner loops of products on AMX, and of BF16 products on AVX-512. As in routines.hpp, only plain data crosses.
#pragma once

#include "backends/cpu/simd/routines.hpp"

namespace kiln::cpu {

/// One step adds the products of 32 rows and 32 columns, over 16 words of each.
constexpr Index kTileSide = 32, kStepWords = 16;
constexpr Index kStepRowBytes = 4 * kStepWords, kStepPanelBytes = kTileSide * kStepRowBytes;

/// What the operands' words hold.
enum class TileKind {
  kUnsignedBytes,  ///< Four bytes, which are signed on the right.
  kSignedBytes,
  kBFloats,        ///< Two BF16.
  kVectorBFloats,  ///< The same, without AMX.
  kTwoParts,       ///< A float's leading 16 bits, as the sum of two BF16. Each step comes once for each part.
  kThreeParts,     ///< All its 24 bits.
};

/// Some lanes of one vector of a row: those of `lanes`, as they would lie in a vector at `offset` bytes.
struct Piece {
  Index offset;
  std::uint16_t lanes;
  bool ends_vector;
};

/// Rows to bring into whole steps, one after the other. Lanes that no piece covers are zero.
struct TileRows {
  const std::byte* const* rows;
  Index count;
  const Piece* pieces;
  Index steps;
  std::byte* out;
  Index out_stride;
};

/// Memory to fetch into the cache: `count` runs of `bytes`, which start `stride` apart.
struct Runs {
  const std::byte* first;
  Index bytes, stride, count;
};

/// Evenly spaced rows, as many as a tile register is high.
struct Span {
  const std::byte* a;
  Index row;    ///< The output's row for the first.
  Index fresh;  ///< The first that is not also in the span before.
};

/// Spans of rows times a few panels, over some of the steps of their sums.
struct TileBlock {
  const Span* spans;
  const Index* offsets;  ///< Where each step lies in a row, as [part, word].
  const std::byte* b;    ///< [panel, step, part, word, column]
  Index span_count, height, a_stride, b_stride, cols, steps;
  /// [panel, pair of spans, row, column]: what the sums start from unless `is_first`, and their place unless `is_last`.
  float* partial;
  bool is_first, is_last;
  Head head;
  float* out;
  Index out_stride;
  Runs ahead;
};

struct TileRoutines {
  void (*gather_words)(const TileRows& rows);
  /// Null for bytes.
  void (*gather_floats)(const TileRows& rows);
  /// From the first `depth` rows of a panel of floats to whole steps of parts. Null if the panels are read as they are.
  void (*split)(const std::byte* panel, Index depth, std::byte* out);
  void (*multiply)(const TileBlock& block);
};

/// Only for a processor that has the kind's instructions.
TileRoutines tile_routines(TileKind kind);

/// A thread multiplies on AMX only between these two. Once released, the tiles cost a context switch nothing.
void claim_tiles(Index height);
void release_tiles();

}  // namespace kiln::cpu
