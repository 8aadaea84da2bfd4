// The store of a GEMM whose rows a Norm reads. A cluster holds whole rows in its registers, and its blocks trade each
// row's mean and squared deviations. The config has:
//   kCluster                blocks side by side, which have all the columns between them
//   kStoresSums             whether the GEMM's own result is stored too
//   kRms, epsilon()
//   kNormOperands           0, 1 for a gain, or 2 for a gain and a bias, of the types Gain and Bias
//   kNormReportsOverflow
#pragma once

#include "ops/gemm/sm90/direct_store.cuh"

template <class C>
struct NormStore : DirectStore<C> {
  using Base = DirectStore<C>;
  using Tile = GemmTile<C>;
  using Finisher = Epilogue<C>;
  using Out = typename C::Out;
  using Base::io;

  /// Of a thread's two rows, over some of the columns.
  struct alignas(16) Moments {
    f32 mean[2], squares[2];
  };
  /// For one thread's eight channels of a piece.
  struct alignas(16) Affine {
    f32 gain[8], bias[8];
  };
  static constexpr int kRowPairs = Tile::kRows / 2;

  static DEV Moments* inbox(const Block<C>& b) { return reinterpret_cast<Moments*>(shared + b.memory.output_at); }
  static DEV Affine* affine(const Block<C>& b) { return reinterpret_cast<Affine*>(inbox(b) + C::kCluster * kRowPairs); }

  static DEV void before_wait(const Block<C>& b) {
    const u32 first_piece = b.work.origin(0).x / 32;
    for (u32 i = threadIdx.x; i < C::kColumns; i += 32 * Tile::kWarps) {
      const int channel = first_channel(first_piece + i / 32, i / 8 % 4, C::kGroup) + i % 8;
      const auto* gain = static_cast<const typename C::Gain*>(b.p.ending_inputs[0]);
      const auto* bias = static_cast<const typename C::Bias*>(b.p.ending_inputs[1]);
      affine(b)[i / 8].gain[i % 8] = C::kNormOperands > 0 ? widen(gain[channel]) : 1;
      affine(b)[i / 8].bias[i % 8] = C::kNormOperands > 1 ? widen(bias[channel]) : 0;
    }
    if (C::kCluster > 1 && threadIdx.x == 0) barrier_expect(b.memory.inbox, C::kCluster * kRowPairs * sizeof(Moments));
    asm volatile("bar.sync 1, %0;" ::"n"(32 * Tile::kWarps) : "memory");
    Base::before_wait(b);
  }

  /// The sum over a row's four threads of `term` of each of its elements.
  template <class Term>
  DEV f32 row_sum(int row, Term term) const {
    f32 sums[2] = {};
    UNROLL
    for (int i = 0; i < Tile::kPieces * 8; ++i) sums[i % 2] += term(unpack<Out>(io[i / 8 * 2 + row].words, i % 8));
    f32 sum = sums[0] + sums[1];
    sum += __shfl_xor_sync(~0u, sum, 1);
    return sum + __shfl_xor_sync(~0u, sum, 2);
  }

  DEV Moments own_moments() const {
    Moments own;
    UNROLL
    for (int row = 0; row < 2; ++row) {
      const f32 mean = own.mean[row] = C::kRms ? 0 : row_sum(row, [](f32 x) { return x; }) * (1.f / C::kColumns);
      own.squares[row] = row_sum(row, [&](f32 x) { return (x - mean) * (x - mean); });
    }
    return own;
  }

  static DEV Moments merge_over_cluster(const Block<C>& b, const Moments& own, int2 at) {
    const int pair = threadIdx.x / 4;
    const u32 slot = b.memory.base + b.memory.output_at + (at.x / C::kColumns * kRowPairs + pair) * sizeof(Moments);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    for (int block = threadIdx.x % 4; block < C::kCluster; block += 4)
      send_to_block(block, slot, b.memory.inbox, reinterpret_cast<const u32*>(&own));
    barrier_wait(b.memory.inbox, 0);
    Moments parts[C::kCluster], all = {};
    UNROLL
    for (int block = 0; block < C::kCluster; ++block) parts[block] = inbox(b)[block * kRowPairs + pair];
    UNROLL
    for (int row = 0; row < 2; ++row) {
      UNROLL
      for (const Moments& part : parts) all.mean[row] += part.mean[row] * (1.f / C::kCluster);
      UNROLL
      for (const Moments& part : parts) {
        const f32 apart = part.mean[row] - all.mean[row];
        all.squares[row] += part.squares[row] + C::kColumns * apart * apart;
      }
    }
    return all;
  }

  DEV void store(const Block<C>& b, const typename Tile::Sums& sums, int /*round*/, int2 at, int warp) {
    const ProductParameters& p = b.p;
    const int quarter = threadIdx.x % 4;
    Faults faults;
    UNROLL
    for (int i = 0; i < Base::kOwnUnits; ++i) {
      const typename Base::OwnUnit unit(b, at, warp, i);
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto own = Finisher::gather(sums, i, half);
        Finisher::finish(p, io[i], half, own, own,
                         Finisher::load_constants(shared + b.memory.table_at, unit.piece, half, quarter), unit.row,
                         b.work.rows, unit.channel, faults);
      }
      if (C::kStoresSums) unit.copy(p, p.output + unit.row * p.output_pitch + unit.channel * Tile::kOutBytes, &io[i]);
    }
    Moments moments = own_moments();
    if constexpr (C::kCluster > 1) moments = merge_over_cluster(b, moments, at);
    f32 scale[2];
    UNROLL
    for (int row = 0; row < 2; ++row)
      scale[row] = rsqrtf(moments.squares[row] * (1.f / (C::kColumns * C::kCluster)) + f32(C::epsilon()));
    UNROLL
    for (int i = 0; i < Base::kOwnUnits; ++i) {
      const typename Base::OwnUnit unit(b, at, warp, i);
      const Affine& by = affine(b)[unit.piece * 4 + quarter];
      Faults found = faults;
      f32 y[8];
      UNROLL
      for (int j = 0; j < 8; ++j) {
        y[j] = (unpack<Out>(io[i].words, j) - moments.mean[i % 2]) * scale[i % 2] * by.gain[j] + by.bias[j];
        if (C::kNormReportsOverflow) found.note_rounding<Out>(y[j]);
      }
      if (!unit.inside) continue;
      faults = found;
      ::store<8>(reinterpret_cast<Out*>(p.ending_output + unit.row * p.ending_pitch) + unit.channel, y);
    }
    faults.report(p.fault_sink);
  }
};
