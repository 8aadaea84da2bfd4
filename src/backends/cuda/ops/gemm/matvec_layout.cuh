// How matvec.cuh divides its work.
#pragma once

#include "device/mma.cuh"
#include "device/prelude.cuh"

template <class C>
struct MatvecLayout {
  static constexpr int kWarps = C::kTiles * C::kSplit, kThreads = 32 * kWarps, kColumns = 16 * C::kTiles;
  /// A chunk is 16 bytes of one result's weights.
  static constexpr int kChunk = 128 / C::kBits, kChunks = C::kK / kChunk, kSteps = divide_up(kChunks, 4);
  static constexpr int kRingBytes = C::kDepth * kThreads * 32;
  /// A unit is 16 bytes of a row. This many meet one chunk of weights.
  static constexpr int kUnit = 16 / sizeof(typename C::A), kUnits = kChunk / kUnit;
  /// Whether a word's nibbles are decoded in pairs, which lie four apart.
  static constexpr bool kPairsNibbles = C::kBits == 4 && kSame<typename C::A, f16>;
  static_assert(kWarps >= C::kRows);
};
