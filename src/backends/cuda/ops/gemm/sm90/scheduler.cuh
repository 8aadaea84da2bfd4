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

struct PoolAxis {
  int in, out, kernel, stride, pad;
};

/// For PoolStore: a block takes a run of the pool's lines, and makes the rows that their windows cover, in order.
template <class C>
struct StripScheduler : TileScheduler<C> {
  static constexpr int kRows = GemmTile<C>::kRows, kLineRows = C::kPoolX.in / C::kPixels;
  u32 first_line, end_line;
  int start;

  DEV StripScheduler(const ProductParameters& p) : TileScheduler<C>{p} {
    constexpr PoolAxis kY = C::kPoolY;
    const u32 lines = u32(p.rows) / (kY.in * kLineRows) * kY.out, each = lines / gridDim.x, rest = lines % gridDim.x;
    first_line = blockIdx.x * each + min(blockIdx.x, rest);
    end_line = first_line + each + (blockIdx.x < rest);
    start = first_row(first_line);
    this->tiles = (end_row(end_line - 1) - start + kRows - 1) / kRows;
  }

  /// The GEMM's row at which the line of this tap starts, or the nearest in the image.
  static DEV int row_of(u32 line, int tap) {
    constexpr PoolAxis kY = C::kPoolY;
    const int y = min(max(int(line % kY.out) * kY.stride - kY.pad + tap, 0), kY.in);
    return (line / kY.out * kY.in + y) * kLineRows;
  }
  static DEV int first_row(u32 line) { return row_of(line, 0); }
  static DEV int end_row(u32 line) {
    constexpr int kTaps = C::kPoolY.kernel;
    return row_of(line, kTaps);
  }
  DEV int2 origin(int round) const { return make_int2(0, start + round * kRows); }
};
