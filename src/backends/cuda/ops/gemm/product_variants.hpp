#pragma once

#include "backends/cuda/ops/generator.hpp"

namespace kiln::cuda {

/// A product as `batches` of [m, k] by [n, k].
struct ProductSizes {
  Dim batches, m, n, k;
  Dim channels;  ///< Of one group of a convolution's input.
  Dim count;     ///< Of the result.
  DType dtype = DType::kFloat32;
  bool tensor_cores = false;
  bool b_along_n = false;      ///< Whether b's neighbours in memory are neighbours in n.
  int width = 1, a_width = 1;  ///< The vectors in which the result is written and a is read.
};

/// The variants of product.cuh, ranked by a model of their cost.
/// A tile, the warps that share it, and how K is divided. With no tile, `warps_m` threads make each vector of results.
struct ProductVariant {
  std::int64_t tile_m = 0, tile_n = 0, warps_m = 0, warps_n = 0, stages = 0, splits = 1;

  KILN_ATTRIBUTES(tile_m, tile_n, warps_m, warps_n, stages, splits)
};

KernelFamily<ProductVariant> product_family(const ProductSizes& sizes, const DeviceProperties& gpu,
                                            std::int64_t workspace_limit);

}  // namespace kiln::cuda
