// Byte products on AMX's tile registers: 0 to 3 hold sums, 4 and 5 rows of the left operand, 6 and 7 weights.
#pragma once

#include "backends/cpu/simd/finish.hpp"

namespace kiln::cpu {
namespace {

#ifdef __AVX512F__
constexpr int kTileRows = kTileStripRows / 2, kTileRowBytes = 4 * kTileWords;
/// Between the rows of a panel, and of the sums of one.
constexpr Index kTilePanelStride = 2 * kTileRowBytes;

// Assembly keeps AMX out of the unit's other code.
template <int Tile>
KILN_INLINE void load_tile(const void* from, Index stride) {
  asm volatile("tileloadd (%0, %1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
}
/// Leaves the first-level cache to the rows, which every panel reads again.
template <int Tile>
KILN_INLINE void stream_tile(const void* from) {
  asm volatile("tileloaddt1 (%0, %1), %%tmm%c2" ::"r"(from), "r"(kTilePanelStride), "n"(Tile) : "memory");
}
template <int Tile>
KILN_INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0, %1)" ::"r"(to), "r"(kTilePanelStride), "n"(Tile) : "memory");
}
template <int Tile>
KILN_INLINE void start_sums(const std::int32_t* initial, Index col) {
  if (initial != nullptr) return load_tile<Tile>(initial + col + Tile % 2 * kLanes, 0);
  asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
}
template <int Tile>
KILN_INLINE void add_product() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Tile), "n"(4 + Tile / 2), "n"(6 + Tile % 2));
}

inline void claim_tiles() {
  struct alignas(64) Shapes {
    std::uint8_t palette, reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static constexpr Shapes kShapes = [] {
    Shapes shapes = {.palette = 1};
    for (int tile = 0; tile < 8; ++tile) shapes.row_bytes[tile] = kTileRowBytes, shapes.rows[tile] = kTileRows;
    return shapes;
  }();
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

inline void release_tiles() { asm volatile("tilerelease"); }

inline void gather_rows(const Strip& strip, Index rows, std::byte* to, Index stride) {
  const Index whole = 4 * (strip.run_words & ~Index{kLanes - 1}), rest = strip.run_words % kLanes;
  for (Index r = 0; r < rows; ++r) {
    std::byte* next = to + r * stride;
    for (Index run = 0; run < strip.run_count; ++run, next += 4 * strip.run_words) {
      const std::byte* from = strip.a[r] + strip.runs[run];
      for (Index at = 0; at < whole; at += kVectorBytes) store(next + at, load(from + at));
      if (rest != 0) store(next + whole, load_first(reinterpret_cast<const float*>(from + whole), rest));
    }
  }
}

/// Whole tiles are multiplied: stray rows give sums that nothing reads, and stray words meet weights of zero.
template <bool TwoTiles>
void multiply_tiles(const Strip& strip) {
  const Index words = strip.run_count * strip.run_words, stride = strip.a_stride;
  const std::byte *b = strip.b, *ahead = strip.ahead;
  alignas(64) float sums[kTileStripRows][2 * kLanes];
  const auto finish = [&](Index col) {
    finish_sums(strip.head, {Sums::kAsTheyAre, sums[0], 2 * kLanes, strip.rows, col,
                             smaller(strip.cols, col + 2 * kLanes), strip.out, strip.out_stride});
  };
  Index col = 0;
  for (; col < strip.cols; col += 2 * kLanes) {
    start_sums<0>(strip.initial, col), start_sums<1>(strip.initial, col);
    if (TwoTiles) start_sums<2>(strip.initial, col), start_sums<3>(strip.initial, col);
    for (Index word = 0; word < words; word += kTileWords, b += kTileWords * kTilePanelStride) {
      const std::byte* a = strip.a[0] + 4 * word;
      load_tile<4>(a, stride), stream_tile<6>(b), add_product<0>();
      stream_tile<7>(b + kTileRowBytes), add_product<1>();
      if (TwoTiles) load_tile<5>(a + kTileRows * stride, stride), add_product<2>(), add_product<3>();
      for (Index line = 0; line < strip.ahead_step; line += 64) __builtin_prefetch(ahead + line, 0, 2);
      ahead += strip.ahead_step;
    }
    // The vector units finish the last panel while the tiles still work on this one.
    if (col > 0) finish(col - 2 * kLanes);
    store_tile<0>(sums[0]), store_tile<1>(sums[0] + kLanes);
    if (TwoTiles) store_tile<2>(sums[kTileRows]), store_tile<3>(sums[kTileRows] + kLanes);
  }
  if (col > 0) finish(col - 2 * kLanes);
}

inline Multiply find_tile_multiply(int rows) { return rows > kTileRows ? multiply_tiles<true> : multiply_tiles<false>; }

constexpr TileRoutines kTileRoutines = {claim_tiles, release_tiles, gather_rows};
#else
inline Multiply find_tile_multiply(int /*rows*/) { return nullptr; }

constexpr TileRoutines kTileRoutines = {};
#endif

}  // namespace
}  // namespace kiln::cpu
