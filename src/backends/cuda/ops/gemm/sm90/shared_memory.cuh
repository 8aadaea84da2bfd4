#pragma once

#include "ops/gemm/sm90/tile.cuh"

extern __shared__ __align__(1024) char shared[];

/// A block's shared memory, as Tile::shared_bytes counts it on the host. The rings' lengths are run-time values.
template <class C>
struct SharedMemory {
  using Tile = GemmTile<C>;

  const ProductParameters& p;
  u32 base = __cvta_generic_to_shared(shared);
  bool keeps_weights = C::kStaged && p.keeps_weights;

  // Offsets. The ring of inputs comes first.
  int weights_at = p.stages * Tile::kInputBytes;
  /// The ring of output tiles, or else split-K's inbox.
  int output_at = weights_at + p.weight_slots * Tile::kWeightBytes;
  /// The ring of the epilogue's constants.
  int table_at = output_at + p.output_buffers * Tile::kTileBytes + Tile::kInboxBytes;

  // The addresses of arrays of 8-byte barriers.
  u32 full = base + table_at + p.output_buffers * Tile::kTableBytes;  ///< A stage's operands have come.
  u32 empty = full + 8 * kMaxStages;                                  ///< Every warp has read them.
  u32 ready = empty + 8 * kMaxStages;        ///< An output buffer's constants and residual have come.
  u32 done = ready + 8 * kMaxOutputBuffers;  ///< It holds results.
  u32 turn = done + 8 * kMaxOutputBuffers;   ///< A team may start on the ring.
  u32 inbox = turn + 16;                     ///< The other blocks' partial sums have come.

  DEV u32 input_slot(int stage) const { return base + stage * Tile::kInputBytes; }
  DEV u32 weight_slot(int stage, int step) const {
    return base + weights_at + (keeps_weights ? step : stage) * Tile::kWeightBytes;
  }
};
