// How a product is cut into tiles of kTileM by kTileN. Slabs of 128 bytes of K pass through kStages buffers in shared
// memory, which later hold the tile's sums.
#pragma once

#include "device/mma.cuh"
#include "ops/gemm/product_geometry.cuh"

template <class C>
struct ProductTile {
  static constexpr int kThreads = C::kWarpsM * C::kWarpsN * 32;
  static constexpr int kWarpM = C::kTileM / C::kWarpsM, kWarpN = C::kTileN / C::kWarpsN;
  /// In elements.
  static constexpr int kChunk = 16 / sizeof(typename C::A), kSlab = 8 * kChunk;
  static constexpr int kRowsOfB = C::kBAlongN ? kSlab : C::kTileN;
  static constexpr int kStageBytes =
      (C::kTileM + (C::kBAlongN ? divide_up(C::kTileN, kSlab) * kSlab : C::kTileN)) * kPitch;
  static constexpr int kSumPitch = C::kTileN + 8;
};
