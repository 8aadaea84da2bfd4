// Which GEMMs can run back to back in chain.cuh, and with which tiles. Pure functions.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// A body, and a head or a tail or both. Each reads the result of the one before as its first input.
struct Chain {
  enum Role { kHead, kBody, kTail };
  static constexpr Role kRoles[] = {kHead, kBody, kTail};

  std::array<const Plan*, 3> gemms = {};  ///< By role.
  bool stores_body = true;

  const Plan* head() const { return gemms[kHead]; }
  const Plan& body() const { return *gemms[kBody]; }
  const Plan* tail() const { return gemms[kTail]; }
  /// What one of the GEMMs computes at a time.
  Tile tile(Role role, int warpgroups) const;
};

/// Only `warpgroups` needs code of its own. The rest are as in ChainParameters.
struct ChainTile {
  int warpgroups = 1, input_slots = 0, weight_slots = 0, box_slots = 0;
  bool keeps_weights = false;

  int rows() const { return 64 * warpgroups; }
  int shared_bytes(const Chain& chain) const;
  bool operator==(const ChainTile&) const = default;
};

/// "128i4w3b5" has 128 rows, and rings of 4 inputs, 3 slots of weights and 5 boxes. With a last "r" the weights stay
/// resident.
std::string to_string(const ChainTile& tile);

/// Empty if the kernel can run it.
std::string_view objection_to_chain(const Chain& chain, const DeviceProperties& device);
/// Not empty if there is no objection. The lowest estimate is first.
std::vector<ChainTile> candidate_tiles(const Chain& chain, std::int64_t rows, const DeviceProperties& device);
double estimate_microseconds(const ChainTile& tile, const Chain& chain, std::int64_t rows,
                             const DeviceProperties& device);

}  // namespace kiln::cuda::hopper
