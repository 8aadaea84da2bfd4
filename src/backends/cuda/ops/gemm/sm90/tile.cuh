// The config of a wgmma GEMM, and the sizes that follow from it. A config, `C`, has:
//   Sum, Out, Residual     types; a residual is as wide as the output
//   kInBytes               of an operand's element
//   kColumns               of a tile: 32, 64, 96, 128, 192 or 256
//   kWarpgroups, kSlabs    a tile has 64 * kWarpgroups * kSlabs rows
//   kStepBytes             of K in a pipeline stage, which is also the swizzle's width: 64 or 128
//   kTerms                 with 2, K runs on over a second input and its weights
//   kSumSets               with 2, the second term has sums of its own, as integers with another scale need
//   kVolume                whether its convolutions have three spatial axes
//   kStaged                false: one tile a block, stored from registers. true: persistent, stored in bulk
//   kTeams                 if staged: with 2, two sets of warpgroups take turns, so that epilogue and product overlap
//   kBoxBytes              if staged: the width of one bulk store
//   kSplit                 if not staged: a cluster of this many blocks shares one tile's K range
//   kRagged                if not staged: rows are not aligned for vectors
//   kBatched               if not staged: the weights are a second input, and each matrix of the batch has its own
//   kLeftTransposed, kRightTransposed    if batched: K is not that operand's contiguous axis
//   kPair                  if staged: with 2, a cluster makes two tiles of one column, and each block loads half of
//                          their weights for both
//   kPatches               if staged: see patch_loop.cuh. Its filter reaches kReachX and kReachY beyond a pixel
//   kSkipsRows             see backends/skipped_rows.hpp
//   kGroup                 see `first_channel`
//   kBlocksPerSm           the compiler leaves registers for so many
// and WGMMA_MEMBERS, and what epilogue.cuh asks for.
#pragma once

#include "ops/gemm/sm90/instructions.cuh"

/// What only some kernels change.
struct GemmDefaults {
  static constexpr int kMoverWarps = 1;
  static constexpr int kCluster = 1;      ///< Blocks that work together, other than by splitting K.
  static constexpr int kEndingBytes = 0;  ///< Of shared memory.
  static constexpr int kReachX = 0, kReachY = 0;
  static constexpr bool kWorksInStrips = false, kPatches = false;
};

template <class C>
struct GemmTile {
  static constexpr int kRows = 64 * C::kWarpgroups * C::kSlabs;
  /// Of one team. A block has one more that loads the operands, and those that move the epilogue's.
  static constexpr int kWarps = 4 * C::kWarpgroups;
  static constexpr int kThreads = 32 * (kWarps * C::kTeams + 1 + C::kMoverWarps);
  static constexpr int kStepChannels = C::kStepBytes / C::kInBytes;
  static constexpr int kOutBytes = sizeof(typename C::Out);
  static constexpr int kBoxColumns = C::kBoxBytes / kOutBytes;

  // One slot of each ring in shared memory.
  static constexpr int kInputRows = (kPatchWidth + C::kReachX) * (kRows / kPatchWidth + C::kReachY);
  static constexpr int kInputBytes = (kInputRows * C::kStepBytes + 1023) / 1024 * 1024;
  static constexpr int kWeightBytes = C::kColumns * C::kStepBytes;
  static constexpr int kTileBytes = C::kStaged ? kRows * C::kColumns * kOutBytes : 0;
  static constexpr int kTableBytes = C::kColumns * 4 * C::kConstants;

  // A piece is 32 columns, and a unit is one piece of eight rows: 1 KiB of sums. Split-K deals the units out among the
  // cluster's blocks.
  static constexpr int kPieces = C::kColumns / 32;
  static constexpr int kWarpUnits = C::kSlabs * kPieces * 2, kUnits = kWarps * kWarpUnits;
  static constexpr int kBlockUnits = (kUnits + C::kSplit - 1) / C::kSplit;
  static constexpr int kInboxBytes = C::kSplit > 1 ? kBlockUnits* C::kSplit * 1024 : C::kEndingBytes;

  using Sums = typename C::Sum[C::kSumSets * C::kSlabs][C::kColumns / 2];

  /// Which bulk store takes a piece.
  static DEV constexpr int box_of(int piece) { return first_channel(piece, 0, C::kGroup) / kBoxColumns; }
  /// Unit u of a warp is piece u / 2 % kPieces of this row of the tile.
  static DEV int unit_row(int warp, int unit) {
    return (warp / 4 * C::kSlabs + unit / 2 / kPieces) * 64 + warp % 4 * 16 + unit % 2 * 8 + threadIdx.x % 32 / 4;
  }
};
