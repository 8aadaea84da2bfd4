#include "backends/cuda/ops/gemm/sm90/tensor_map.hpp"

#include "backends/cuda/driver/driver.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {

MapLayout::MapLayout(int element_bytes, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides)
    : type(element_bytes / 2), rank(shape.size()) {
  std::uint64_t span = shape.back() * element_bytes;
  for (unsigned i = 0; i < rank; ++i) {
    sizes[i] = shape[rank - 1 - i];
    if (i == 0) continue;
    pitches[i - 1] = sizes[i] > 1 ? strides[rank - 1 - i] * element_bytes : round_up(span, 16);
    span = pitches[i - 1] * sizes[i];
  }
}

void MapLayout::encode(TensorMap& map, void* data) const {
  constexpr int kPromoteTo128Bytes = 2;
  const int swizzle = swizzle_bytes == 128 ? 3 : swizzle_bytes == 64 ? 2 : 0;
  check(!im2col ? driver().encode_tiled_map(&map, type, rank, data, sizes, pitches, box, steps, 0, swizzle,
                                            kPromoteTo128Bytes, 0)
                : driver().encode_im2col_map(&map, type, rank, data, sizes, pitches, lower, upper, box[0], box[1],
                                             steps, 0, swizzle, kPromoteTo128Bytes, 0),
        "describe a tensor for bulk copies");
}

}  // namespace kiln::cuda::hopper
