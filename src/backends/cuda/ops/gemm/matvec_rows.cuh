// The left operand of matvec.cuh, staged in shared memory behind the weights, and perhaps normalised on its way.
#pragma once

#include "ops/gemm/matvec_weights.cuh"

/// The units that a warp reads together are neighbours.
template <class C, class T>
DEV T* staged(int row, int step, int unit, int chunk) {
  using Layout = MatvecLayout<C>;
  return reinterpret_cast<T*>(shared_memory + WeightStream<C>::kBytes + row * C::kRowPitch +
                              ((step * Layout::kUnits + unit) * 4 + chunk) * 16);
}

/// The warps form a team for each row, and a thread takes eight elements at a time.
template <class C>
struct RowStager {
  using Layout = MatvecLayout<C>;
  using A = typename C::A;

  const C& p;
  const int team_warps, row, lane;
  const bool has_row;
  const u32 start;
  f32 gain[8], bias[8];

  DEV RowStager(const C& params, int first_row, int rows)
      : p(params),
        team_warps(rows == 1   ? Layout::kWarps
                   : rows == 2 ? Layout::kWarps / 2
                   : rows <= 4 ? Layout::kWarps / 4
                               : Layout::kWarps / 8),
        row(threadIdx.x / 32 >> __ffs(team_warps) - 1),
        lane(threadIdx.x & 32 * team_warps - 1),
        has_row(row < rows),
        start((first_row + row) * C::kK) {
    if (8 * lane < C::kK) read_constants(8 * lane);
  }

  DEV void read_constants(int k) {
    if constexpr (C::kHasGain) p.read_gain(k, gain);
    if constexpr (C::kHasBias) p.read_bias(k, bias);
  }

  /// Calls `visit(k, x)` on the thread's share of its row. The loads of a batch start together.
  template <class Visit>
  DEV void each_eight(Visit visit) const {
    constexpr int kBatch = smaller(divide_up(C::kK, 8 * Layout::kThreads), 2);
    NO_UNROLL
    for (int first = 8 * lane; has_row && first < C::kK; first += kBatch * 256 * team_warps) {
      f32 x[kBatch][8];
      UNROLL
      for (int i = 0; i < kBatch; ++i) p.read_rows(start + min(first + i * 256 * team_warps, C::kK - 8), x[i]);
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (const int k = first + i * 256 * team_warps; k < C::kK) visit(k, x[i]);
      }
    }
  }

  /// The mean of `term(x)` over the row. Each `kSlot` is for one use.
  template <int kSlot, class Term>
  DEV f32 mean_of(Term term) const {
    __shared__ f32 partial[Layout::kWarps];
    f32 sum = 0;
    each_eight([&](int, const f32(&x)[8]) INLINED {
      UNROLL
      for (const f32 value : x) sum += term(value);
    });
    UNROLL
    for (int mask = 1; mask < 32; mask *= 2) sum += __shfl_xor_sync(~0u, sum, mask);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    UNROLL
    for (int warp = 0; warp < Layout::kWarps; ++warp) sum += warp < team_warps ? partial[row * team_warps + warp] : 0;
    return sum * (1.0f / C::kK);
  }

  DEV void put(u32 k, const f32 (&x)[8]) const {
    const f32 paired[8] = {x[0], x[4], x[1], x[5], x[2], x[6], x[3], x[7]};
    UNROLL
    for (int e = 0; e < 8; e += Layout::kUnit) {
      const u32 unit = (k + e) / Layout::kUnit, chunk = unit / Layout::kUnits;
      store<Layout::kUnit>(staged<C, A>(row, chunk / 4, unit % Layout::kUnits, chunk % 4),
                           (Layout::kPairsNibbles ? paired : x) + e);
    }
  }

  DEV void stage_normalized() {
    const f32 mean = C::kRms ? 0 : mean_of<0>([](f32 x) { return x; });
    const f32 factor = rsqrtf(mean_of<1>([&](f32 x) { return (x - mean) * (x - mean); }) + f32(C::epsilon()));
    each_eight([&](int k, f32(&x)[8]) INLINED {
      if (k != 8 * lane) read_constants(k);
      UNROLL
      for (int j = 0; j < 8; ++j) {
        x[j] = (x[j] - mean) * factor;
        if (C::kHasGain) x[j] *= gain[j];
        if (C::kHasBias) x[j] += bias[j];
      }
      if constexpr (kIsHalf<A>) note_roundings<A, 8>(p.faults, x);
      put(k, x);
    });
  }

  DEV void run() {
    if constexpr (C::kNormalizes) {
      stage_normalized();
    } else {
      each_eight([&](int k, f32(&x)[8]) INLINED { put(k, x); });
    }
    if (has_row && C::kK + 8 * lane < 4 * Layout::kSteps * Layout::kChunk) put(C::kK + 8 * lane, {});
  }
};
