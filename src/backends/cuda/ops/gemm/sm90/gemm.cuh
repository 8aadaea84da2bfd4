// Implicit-GEMM convolution and matrix product for Hopper, channels last.
//
//   output[m][n] = epilogue(sum over k of input[m][k] * weights[n][k], ...)
//
// m is an output pixel. k runs over filter rows, filter columns and channels, and then over those of a second term,
// which is how a shortcut joins the same product. Shapes are run-time values, and tile.cuh describes the config.
#pragma once

#include "ops/gemm/sm90/loaders.cuh"
#include "ops/gemm/sm90/main_loop.cuh"
#include "ops/gemm/sm90/patch_loop.cuh"

/// Gives each warp its part. The Store hears from the warps that multiply before and after they wait for the previous
/// kernel, and then for each tile.
template <class C, class Loader, class Loop, class Store>
struct Gemm {
  using Tile = GemmTile<C>;
  static constexpr bool kIsCluster = C::kSplit > 1 || C::kCluster > 1 || C::kPair > 1;

  /// All the threads that read an output buffer say that it is free again.
  static constexpr int kReadyArrivals = C::kWorksInStrips ? 32 * C::kMoverWarps : 1;

  static DEV void compute_tiles(const Block<C>& b, int team, int warp) {
    const int2 at = b.work.origin(0);
    Store::before_wait(b);
    asm volatile("" ::"r"(at.x), "r"(at.y));
    wait_for_previous_kernel();
    release_next_kernel();
    Store store;
    store.after_wait(b, at, warp);
    for (int round = team; round < b.work.tiles; round += C::kTeams) {
      typename Tile::Sums sums = {};  // Left undefined, they would stay live through the epilogue and spill.
      Loop::run(b, sums, round, team, warp);
      store.store(b, sums, round, at, warp);
    }
  }

  static DEV void run(const ProductParameters& p) {
    const Block<C> b{p};
    if (b.work.is_idle()) return;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (warp == 0) {
      const SharedMemory<C>& memory = b.memory;
      Loop::initialize(b);
      if (lane < p.output_buffers)
        barrier_init(memory.ready + 8 * lane, kReadyArrivals), barrier_init(memory.done + 8 * lane, 32 * Tile::kWarps);
      if (C::kTeams > 1 && lane < 2) barrier_init(memory.turn + 8 * lane, Tile::kWarps);
      if (kIsCluster && lane == 0) barrier_init(memory.inbox, 1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    if (kIsCluster) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");

    if (warp < Tile::kWarps * C::kTeams) {
      compute_tiles(b, C::kTeams > 1 ? warp / Tile::kWarps : 0, u32(warp) % Tile::kWarps);
    } else if (warp == Tile::kWarps * C::kTeams) {
      if (C::kPair > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
      if (elect()) Loader::run(b);
    } else if (C::kMoverWarps > 1 || elect()) {
      Store::move(b);
    }
  }
};

#define GEMM_KERNEL(name, Config, Loader, Loop, Store)                                           \
  extern "C" __global__ void __launch_bounds__(GemmTile<Config>::kThreads, Config::kBlocksPerSm) \
      name(const __grid_constant__ ProductParameters p) {                                        \
    Gemm<Config, Loader<Config>, Loop<Config>, Store<Config>>::run(p);                           \
  }
