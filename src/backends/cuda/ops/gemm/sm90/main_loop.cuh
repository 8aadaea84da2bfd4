#pragma once

#include "ops/gemm/sm90/block.cuh"

template <class C>
struct MainLoop {
  using Tile = GemmTile<C>;

  /// By all the lanes of one warp.
  static DEV void initialize(const Block<C>& b) {
    const u32 lane = threadIdx.x % 32;
    if (lane >= b.p.stages) return;
    barrier_init(b.memory.full + 8 * lane, 1);
    barrier_init(b.memory.empty + 8 * lane, C::kPair * Tile::kWarps);
  }

  /// A parity cannot tell phases two apart, so a team may not look at the ring before its turn.
  static DEV void wait_for_turn(const Block<C>& b, int round, int team) {
    if (C::kTeams > 1) barrier_wait(b.memory.turn + 8 * team, (round / 2 + team + 1) & 1);
  }
  static DEV void pass_turn(const Block<C>& b, int team) {
    if (C::kTeams > 1 && threadIdx.x % 32 == 0) barrier_arrive(b.memory.turn + 8 * (1 - team));
  }

  /// Both loaders of a pair write to each block's stage.
  static DEV void release(const Block<C>& b, int stage) {
    const u32 lane = threadIdx.x % 32, empty = b.memory.empty + 8 * stage;
    if (lane < C::kPair) C::kPair > 1 ? arrive_in_block(lane, empty) : barrier_arrive(empty);
  }

  static DEV void pin(typename Tile::Sums& sums) {
    UNROLL
    for (int slab = 0; slab < C::kSumSets * C::kSlabs; ++slab) C::pin(sums[slab]);
  }

  static DEV void clear(typename Tile::Sums& sums) {
    UNROLL
    for (int i = 0; i < C::kSumSets * C::kSlabs * C::kColumns / 2; ++i)
      sums[i / (C::kColumns / 2)][i % (C::kColumns / 2)] = 0;
    pin(sums);
  }

  /// Starts the products of one K step, for the warpgroup's own rows of the tile at `input_tile`.
  static DEV void multiply(typename Tile::Sums& sums, int set, u32 input_tile, u32 weight_tile, int warp) {
    const u64 input =
        operand_descriptor<C::kStepBytes, C::kLeftTransposed>(input_tile + warp / 4 * C::kSlabs * 64 * C::kStepBytes);
    const u64 weights = operand_descriptor<C::kStepBytes, C::kRightTransposed>(weight_tile);
    UNROLL
    for (int i = 0; i < C::kStepBytes / 32; ++i) {
      UNROLL
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        C::multiply_add(sums[set * C::kSlabs + slab],
                        input + slab * 4 * C::kStepBytes + i * kDescriptorStep<C::kLeftTransposed>,
                        weights + i * kDescriptorStep<C::kRightTransposed>);
      }
    }
  }

  /// Adds up the K steps of the block's `round`th tile.
  static DEV void run(const Block<C>& b, typename Tile::Sums& sums, int round, int team, int warp) {
    const u32 before = C::kStaged ? round * b.work.steps : 0;  // K steps that earlier tiles put through the ring.
    int stage = C::kStaged ? before % b.p.stages : 0, parity = C::kStaged ? before / b.p.stages & 1 : 0, previous = 0;
    pin(sums);
    wait_for_turn(b, round, team);
    int step = 0;
    const auto multiply_step = [&](int set) {
      const u32 input = b.memory.input_slot(stage), weights = b.memory.weight_slot(stage, step);
      barrier_wait(b.memory.full + 8 * stage, parity);
      begin_products();
      multiply(sums, set, input, weights, warp);
      commit_products();
      wait_for_products<1>();
      if (step) release(b, previous);
      previous = stage;
      if (++stage == b.p.stages) stage = 0, parity ^= 1;
    };
    UNROLL
    for (int set = 0; set < C::kSumSets; ++set) {
      NO_UNROLL
      do {
        multiply_step(set);
      } while (++step < (set + 1 < C::kSumSets ? b.p.first_term_steps : b.work.steps));
    }
    pass_turn(b, team);
    wait_for_products<0>();
    pin(sums);
    if (C::kStaged) release(b, previous);
    if constexpr (C::kBatched) trade_sums(sums);
  }

  // Does for a batch what the order of packed weights does: the four threads of a row trade pairs of sums, until each
  // has eight neighbouring channels of every piece.
  static DEV void trade_sums(typename Tile::Sums& sums) {
    UNROLL
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = threadIdx.x & bit;
      UNROLL
      for (int i = 0; i < C::kColumns / 2; ++i) {
        if (i / 4 & bit) continue;
        auto &low = sums[0][i], &high = sums[0][i + 4 * bit];
        const auto received = __shfl_xor_sync(~0u, upper ? low : high, bit);
        low = upper ? received : low;
        high = upper ? high : received;
      }
    }
  }
};
