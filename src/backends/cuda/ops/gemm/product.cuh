// Any MatMul, Conv or ConvTranspose. A variant without a tile has WARPS_M threads for each vector of results.
#include "ops/gemm/product_geometry.cuh"

#if TILE_M == 0
#include "ops/gemm/product_dots.cuh"
#elif PHASE == 0
#include "ops/gemm/product_tiles.cuh"
#else

/// Adds up the parts of a split product, always in one order, and runs the epilogue.
KERNEL(product, 128) {
  begin(p);
  const u32 i = thread_index() * WIDTH;
  if (i >= COUNT) return;
  Extras<WIDTH> extras;
  fetch(p, i, extras);
  Sum sums[WIDTH] = {};
  UNROLL
  for (int split = 0; split < SPLITS; ++split) {
    Sum part[WIDTH];
    load<WIDTH>(static_cast<const Sum*>(p.workspace) + split * u64(COUNT) + i, part);
    UNROLL
    for (int j = 0; j < WIDTH; ++j) sums[j] += part[j];
  }
  write(p, i, extras, sums);
}

#endif
