// The sizes and the shared memory of a chain of GEMMs. Its config, `C`, has:
//   Head, Body, Tail       each a GEMM's config (tile.cuh), with kSteps and kFirstTermSteps. One that is absent is Body
//   kHasHead, kHasTail
//   kStoresBody            whether the body's result also goes to memory
#pragma once

#include "ops/gemm/sm90/ring.cuh"
#include "ops/gemm/sm90/scheduler.cuh"
#include "ops/gemm/sm90/shared_memory.cuh"

/// ChainSizes counts the same bytes on the host.
template <class C>
struct ChainBlock {
  using Head = typename C::Head;
  using Body = typename C::Body;
  using Tail = typename C::Tail;
  static constexpr int larger(int a, int b) { return a > b ? a : b; }

  static constexpr int kRows = GemmTile<Body>::kRows, kWarps = GemmTile<Body>::kWarps, kThreads = 32 * kWarps + 128;
  /// The body's K steps whose input is the head's result, and those that hold theirs in the ring.
  static constexpr int kChainedSteps = C::kHasHead ? Body::kFirstTermSteps : 0;
  static constexpr int kHeldSteps = Body::kSteps - kChainedSteps;
  static constexpr int kTailBoxes = C::kHasTail ? Tail::kColumns / GemmTile<Tail>::kBoxColumns : 0;

  static constexpr int kInputBytes = larger(GemmTile<Head>::kInputBytes, kHeldSteps ? GemmTile<Body>::kInputBytes : 0);
  static constexpr int kBoxBytes = kRows * kChainBoxBytes;
  static constexpr int kWeightBytes = larger(Body::kSteps * GemmTile<Body>::kWeightBytes,
                                             larger(GemmTile<Head>::kWeightBytes, GemmTile<Tail>::kWeightBytes));
  static constexpr int kHeadTableBytes = C::kHasHead * GemmTile<Head>::kTableBytes;
  static constexpr int kTailTableBytes = C::kHasTail * GemmTile<Tail>::kTableBytes;

  const ChainParameters& p;
  TileScheduler<Body> work{p.body};
  int chunks = (p.body.packed_columns + Body::kColumns - 1) / Body::kColumns;
  u32 base = __cvta_generic_to_shared(shared);

  // Offsets. The head's result comes first.
  static constexpr int kBoxesAt = kChainedSteps * GemmTile<Body>::kInputBytes;
  int inputs_at = kBoxesAt + p.box_slots * kBoxBytes;
  int weights_at = inputs_at + p.input_slots * kInputBytes;
  int head_table_at = weights_at + p.weight_slots * kWeightBytes;
  int tail_table_at = head_table_at + kHeadTableBytes;
  int body_table_at = tail_table_at + kTailTableBytes;

  u32 tables_ready = base + body_table_at + chunks * GemmTile<Body>::kTableBytes;
  Ring<kInputBytes> inputs{base + inputs_at, tables_ready + 16, p.input_slots};
  Ring<kWeightBytes> weights{base + weights_at, inputs.barriers + 16 * kMaxStages, p.weight_slots, !p.keeps_weights};
  /// A box is "full" once it may be written, and holds any residual. It is "empty" once it holds results.
  Ring<kBoxBytes> boxes{base + kBoxesAt, weights.barriers + 16 * kMaxStages, p.box_slots};

  DEV char* box() const { return shared + kBoxesAt + boxes.slot * kBoxBytes; }
};
