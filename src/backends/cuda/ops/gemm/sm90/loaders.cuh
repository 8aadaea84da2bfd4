// The loaders. One thread runs each, and keeps the ring of operands full.
#pragma once

#include "ops/gemm/sm90/block.cuh"

/// A row of the GEMM, as a position in the output.
template <class C>
struct Pixel {
  u32 row, image, z = 0, y, x;

  DEV Pixel(const ProductParameters& p, u32 row) : row(row) {
    const u32 line = row / p.width;
    x = row - line * p.width;
    image = line / p.height;
    y = line - image * p.height;
    if (C::kVolume) z = image % p.depth, image /= p.depth;
  }
};

/// Where the next K step of a tile lies in the input.
template <class C>
struct Cursor {
  static constexpr int kStepChannels = GemmTile<C>::kStepChannels;

  const TensorMap* map;
  Walk walk;
  int x, y, z, first_channel, channel, end_channel, dx, dy, dz;

  DEV void enter(const ProductParameters& p, bool second, const Pixel<C>& first) {
    map = &p.input_maps[second];
    walk = second ? p.walks[1] : p.walks[0];
    x = first.x * walk.stride_x - walk.pad_x;
    y = first.y * walk.stride_y - walk.pad_y;
    z = first.z * walk.stride_z - walk.pad_z;
    channel = first_channel;
    end_channel = first_channel + walk.chunks * kStepChannels;
    dx = dy = dz = 0;
  }
  DEV void skip(u32 steps) {
    const u32 tap = steps / walk.chunks;
    channel += (steps - tap * walk.chunks) * kStepChannels;
    dx = tap % walk.taps_x * walk.dilation_x;
    const u32 line = tap / walk.taps_x;
    dy = (C::kVolume ? line % walk.taps_y : line) * walk.dilation_y;
    if (C::kVolume) dz = line / walk.taps_y * walk.dilation_z;
  }
  DEV void load(u32 to, const Pixel<C>& first, u32 barrier) const {
    if (C::kVolume && walk.im2col) {
      load_im2col(to, *map, channel, {x, y, z}, first.image, {dx, dy, dz}, barrier);
    } else if (walk.im2col) {
      load_im2col(to, *map, channel, x, y, first.image, dx, dy, barrier);
    } else {
      load_tile(to, *map, channel, first.row, barrier);
    }
  }
  DEV void advance() {
    if ((channel += kStepChannels) != end_channel) return;
    channel = first_channel;
    if ((dx += walk.dilation_x) == walk.taps_x * walk.dilation_x) dx = 0, dy += walk.dilation_y;
    if (C::kVolume && dy == walk.taps_y * walk.dilation_y) dy = 0, dz += walk.dilation_z;
  }
};

/// Of an image or a matrix, and packed weights.
template <class C>
struct ImplicitGemmLoader {
  using Tile = GemmTile<C>;

  static DEV void run(const Block<C>& b) {
    const ProductParameters& p = b.p;
    UNROLL
    for (int term = 0; term < C::kTerms; ++term) prefetch_map(p.input_maps[term]);
    int stage = 0, parity = 1;
    for (int round = 0; round < b.work.tiles; ++round) {
      const int2 at = b.work.origin(round);
      const char* weights = b.work.weights(b.work.first_step, at.x);
      const bool has_weights = b.memory.keeps_weights && round > 0;
      const int weight_bytes = has_weights ? 0 : b.work.weight_bytes(at.x);
      const auto load_weights = [&](int slot, int step) {
        const u32 to = b.memory.weight_slot(slot, step), full = b.memory.full + 8 * slot;
        barrier_expect(full, Tile::kInputBytes + weight_bytes);
        if constexpr (C::kPair > 1) {
          const int half = weight_bytes / 2;
          load_bytes_for_pair(to + b.work.rank * half, weights + b.work.rank * half, half, full);
        } else if (!has_weights) {
          load_bytes(to, weights, weight_bytes, full);
        }
        weights += p.packed_columns * C::kStepBytes;
      };
      const int ahead = round == 0 ? min(b.work.steps, p.stages) : 0;
      NO_UNROLL
      for (int slot = 0; slot < ahead; ++slot) load_weights(slot, slot);  // They do not depend on the previous kernel.

      const Pixel<C> pixel(p, at.y);
      const bool starts_second = C::kSplit > 1 && C::kTerms > 1 && b.work.first_step >= p.first_term_steps;
      Cursor<C> c;
      c.first_channel = p.group_inputs ? u32(at.x) / p.group_outputs * p.group_inputs : 0;
      c.enter(p, starts_second, pixel);
      if (C::kSplit > 1) c.skip(b.work.first_step - (starts_second ? p.first_term_steps : 0));
      const auto load_input = [&](int step) {
        c.load(b.memory.input_slot(stage), pixel, b.memory.full + 8 * stage);
        c.advance();
        if (C::kTerms > 1 && step + 1 == p.first_term_steps) c.enter(p, true, pixel);
        if (++stage == p.stages) stage = 0, parity ^= 1;
      };
      int step = b.work.first_step;
      if (round == 0) {
        // Has the divisions done before the wait.
        asm volatile("" ::"r"(c.x), "r"(c.y), "r"(pixel.image), "r"(c.channel), "r"(c.dx), "r"(c.dy));
        wait_for_previous_kernel();
        NO_UNROLL
        for (; step < b.work.first_step + ahead; ++step) load_input(step);
      }
      NO_UNROLL
      for (; step < b.work.first_step + b.work.steps; ++step) {
        barrier_wait(b.memory.empty + 8 * stage, parity);
        load_weights(stage, step);
        load_input(step);
      }
    }
    // The other block must not release a stage of one that has left.
    for (int i = 0; C::kPair > 1 && i < p.stages; ++i) {
      barrier_wait(b.memory.empty + 8 * stage, parity);
      if (++stage == p.stages) stage = 0, parity ^= 1;
    }
  }
};

/// Of a batch of pairs of matrices.
template <class C>
struct BatchLoader {
  using Tile = GemmTile<C>;

  static DEV void run(const Block<C>& b) {
    const ProductParameters& p = b.p;
    const int2 at = b.work.origin(0);
    const u32 matrix = u32(at.y) / p.width, outer = matrix / p.height, inner = matrix % p.height;
    prefetch_map(p.input_maps[0]);
    prefetch_map(p.input_maps[1]);
    wait_for_previous_kernel();
    NO_UNROLL
    for (int step = 0, stage = 0, parity = 1; step < b.work.steps; ++step) {
      const int depth = (b.work.first_step + step) * Tile::kStepChannels;
      const auto load = [&](int side, bool transposed, u32 to, int first, int count) {
        UNROLL
        for (int i = 0; i < (transposed ? count : 1); i += 64) {
          load_batch_tile(to + i * C::kStepBytes, p.input_maps[side], transposed ? first + i : depth,
                          transposed ? depth : first, inner * p.batch_steps[side][1], outer * p.batch_steps[side][0],
                          b.memory.full + 8 * stage);
        }
      };
      barrier_wait(b.memory.empty + 8 * stage, parity);
      barrier_expect(b.memory.full + 8 * stage, Tile::kInputBytes + Tile::kWeightBytes);
      load(0, C::kLeftTransposed, b.memory.input_slot(stage), at.y - matrix * p.width, Tile::kRows);
      load(1, C::kRightTransposed, b.memory.weight_slot(stage, step), at.x, C::kColumns);
      if (++stage == p.stages) stage = 0, parity ^= 1;
    }
  }
};
