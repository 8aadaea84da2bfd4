// The store of a block that makes one tile: straight from registers, after split-K has merged the cluster's sums.
#pragma once

#include "ops/gemm/sm90/block.cuh"
#include "ops/gemm/sm90/epilogue.cuh"

template <class C>
struct DirectStore {
  using Tile = GemmTile<C>;
  using Finisher = Epilogue<C>;
  using Piece = typename Finisher::Piece;
  using FourSums = typename Finisher::FourSums;
  /// The units that a warp stores: its own, or those that split-K dealt it.
  static constexpr int kOwnUnits = (Tile::kBlockUnits + Tile::kWarps - 1) / Tile::kWarps;

  /// Unit `i` of those.
  struct OwnUnit {
    int id, piece, row, channel;
    bool inside;

    DEV OwnUnit(const Block<C>& b, int2 at, int warp, int i) {
      id = (warp + i * Tile::kWarps) * C::kSplit + b.work.rank;
      piece = (C::kSplit > 1 ? id : i) / 2 % Tile::kPieces;
      row = at.y +
            (C::kSplit > 1 ? Tile::unit_row(id / Tile::kWarpUnits, id % Tile::kWarpUnits) : Tile::unit_row(warp, i));
      channel = first_channel(u32(at.x) / 32 + piece, threadIdx.x % 4, C::kGroup);
      inside = row < b.work.end_row(at) && channel < b.p.channels && (C::kSplit == 1 || id < Tile::kUnits);
    }

    DEV void copy(const ProductParameters& p, void* to, const void* from) const {
      if (!inside) return;
      if constexpr (C::kRagged) {
        using Element = Either<Tile::kOutBytes == 1, u8, Either<Tile::kOutBytes == 2, u16, u32>>;
        UNROLL
        for (int i = 0; i < 8; ++i) {
          if (channel + i < p.channels) static_cast<Element*>(to)[i] = static_cast<const Element*>(from)[i];
        }
      } else {
        *static_cast<Piece*>(to) = *static_cast<const Piece*>(from);
      }
    }
  };

  /// The residual, and then the results.
  Piece io[kOwnUnits] = {};

  /// One thread brings the table in.
  static DEV void move(const Block<C>& b) {
    const ProductParameters& p = b.p;
    const int2 at = b.work.origin(0);
    barrier_expect(b.memory.ready, Tile::kTableBytes);
    load_bytes(b.memory.base + b.memory.table_at, p.table + at.x * 4 * C::kConstants, Tile::kTableBytes,
               b.memory.ready);
    if (C::kSplit > 1)
      barrier_expect(b.memory.inbox, (Tile::kUnits - b.work.rank + C::kSplit - 1) / C::kSplit * C::kSplit * 1024);
    if (C::kBatched) return;
    // Weights that overflow the ring go to L2; the tiles of one column share that job.
    for (int step = p.stages + at.y / Tile::kRows; step < b.work.steps;
         step += (p.rows + Tile::kRows - 1) / Tile::kRows) {
      prefetch_to_l2(b.work.weights(b.work.first_step + step, at.x), b.work.weight_bytes(at.x));
    }
  }

  static DEV void before_wait(const Block<C>& b) { barrier_wait(b.memory.ready, 0); }

  DEV void after_wait(const Block<C>& b, int2 at, int warp) {
    if constexpr (C::kHasResidual) {
      UNROLL
      for (int i = 0; i < kOwnUnits; ++i) {
        const OwnUnit unit(b, at, warp, i);
        unit.copy(b.p, &io[i], b.p.residual + unit.row * b.p.residual_pitch + unit.channel * Tile::kOutBytes);
      }
    }
  }

  DEV void store(const Block<C>& b, const typename Tile::Sums& sums, int /*round*/, int2 at, int warp) {
    const int lane = threadIdx.x % 32;
    if constexpr (C::kSplit > 1) {  // Partial sums go to their owners; the data itself signals the barrier.
      // Every inbox is open. No sooner: racecheck holds this wait until the loader has left, which waits for the
      // products.
      asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
      UNROLL
      for (int i = 0; i < 2 * Tile::kWarpUnits; ++i) {
        const u32 id = warp * Tile::kWarpUnits + i / 2, slot = id / C::kSplit * C::kSplit + b.work.rank;
        const FourSums part = Finisher::gather(sums, i / 2, i % 2);
        send_to_block(id % C::kSplit, b.memory.base + b.memory.output_at + slot * 1024 + i % 2 * 512 + lane * 16,
                      b.memory.inbox, reinterpret_cast<const u32*>(part.at));
      }
      barrier_wait(b.memory.inbox, 0);
    }
    Faults faults;
    UNROLL
    for (int i = 0; i < kOwnUnits; ++i) {
      const OwnUnit unit(b, at, warp, i);
      if (C::kSplit > 1 && unit.id >= Tile::kUnits) break;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const char* slots = shared + b.memory.output_at + (warp + i * Tile::kWarps) * C::kSplit * 1024 + 512 * half;
        const FourSums* parts = reinterpret_cast<const FourSums*>(slots) + lane;
        FourSums total = C::kSplit > 1 ? parts[0] : Finisher::gather(sums, i, half);
        UNROLL
        for (int j = 1; j < C::kSplit; ++j) {
          const FourSums more = parts[64 * j];
          UNROLL
          for (int v = 0; v < 4; ++v) total.at[v] += more.at[v];
        }
        const auto constants = Finisher::load_constants(shared + b.memory.table_at, unit.piece, half, lane % 4);
        Finisher::finish(b.p, io[i], half, total,
                         C::kSumSets > 1 ? Finisher::gather(sums, i, half, C::kSumSets - 1) : total, constants,
                         unit.row, b.work.end_row(at), unit.channel, faults);
      }
      unit.copy(b.p, b.p.output + unit.row * b.p.output_pitch + unit.channel * Tile::kOutBytes, &io[i]);
    }
    faults.report(b.p.fault_sink);
  }
};
