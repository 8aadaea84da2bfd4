// Which tiles suit a product, and in what order. Pure functions.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda::hopper {

/// Of a convolution that can read its input in patches; any other has one tap.
struct PatchFilter {
  static constexpr std::int64_t kFarthestReach = 4;
  int taps = 1, reach_x = 0, reach_y = 0;
};

/// What the choice of a tile depends on. Only the first four change with the input's shape.
struct Problem {
  std::int64_t rows = 0, batches = 1;  ///< The rows are those of one matrix of the batch.
  std::int64_t height = 1, width = 1;  ///< Of an image.
  PatchFilter filter;
  int columns = 0;  ///< Padded to `group`.
  int steps = 0, step_bytes = 128;
  int out_bytes = 2, constants = 1, group = 32;
  int group_outputs = 0;  ///< If not 0, no tile may straddle a multiple of this.
  int epilogue_length = 1;
  int sum_sets = 1;          ///< With 2, the second term has accumulators of its own.
  int column_multiple = 32;  ///< Of a tile.
  bool has_residual = false, batched = false;
  bool ragged = false;  ///< The output's rows are not aligned for bulk stores.
};

/// See tile.cuh. The fields from `stages` on are set at launch, and need no code of their own.
struct Tile {
  int columns = 64, warpgroups = 1, slabs = 1, teams = 1, split = 1, pair = 1;
  bool staged = false, patches = false;
  int stages = 0, output_buffers = 1, per_sm = 1;
  bool keeps_weights = false;  ///< With patches, this is in the code too.
  int weight_stages = 0;       ///< With patches, the taps whose weights have a slot.

  int rows() const { return 64 * warpgroups * slabs; }
  int threads() const { return 128 * warpgroups * teams + 64; }
  int cluster() const { return split * pair; }
  /// Of one slot of the ring.
  int input_rows(const Problem& problem) const;
  int weight_slots(const Problem& problem) const;
  /// A pair's two tiles count as one.
  std::int64_t count(const Problem& problem) const;
  std::int64_t blocks(const Problem& problem, const DeviceProperties& device) const;
  int shared_bytes(const Problem& problem) const;
  /// The width of one bulk store.
  int box_bytes(const Problem& problem) const;
  /// How many blocks the compiler must leave registers for on one SM, the next kernel's included.
  int blocks_per_sm(const Problem& problem) const;
  bool operator==(const Tile&) const = default;
};

/// "64x32w1k4s6" is split four ways with six stages; "128x256w2t1p1o2s3" is persistent. After that, "r" says that
/// its weights stay resident, "m" that a pair of blocks shares them by multicast, and "h" that it reads patches.
std::string to_string(const Tile& tile);

/// A guess, which only has to order tiles well.
double estimate_microseconds(const Tile& tile, const Problem& problem, const DeviceProperties& device);

/// What the memory alone takes to move so many bytes. Those that fit in the L2 cache move faster.
double memory_microseconds(double bytes);

/// Never empty; the lowest estimate is first.
std::vector<Tile> candidate_tiles(const Problem& problem, const DeviceProperties& device);

}  // namespace kiln::cuda::hopper
