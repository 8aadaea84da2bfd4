// AMX and AVX-512 BF16, in assembly, which keeps them out of the unit's other code.
#pragma once

#include "backends/cpu/simd/tile_routines.hpp"
#include "backends/cpu/simd/vector.hpp"

namespace kiln::cpu {
namespace {

constexpr int kTileRows = kTileSide / 2;

/// Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 columns.
KILN_INLINE void configure_tiles(Index height) {
  struct alignas(64) {
    std::uint8_t palette, reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  } shapes = {.palette = 1};
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = kStepRowBytes;
    shapes.rows[tile] = static_cast<std::uint8_t>(tile < 6 ? height : kStepWords);
  }
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}
KILN_INLINE void reset_tiles() { asm volatile("tilerelease"); }

template <int Tile>
KILN_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
}
template <int Tile>
KILN_INLINE void load_tile(const void* from, Index stride) {
  asm volatile("tileloadd (%0, %1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
}
/// For what should not stay in the first-level cache.
template <int Tile>
KILN_INLINE void stream_tile(const void* from, Index stride) {
  asm volatile("tileloaddt1 (%0, %1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
}
template <int Tile>
KILN_INLINE void store_tile(void* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0, %1)" ::"r"(to), "r"(stride), "n"(Tile) : "memory");
}

template <TileKind Kind, int Sums, int Left, int Right>
KILN_INLINE void add_tile_product() {
  if constexpr (Kind == TileKind::kUnsignedBytes) {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Left), "n"(Right));
  } else if constexpr (Kind == TileKind::kSignedBytes) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Left), "n"(Right));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Left), "n"(Right));
  }
}

KILN_INLINE Floats add_bfloat_products(Floats sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

/// Rounds to the nearest, and keeps the order.
KILN_INLINE Words to_bfloats(Floats first, Floats second) {
  Words both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

KILN_INLINE Floats from_bfloats(const std::byte* from) {
  return from_bits(reinterpret_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from))) << 16);
}

/// The upper halves of `low` and of `high`, as the two halves of each word.
KILN_INLINE Words upper_halves(Floats low, Floats high) {
  const __m512i from = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return reinterpret_cast<Words>(_mm512_mask_shuffle_epi8(reinterpret_cast<__m512i>(high), 0x3333333333333333,
                                                          reinterpret_cast<__m512i>(low), from));
}

/// The largest float in place of an infinity or a NaN.
KILN_INLINE Floats made_finite(Floats x) { return _mm512_maskz_range_ps(kAllLanes, x, splat(__FLT_MAX__), 2); }

KILN_INLINE Floats load_lanes(Floats others, std::uint16_t lanes, const std::byte* from) {
  return _mm512_mask_loadu_ps(others, lanes, from);
}

}  // namespace
}  // namespace kiln::cpu
