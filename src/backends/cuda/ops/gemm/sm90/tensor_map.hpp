#pragma once

#include <cstdint>
#include <span>

#include "backends/cuda/ops/gemm/sm90/parameters.cuh"

namespace kiln::cuda::hopper {

/// All of a tensor map but its address. Axes go from the channels outwards.
struct MapLayout {
  int type = 0, swizzle_bytes = 0;
  bool im2col = false;
  unsigned rank = 2, box[5] = {1, 1, 1, 1, 1}, steps[5] = {1, 1, 1, 1, 1};
  std::uint64_t sizes[5] = {}, pitches[4] = {};
  int lower[3] = {}, upper[3] = {};  ///< For im2col: how far the filter's first tap goes beyond each edge.

  MapLayout() = default;
  MapLayout(int element_bytes, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides);

  void encode(TensorMap& map, void* data) const;
};

}  // namespace kiln::cuda::hopper
