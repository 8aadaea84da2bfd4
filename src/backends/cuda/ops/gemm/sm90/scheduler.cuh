#pragma once

#include "ops/gemm/sm90/tile.cuh"

/// Which tiles a block makes, and which of their K steps.
template <class C>
struct TileScheduler {
  using Tile = GemmTile<C>;

  const ProductParameters& p;
  int rank = blockIdx.x % C::kSplit;  ///< In its cluster.
  int first_tile = blockIdx.x / C::kSplit;
  int tiles = C::kStaged ? (p.tiles - first_tile + gridDim.x - 1) / gridDim.x : 1;
  int first_step = rank * p.steps / C::kSplit;
  int steps = (rank + 1) * p.steps / C::kSplit - first_step;

  /// {packed column, row} of the block's `round`th tile.
  DEV int2 origin(int round) const {
    u32 tile = first_tile + round * gridDim.x;
    if (p.reverse) tile = p.tiles - 1 - tile;
    const u32 down = tile / p.tiles_across, matrix_tiles = (p.width + Tile::kRows - 1) / Tile::kRows;
    const int row =
        C::kBatched ? down / matrix_tiles * p.width + down % matrix_tiles * Tile::kRows : down * Tile::kRows;
    return make_int2(tile % p.tiles_across * C::kColumns, row);
  }
  /// Rows of a tile from here on are not its to store.
  DEV int end_row(int2 at) const { return C::kBatched ? (u32(at.y) / p.width + 1) * p.width : p.rows; }
  DEV const char* weights(int step, int column) const {
    return p.weights + (u64(step) * p.packed_columns + column) * C::kStepBytes;
  }
  DEV int weight_bytes(int column) const { return min(C::kColumns, p.packed_columns - column) * C::kStepBytes; }
};
