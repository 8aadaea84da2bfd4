// The store of a persistent block. A tile passes through a ring in shared memory, which one thread fills with the
// residual and empties into the output, in bulk.
#pragma once

#include "ops/gemm/sm90/block.cuh"
#include "ops/gemm/sm90/epilogue.cuh"

template <class C>
struct StagedStore {
  using Tile = GemmTile<C>;
  using Finisher = Epilogue<C>;
  using Piece = typename Finisher::Piece;

  static DEV u32 box(const Block<C>& b, int buffer, int column) {
    return b.memory.base + b.memory.output_at + buffer * Tile::kTileBytes + column * Tile::kRows * Tile::kOutBytes;
  }

  /// Brings the table and the residual of a tile in.
  static DEV void fill(const Block<C>& b, int round, int buffer) {
    const int2 at = b.work.origin(round);
    const u32 ready = b.memory.ready + 8 * buffer;
    barrier_expect(ready, Tile::kTableBytes + C::kHasResidual * Tile::kTileBytes);
    load_bytes(b.memory.base + b.memory.table_at + buffer * Tile::kTableBytes, b.p.table + at.x * 4 * C::kConstants,
               Tile::kTableBytes, ready);
    if (!C::kHasResidual) return;
    UNROLL
    for (int i = 0; i < C::kColumns; i += Tile::kBoxColumns)
      b.work.load_box(box(b, buffer, i), b.p.residual_map, at, i, ready);
  }

  /// One thread fills the buffers, and sends finished tiles out.
  static DEV void move(const Block<C>& b) {
    const ProductParameters& p = b.p;
    prefetch_map(p.output_map);
    if (C::kHasResidual) prefetch_map(p.residual_map);
    wait_for_previous_kernel();
    for (int round = 0; round < min(b.work.tiles, p.output_buffers); ++round) fill(b, round, round);
    for (int round = 0, buffer = 0, parity = 0; round < b.work.tiles; ++round) {
      const int2 at = b.work.origin(round);
      barrier_wait(b.memory.done + 8 * buffer, parity);
      UNROLL
      for (int i = 0; i < C::kColumns; i += Tile::kBoxColumns) b.work.store_box(p.output_map, at, i, box(b, buffer, i));
      asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
      if (round + p.output_buffers < b.work.tiles) fill(b, round + p.output_buffers, buffer);
      if (++buffer == p.output_buffers) buffer = 0, parity ^= 1;
    }
  }

  static DEV void before_wait(const Block<C>&) {}
  DEV void after_wait(const Block<C>&, int2, int) {}

  /// Turns one piece of a warp's rows from residuals into results, in the swizzled `box` that holds that piece.
  template <class Scheduler>
  static DEV void finish_piece(const ProductParameters& p, const Scheduler& work, const typename Tile::Sums& sums,
                               int piece, char* box, const char* table, int2 at, int warp, Faults& faults) {
    using Chunk = Either<Tile::kOutBytes == 1, uint2, uint4>;
    constexpr int kChunks = sizeof(Piece) / sizeof(Chunk);
    const int lane = threadIdx.x % 32, quarter = lane % 4;
    const int swizzle = C::kBoxBytes == 128 ? lane / 4 * 16 : C::kBoxBytes == 64 ? lane / 8 * 16 : 0;
    const u32 channel = first_channel(piece, quarter, C::kGroup);
    const auto unit = [&](int j) { return (j / 2 * Tile::kPieces + piece) * 2 + j % 2; };
    const auto cell = [&](int j, int chunk) -> Chunk& {
      const int byte = (channel - Tile::box_of(piece) * Tile::kBoxColumns) * Tile::kOutBytes + 16 * chunk;
      return *reinterpret_cast<Chunk*>(box + Tile::unit_row(warp, unit(j)) * C::kBoxBytes + (byte ^ swizzle));
    };
    Piece io[2 * C::kSlabs] = {};
    UNROLL
    for (int i = 0; i < 2 * C::kSlabs * kChunks * C::kHasResidual; ++i) {
      reinterpret_cast<Chunk*>(io)[i] = cell(i / kChunks, i % kChunks);
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto constants = Finisher::load_constants(table, piece, half, quarter);
      UNROLL
      for (int j = 0; j < 2 * C::kSlabs; ++j) {
        Finisher::finish(p, io[j], half, Finisher::gather(sums, unit(j), half),
                         Finisher::gather(sums, unit(j), half, C::kSumSets - 1), constants,
                         work.row(at, Tile::unit_row(warp, unit(j))), work.rows, at.x + channel, faults);
      }
    }
    UNROLL
    for (int i = 0; i < 2 * C::kSlabs * kChunks; ++i) cell(i / kChunks, i % kChunks) = reinterpret_cast<Chunk*>(io)[i];
  }

  DEV void store(const Block<C>& b, const typename Tile::Sums& sums, int round, int2, int warp) {
    const int buffer = u32(round) % b.p.output_buffers;
    const int2 at = b.work.origin(round);
    char* const tile = shared + b.memory.output_at + buffer * Tile::kTileBytes;
    const char* const table = shared + b.memory.table_at + buffer * Tile::kTableBytes;
    Faults faults;
    barrier_wait(b.memory.ready + 8 * buffer, u32(round) / b.p.output_buffers & 1);
    UNROLL
    for (int piece = 0; piece < Tile::kPieces; ++piece) {
      finish_piece(b.p, b.work, sums, piece, tile + Tile::box_of(piece) * Tile::kRows * C::kBoxBytes, table, at, warp,
                   faults);
    }
    publish_to_async_proxy();
    // Every lane arrives: racecheck does not see one lane's arrival as covering the reads of the others.
    barrier_arrive(b.memory.done + 8 * buffer);
    faults.report(b.p.fault_sink);
  }
};
