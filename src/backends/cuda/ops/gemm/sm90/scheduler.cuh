#pragma once

#include "ops/gemm/sm90/tile.cuh"

/// Which tiles a block makes, and which of their K steps.
template <class C>
struct TileScheduler {
  using Tile = GemmTile<C>;

  const ProductParameters& p;
  int rank = blockIdx.x % (C::kSplit * C::kPair);  ///< In its cluster.
  int rows = C::kSkipsRows ? p.rows - read_skipped_rows(p.skipped_rows) * p.token_rows : p.rows;
  /// A pair's two tiles count as one.
  u32 all_tiles =
      C::kSkipsRows ? (u32(rows) - 1 + Tile::kRows * C::kPair) / (Tile::kRows * C::kPair) * p.tiles_across : p.tiles;
  u32 first_tile = blockIdx.x / (C::kSplit * C::kPair), stride = gridDim.x / C::kPair;
  int tiles = C::kStaged ? (all_tiles + stride - 1 - first_tile) / stride : 1;
  int first_step = rank % C::kSplit * p.steps / C::kSplit;
  int steps = (rank % C::kSplit + 1) * p.steps / C::kSplit - first_step;

  DEV bool is_idle() const { return C::kSkipsRows && first_tile >= all_tiles; }

  /// {packed column, row} of the block's `round`th tile.
  DEV int2 origin(int round) const {
    u32 tile = first_tile + round * stride;
    if (p.reverse) tile = all_tiles - 1 - tile;
    if constexpr (C::kPair > 1) {
      const u32 band_tiles = all_tiles / p.tiles_across * p.band, before = tile / band_tiles * p.band;
      const u32 across = min(p.band, p.tiles_across - before), within = tile % band_tiles;
      return make_int2((before + within % across) * C::kColumns, (within / across * C::kPair + rank) * Tile::kRows);
    }
    const u32 down = tile / p.tiles_across, matrix_tiles = (p.width + Tile::kRows - 1) / Tile::kRows;
    const int row =
        C::kBatched ? down / matrix_tiles * p.width + down % matrix_tiles * Tile::kRows : down * Tile::kRows;
    return make_int2(tile % p.tiles_across * C::kColumns, row);
  }
  /// The output's row that is row `own` of a tile.
  DEV int row(int2 at, int own) const { return at.y + own; }
  /// Rows of a tile from here on are not its to store.
  DEV int end_row(int2 at) const { return C::kBatched ? (u32(at.y) / p.width + 1) * p.width : rows; }
  /// Between shared memory and a tensor of the output's shape: the box of a tile that starts at `column`.
  DEV void load_box(u32 to, const TensorMap& map, int2 at, int column, u32 barrier) const {
    load_tile(to, map, at.x + column, at.y, barrier);
  }
  DEV void store_box(const TensorMap& map, int2 at, int column, u32 from) const {
    store_tile(map, at.x + column, at.y, from);
  }
  DEV const char* weights(int step, int column) const {
    return p.weights + (u64(step) * p.packed_columns + column) * C::kStepBytes;
  }
  DEV int weight_bytes(int column) const { return min(C::kColumns, p.packed_columns - column) * C::kStepBytes; }
};

/// For PatchLoop: a tile is a rectangle of one image, and the row of its origin only counts the tiles before it.
template <class C>
struct PatchScheduler : TileScheduler<C> {
  using TileScheduler<C>::p;
  static constexpr u32 kRows = GemmTile<C>::kRows, kLines = kRows / kPatchWidth;

  DEV PatchScheduler(const ProductParameters& p) : TileScheduler<C>{p} {}

  /// {x, y, image} of a tile's first pixel.
  DEV int3 corner(int2 at) const {
    const u32 across = (p.width + kPatchWidth - 1) / kPatchWidth, down = (p.height + kLines - 1) / kLines;
    const u32 index = at.y / kRows, strip = index / across;
    return make_int3(index % across * kPatchWidth, strip % down * kLines, strip / down);
  }
  DEV int row(int2 at, int own) const {
    const int3 first = corner(at);
    const int x = first.x + own % kPatchWidth, y = first.y + own / kPatchWidth;
    return x < p.width && y < p.height ? (first.z * p.height + y) * p.width + x : p.rows;
  }
  DEV void load_box(u32 to, const TensorMap& map, int2 at, int column, u32 barrier) const {
    const int3 first = corner(at);
    load_batch_tile(to, map, at.x + column, first.x, first.y, first.z, barrier);
  }
  DEV void store_box(const TensorMap& map, int2 at, int column, u32 from) const {
    store_image_tile(map, at.x + column, corner(at), from);
  }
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
