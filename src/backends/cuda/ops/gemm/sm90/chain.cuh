// Two or three GEMMs back to back, where each reads the result of the one before from shared memory.
//
//   head   any convolution, whose result is narrow enough for one tile. That result is never stored.
//   body   has a short K, so that all its input stays in shared memory while it makes its result, one box at a time.
//   tail   takes each of those boxes as a K step, and is narrow enough for one tile.
//
// A residual block's 3x3, its last 1x1 and the next block's first are all three; an MLP is a body and a tail. Each
// warpgroup takes its own 64 rows through the whole chain, so one multiplies while another is in an epilogue.
#pragma once

#include "ops/gemm/sm90/chain_loaders.cuh"
#include "ops/gemm/sm90/main_loop.cuh"
#include "ops/gemm/sm90/staged_store.cuh"

template <class C>
struct GemmChain {
  using Chain = ChainBlock<C>;
  using Head = typename C::Head;
  using Body = typename C::Body;
  using Tail = typename C::Tail;
  template <class Gemm>
  using Sums = typename GemmTile<Gemm>::Sums;

  static DEV void sync_warpgroup(int warp) { asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory"); }

  /// The pieces of a GEMM's tile that lie in box `box`, which is at `to`.
  template <class Gemm>
  static DEV void finish_box(const Chain& b, const ProductParameters& p, const Sums<Gemm>& sums, int box, char* to,
                             int table_at, int2 at, int warp, Faults& faults) {
    UNROLL
    for (int piece = 0; piece < GemmTile<Gemm>::kPieces; ++piece) {
      if (GemmTile<Gemm>::box_of(piece) != box) continue;
      StagedStore<Gemm>::finish_piece(p, b.work, sums, piece, to, shared + table_at, at, warp, faults);
    }
  }

  static DEV void run_head(Chain& b, int row, int warp, Faults& faults) {
    Sums<Head> sums = {};
    MainLoop<Head>::pin(sums);
    u32 last_input = 0, last_weights = 0;
    int step = 0;
    UNROLL
    for (int set = 0; set < Head::kSumSets; ++set) {
      NO_UNROLL
      do {
        b.inputs.wait_until_full();
        b.weights.wait_until_full();
        begin_products();
        MainLoop<Head>::multiply(sums, set, b.inputs.address(), b.weights.address(), warp);
        commit_products();
        wait_for_products<1>();
        if (step > 0) release_slot(last_input), release_slot(last_weights);
        last_input = b.inputs.empty(), last_weights = b.weights.empty();
        b.inputs.advance();
        b.weights.advance();
      } while (++step < (set + 1 < Head::kSumSets ? Head::kFirstTermSteps : Head::kSteps));
    }
    wait_for_products<0>();
    MainLoop<Head>::pin(sums);
    release_slot(last_input), release_slot(last_weights);
    sync_warpgroup(warp);  // The last tile's body has read its input.
    UNROLL
    for (int box = 0; box < Chain::kChainedSteps; ++box) {
      finish_box<Head>(b, b.p.head, sums, box, shared + box * GemmTile<Body>::kInputBytes, b.head_table_at, {0, row},
                       warp, faults);
    }
    publish_to_async_proxy();
    sync_warpgroup(warp);
  }

  static DEV void multiply_chunk(const Chain& b, Sums<Body>& sums, int warp) {
    b.weights.wait_until_full();
    begin_products();
    auto held = b.inputs;
    UNROLL
    for (int step = 0; step < Body::kSteps; ++step) {
      const bool is_chained = step < Chain::kChainedSteps;
      MainLoop<Body>::multiply(sums, step < Body::kFirstTermSteps ? 0 : Body::kSumSets - 1,
                               is_chained ? b.base + step * GemmTile<Body>::kInputBytes : held.address(),
                               b.weights.address() + step * GemmTile<Body>::kWeightBytes, warp);
      if (!is_chained) held.advance();
    }
    commit_products();
  }

  /// The tail's step on one box runs on while the body's next chunk is started.
  static DEV void run_body(Chain& b, Sums<Tail>& tail_sums, int row, int warp, Faults& faults) {
    auto held = b.inputs;
    UNROLL
    for (int step = 0; step < Chain::kHeldSteps; ++step, held.advance()) held.wait_until_full();
    Sums<Body> sums = {};
    MainLoop<Body>::pin(sums);
    u32 tail_weights = 0, tail_box = 0;
    int chunk = 0;
    NO_UNROLL
    do {
      multiply_chunk(b, sums, warp);
      wait_for_products<0>();
      MainLoop<Body>::pin(sums);
      if (C::kHasTail && chunk > 0) release_slot(tail_weights), barrier_arrive(tail_box);
      release_slot(b.weights.empty());
      b.weights.advance();
      if (chunk + 1 == b.chunks) {
        UNROLL
        for (int step = 0; step < Chain::kHeldSteps; ++step, b.inputs.advance()) release_slot(b.inputs.empty());
      }

      b.boxes.wait_until_full();
      finish_box<Body>(b, b.p.body, sums, 0, b.box(), b.body_table_at + chunk * GemmTile<Body>::kTableBytes,
                       {chunk * Body::kColumns, row}, warp, faults);
      MainLoop<Body>::clear(sums);
      publish_to_async_proxy();
      if constexpr (C::kHasTail) {
        sync_warpgroup(warp);
        b.weights.wait_until_full();
        begin_products();
        MainLoop<Tail>::multiply(tail_sums, 0, b.boxes.address(), b.weights.address(), warp);
        commit_products();
        tail_weights = b.weights.empty(), tail_box = b.boxes.empty();
        b.weights.advance();
      } else {
        barrier_arrive(b.boxes.empty());
      }
      b.boxes.advance();
    } while (++chunk < b.chunks);
    if constexpr (C::kHasTail) {
      wait_for_products<0>();
      MainLoop<Tail>::pin(tail_sums);
      release_slot(tail_weights), barrier_arrive(tail_box);
    }
  }

  static DEV void compute_tiles(Chain& b, int warp) {
    barrier_wait(b.tables_ready, 0);
    wait_for_previous_kernel();
    release_next_kernel();
    Faults faults;
    NO_UNROLL
    for (int round = 0; round < b.work.tiles; ++round) {
      const int row = b.work.origin(round).y;
      if constexpr (C::kHasHead) run_head(b, row, warp, faults);
      Sums<Tail> sums = {};
      if constexpr (C::kHasTail) MainLoop<Tail>::pin(sums);
      run_body(b, sums, row, warp, faults);
      UNROLL
      for (int box = 0; box < Chain::kTailBoxes; ++box, b.boxes.advance()) {
        b.boxes.wait_until_full();
        finish_box<Tail>(b, b.p.tail, sums, box, b.box(), b.tail_table_at, {0, row}, warp, faults);
        publish_to_async_proxy();
        barrier_arrive(b.boxes.empty());
      }
    }
    faults.report(b.p.body.fault_sink);
  }

  static DEV void run(const ChainParameters& p) {
    Chain b{p};
    if (b.work.is_idle()) return;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 0) {
      b.inputs.initialize(Chain::kWarps);
      b.weights.initialize(Chain::kWarps);
      b.boxes.initialize(32 * Chain::kWarps);
      if (threadIdx.x == 0) barrier_init(b.tables_ready, 1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();

    constexpr bool kMovesRegisters = Body::kWarpgroups > 1;
    if (warp < Chain::kWarps) {
      if constexpr (kMovesRegisters)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(chain_registers(Body::kWarpgroups)));
      compute_tiles(b, warp);
    } else {
      if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kChainLoaderRegisters));
      if (!elect()) return;
      if (warp == Chain::kWarps) ChainLoaders<C>::load_inputs(b);
      if (warp == Chain::kWarps + 1) ChainLoaders<C>::load_weights(b);
      if (warp == Chain::kWarps + 2) ChainLoaders<C>::move_boxes(b);
    }
  }
};

#define CHAIN_KERNEL(name, Config)                                              \
  extern "C" __global__ void __launch_bounds__(ChainBlock<Config>::kThreads, 1) \
      name(const __grid_constant__ ChainParameters p) {                         \
    GemmChain<Config>::run(p);                                                  \
  }
