// The three threads that feed a chain of GEMMs. Each goes through its ring in the order in which the warpgroups do.
#pragma once

#include "ops/gemm/sm90/chain_block.cuh"
#include "ops/gemm/sm90/loaders.cuh"

template <class C>
struct ChainLoaders {
  using Chain = ChainBlock<C>;
  using Head = typename C::Head;
  using Body = typename C::Body;
  using Tail = typename C::Tail;

  /// The K steps of one GEMM, from the start of one of its terms.
  template <class Gemm>
  static DEV void load_steps(Chain& b, const ProductParameters& p, int first_step, int row) {
    const Pixel<Gemm> pixel(p, row);
    Cursor<Gemm> cursor;
    cursor.first_channel = 0;
    cursor.enter(p, first_step > 0, pixel);
    NO_UNROLL
    for (int step = first_step; step < Gemm::kSteps; ++step, b.inputs.advance()) {
      b.inputs.claim(GemmTile<Gemm>::kInputBytes);
      cursor.load(b.inputs.address(), pixel, b.inputs.full());
      cursor.advance();
      if (Gemm::kTerms > 1 && step + 1 == Gemm::kFirstTermSteps) cursor.enter(p, true, pixel);
    }
  }

  static DEV void load_inputs(Chain& b) {
    prefetch_map((C::kHasHead ? b.p.head : b.p.body).input_maps[0]);
    wait_for_previous_kernel();
    NO_UNROLL
    for (int round = 0; round < b.work.tiles; ++round) {
      const int row = b.work.origin(round).y;
      if (C::kHasHead) load_steps<Head>(b, b.p.head, 0, row);
      if (Chain::kHeldSteps > 0) load_steps<Body>(b, b.p.body, Chain::kChainedSteps, row);
    }
  }

  /// Fills one slot with `steps` K steps of the columns from `column` on.
  template <class Gemm>
  static DEV void load_slot(Chain& b, const ProductParameters& p, int first_step, int steps, int column) {
    const TileScheduler<Gemm> packed{p};
    const int bytes = packed.weight_bytes(column);
    b.weights.claim(steps * bytes);
    for (int i = 0; i < steps; ++i) {
      load_bytes(b.weights.address() + i * GemmTile<Gemm>::kWeightBytes, packed.weights(first_step + i, column), bytes,
                 b.weights.full());
    }
    b.weights.advance();
  }

  static DEV void load_weights(Chain& b) {
    const ChainParameters& p = b.p;
    const int body_table_bytes = b.chunks * GemmTile<Body>::kTableBytes;
    barrier_expect(b.tables_ready, Chain::kHeadTableBytes + Chain::kTailTableBytes + body_table_bytes);
    if (C::kHasHead) load_bytes(b.base + b.head_table_at, p.head.table, Chain::kHeadTableBytes, b.tables_ready);
    if (C::kHasTail) load_bytes(b.base + b.tail_table_at, p.tail.table, Chain::kTailTableBytes, b.tables_ready);
    load_bytes(b.base + b.body_table_at, p.body.table, body_table_bytes, b.tables_ready);
    NO_UNROLL
    for (int round = 0; round < (p.keeps_weights ? 1 : b.work.tiles); ++round) {
      NO_UNROLL
      for (int step = 0; step < C::kHasHead * Head::kSteps; ++step) load_slot<Head>(b, p.head, step, 1, 0);
      NO_UNROLL
      for (int chunk = 0; chunk < b.chunks; ++chunk) {
        load_slot<Body>(b, p.body, 0, Body::kSteps, chunk * Body::kColumns);
        if (C::kHasTail) load_slot<Tail>(b, p.tail, chunk, 1, 0);
      }
    }
  }

  /// Goes through the boxes of each tile: the body's chunks, and then the tail's result.
  struct BoxCursor {
    int round = 0, box = 0;

    DEV bool is_tail(const Chain& b) const { return C::kHasTail && box >= b.chunks; }
    DEV const ProductParameters& gemm(const Chain& b) const { return is_tail(b) ? b.p.tail : b.p.body; }
    DEV int column(const Chain& b) const {
      return is_tail(b) ? (box - b.chunks) * GemmTile<Tail>::kBoxColumns : box * Body::kColumns;
    }
    DEV void advance(const Chain& b) {
      if (++box == b.chunks + Chain::kTailBoxes) box = 0, ++round;
    }
  };

  /// Brings residuals in, and sends results out.
  static DEV void move_boxes(Chain& b) {
    BoxCursor coming, going;
    const auto fill = [&] {
      if (coming.round >= b.work.tiles) return;
      const bool has_residual = coming.is_tail(b) ? Tail::kHasResidual : Body::kHasResidual;
      barrier_expect(b.boxes.full(), has_residual * Chain::kBoxBytes);
      if (has_residual) {
        load_tile(b.boxes.address(), coming.gemm(b).residual_map, coming.column(b), b.work.origin(coming.round).y,
                  b.boxes.full());
      }
      coming.advance(b);
    };
    wait_for_previous_kernel();
    NO_UNROLL
    for (; b.boxes.slot < b.boxes.slots; ++b.boxes.slot) fill();
    NO_UNROLL
    for (b.boxes.slot = 0; going.round < b.work.tiles; going.advance(b), b.boxes.advance()) {
      barrier_wait(b.boxes.empty(), b.boxes.parity);
      if (C::kStoresBody || going.is_tail(b)) {
        store_tile(going.gemm(b).output_map, going.column(b), b.work.origin(going.round).y, b.boxes.address());
        asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
      }
      fill();
    }
  }
};
