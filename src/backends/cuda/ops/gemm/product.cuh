// Any MatMul, Conv or ConvTranspose, on any GPU. A variant without a tile has kWarpsM threads for each vector of
// results.
#pragma once

#include "ops/gemm/product_accumulators.cuh"
#include "ops/gemm/product_dots.cuh"
#include "ops/gemm/product_loader.cuh"
#include "ops/gemm/product_tiles.cuh"

template <class C>
using Accumulators = Either<C::kTensorCores, TensorCoreAccumulators<C>, PlainAccumulators<C>>;

template <class C>
using Product = Either<C::kTileM == 0, DotProducts<C, C::kWarpsM>,
                       Either<C::kPhase == 0, TiledProduct<C, TileLoader<C>, Accumulators<C>>, SplitSum<C>>>;
