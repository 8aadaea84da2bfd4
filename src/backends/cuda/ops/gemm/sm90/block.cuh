#pragma once

#include "ops/gemm/sm90/scheduler.cuh"
#include "ops/gemm/sm90/shared_memory.cuh"

/// What each part of a GEMM is given.
template <class C>
struct Block {
  const ProductParameters& p;
  SharedMemory<C> memory{p};
  Either<C::kWorksInStrips, StripScheduler<C>, Either<C::kPatches, PatchScheduler<C>, TileScheduler<C>>> work{p};
};
