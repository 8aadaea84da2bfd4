// A convolution that loads each input pixel once for all the filter's taps, where im2col loads it once for each. A tile
// is 8 pixels wide, so the 8 rows that a product reads together lie side by side in the patch of input around it, and a
// tap only shifts the descriptor. The swizzle follows the address, and so stays right. The config has:
//   kTapsX, kTapsY, kDilationX, kDilationY
//   term_bytes(term)    of one pixel's channels; 0 for a term that it lacks
//   kKeepsWeights       as `keeps_weights`
#pragma once

#include "ops/gemm/sm90/main_loop.cuh"
#include "ops/gemm/sm90/ring.cuh"

/// A patch holds one K step's channels. Weights that do not stay have a slot for each tap.
template <class C>
struct PatchRings {
  using Tile = GemmTile<C>;
  static constexpr int kTaps = C::kTapsX * C::kTapsY;
  static DEV constexpr int chunks(int term) { return (C::term_bytes(term) + C::kStepBytes - 1) / C::kStepBytes; }
  static constexpr int kChunks = chunks(0) + chunks(1);

  Ring<Tile::kInputBytes> patches;
  Ring<Tile::kWeightBytes> weights;

  DEV explicit PatchRings(const Block<C>& b)
      : patches{b.memory.base, b.memory.full, b.p.stages},
        weights{b.memory.base + b.memory.weights_at, b.memory.full + 16 * b.p.stages,
                C::kKeepsWeights ? 1 : b.p.weight_slots} {}

  /// As the weights are packed.
  static DEV int step_of(int term, int tap, int chunk) { return term * kTaps * chunks(0) + tap * chunks(term) + chunk; }
};

template <class C>
struct PatchLoader {
  using Tile = GemmTile<C>;
  using Rings = PatchRings<C>;

  static DEV void load_resident_weights(const Block<C>& b, Rings& rings) {
    const int column = b.work.origin(0).x, bytes = b.work.weight_bytes(column);
    barrier_expect(rings.weights.full(), b.p.steps * bytes);
    NO_UNROLL
    for (int step = 0; step < b.p.steps; ++step) {
      load_bytes(b.memory.weight_slot(0, step), b.work.weights(step, column), bytes, rings.weights.full());
    }
  }

  static DEV void run(const Block<C>& b) {
    const ProductParameters& p = b.p;
    Rings rings(b);
    UNROLL
    for (int term = 0; term < C::kTerms; ++term) prefetch_map(p.input_maps[term]);
    if (C::kKeepsWeights) load_resident_weights(b, rings);
    wait_for_previous_kernel();
    NO_UNROLL
    for (int round = 0; round < b.work.tiles; ++round) {
      const int2 at = b.work.origin(round);
      const int3 corner = b.work.corner(at);
      const int first_channel = p.group_inputs ? u32(at.x) / p.group_outputs * p.group_inputs : 0;
      const int bytes = b.work.weight_bytes(at.x);
      UNROLL
      for (int term = 0; term < C::kTerms; ++term) {
        NO_UNROLL
        for (int chunk = 0; chunk < Rings::chunks(term); ++chunk, rings.patches.advance()) {
          rings.patches.claim(Tile::kInputRows * C::kStepBytes);
          load_batch_tile(rings.patches.address(), p.input_maps[term], first_channel + chunk * Tile::kStepChannels,
                          corner.x - p.walks[0].pad_x, corner.y - p.walks[0].pad_y, corner.z, rings.patches.full());
          NO_UNROLL
          for (int tap = 0; !C::kKeepsWeights && tap < Rings::kTaps; ++tap, rings.weights.advance()) {
            rings.weights.claim(bytes);
            load_bytes(rings.weights.address(), b.work.weights(Rings::step_of(term, tap, chunk), at.x), bytes,
                       rings.weights.full());
          }
        }
      }
    }
  }
};

template <class C>
struct PatchLoop {
  using Tile = GemmTile<C>;
  using Rings = PatchRings<C>;
  static constexpr int kLineBytes = (kPatchWidth + C::kReachX) * C::kStepBytes;

  Rings rings;
  u32 last_patch = 0, last_weights = 0;  ///< The barriers of slots that the products under way are the last to read.

  static DEV void initialize(const Block<C>& b) {
    const Rings rings(b);
    rings.patches.initialize(Tile::kWarps);
    rings.weights.initialize(Tile::kWarps);
  }

  DEV void release() {
    if (last_patch) release_slot(last_patch);
    if (!C::kKeepsWeights && last_weights) release_slot(last_weights);
    last_patch = 0;
  }

  /// Over the first kBytes of each pixel of one patch.
  template <int kBytes>
  DEV void multiply_chunk(const Block<C>& b, typename Tile::Sums& sums, int term, int chunk, int warp) {
    const u32 own_lines = rings.patches.address() + warp / 4 * C::kSlabs * 8 * kLineBytes;
    const u64 patch = operand_descriptor<C::kStepBytes, false, kLineBytes>(own_lines);
    rings.patches.wait_until_full();
    UNROLL
    for (int tap = 0; tap < Rings::kTaps; ++tap) {
      const int x = tap % C::kTapsX, y = tap / C::kTapsX;
      const u64 weights = operand_descriptor<C::kStepBytes, false>(
          C::kKeepsWeights ? b.memory.weight_slot(0, Rings::step_of(term, tap, chunk)) : rings.weights.address());
      if (!C::kKeepsWeights) rings.weights.wait_until_full();
      if (!C::kKeepsWeights || x == 0) begin_products();
      UNROLL
      for (int byte = 0; byte < kBytes; byte += 32) {
        UNROLL
        for (int slab = 0; slab < C::kSlabs; ++slab) {
          const int shift = (slab * 8 + y * C::kDilationY) * kLineBytes + x * C::kDilationX * C::kStepBytes;
          C::multiply_add(sums[slab], patch + (shift + byte) / 16, weights + byte / 16);
        }
      }
      if (C::kKeepsWeights && x + 1 < C::kTapsX) continue;
      commit_products();
      wait_for_products<1>();
      release();
      if (!C::kKeepsWeights) last_weights = rings.weights.empty(), rings.weights.advance();
    }
    last_patch = rings.patches.empty();
    rings.patches.advance();
  }

  template <int kTerm>
  DEV void multiply_term(const Block<C>& b, typename Tile::Sums& sums, int warp) {
    constexpr int kWhole = C::term_bytes(kTerm) / C::kStepBytes, kRest = C::term_bytes(kTerm) % C::kStepBytes;
    NO_UNROLL
    for (int chunk = 0; chunk < kWhole; ++chunk) multiply_chunk<C::kStepBytes>(b, sums, kTerm, chunk, warp);
    if constexpr (kRest > 0) multiply_chunk<kRest>(b, sums, kTerm, kWhole, warp);
  }

  static DEV void run(const Block<C>& b, typename Tile::Sums& sums, int round, int team, int warp) {
    PatchLoop loop{Rings(b)};
    loop.rings.patches.skip(round * Rings::kChunks);
    if (!C::kKeepsWeights) loop.rings.weights.skip(round * Rings::kChunks * Rings::kTaps);
    MainLoop<C>::pin(sums);
    MainLoop<C>::wait_for_turn(b, round, team);
    if (C::kKeepsWeights) loop.rings.weights.wait_until_full();
    loop.template multiply_term<0>(b, sums, warp);
    loop.template multiply_term<1>(b, sums, warp);
    MainLoop<C>::pass_turn(b, team);
    wait_for_products<0>();
    MainLoop<C>::pin(sums);
    loop.release();
  }
};
