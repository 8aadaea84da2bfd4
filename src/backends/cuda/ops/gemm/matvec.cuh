// A few rows times a matrix of weights. A block makes kTiles tiles of 16 results, and kSplit warps share the K of each.
// Weights are fetched kDepth steps ahead of their use, and the first are on their way while the previous kernel still
// runs. In a step, lane l takes chunk l % 4 of four, for results l / 4 and 8 further.
#pragma once

#include "ops/gemm/matvec_rows.cuh"

/// The weights are the instruction's 16 rows, and our rows its 8 columns. Any order of K will do, if both agree.
template <class C>
struct TensorSums {
  using Layout = MatvecLayout<C>;
  using A = typename C::A;

  f32 sums[2][4] = {};

  DEV void add(const Chunk<C> (&weights)[2], int step, int rows) {
    const int row = threadIdx.x % 32 / 4;
    UNROLL
    for (int unit = 0; unit < Layout::kUnits; ++unit) {
      Vec<u32, 4> x = {};
      if (row < rows) x = load_raw<4>(staged<C, u32>(row, step, unit, threadIdx.x % 4));
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 left[4] = {weights[0].pair(unit, 2 * half), weights[1].pair(unit, 2 * half),
                             weights[0].pair(unit, 2 * half + 1), weights[1].pair(unit, 2 * half + 1)};
        mma<A, A>(sums[half], left, x.at + 2 * half);
      }
    }
  }

  DEV void save(f32 (&tile)[C::kRows][16], int rows) const {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = threadIdx.x % 4 * 2 + i % 2;
      if (row < rows) tile[row][threadIdx.x % 32 / 4 + i / 2 * 8] = sums[0][i] + sums[1][i];
    }
  }
};

/// In true FP32.
template <class C>
struct PlainSums {
  using Layout = MatvecLayout<C>;

  f32 sums[C::kRows][2] = {};

  DEV void add(const Chunk<C> (&weights)[2], int step, int rows) {
    UNROLL
    for (int unit = 0; unit < Layout::kUnits; ++unit) {
      f32 right[2][4];
      UNROLL
      for (int i = 0; i < 8; ++i) right[i / 4][i % 4] = weights[i / 4].element(4 * unit + i % 4);
      UNROLL
      for (int row = 0; row < C::kRows; ++row) {
        if (row > 0 && row >= rows) break;
        f32 x[4];
        load<4>(staged<C, f32>(row, step, unit, threadIdx.x % 4), x);
        UNROLL
        for (int i = 0; i < 8; ++i) sums[row][i % 2] = fmaf(x[i / 2], right[i % 2][i / 2], sums[row][i % 2]);
      }
    }
  }

  DEV void save(f32 (&tile)[C::kRows][16], int rows) const {
    UNROLL
    for (int i = 0; i < 2 * C::kRows; ++i) {
      if (i / 2 >= rows) break;
      f32 sum = sums[i / 2][i % 2];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (threadIdx.x % 4 == 0) tile[i / 2][threadIdx.x % 32 / 4 + i % 2 * 8] = sum;
    }
  }
};

template <class C>
struct Matvec : Bounds<MatvecLayout<C>::kThreads, 1024 / MatvecLayout<C>::kThreads> {
  using Layout = MatvecLayout<C>;

  static DEV void run(const C& p) {
    __shared__ f32 partial[Layout::kWarps][C::kRows][16];
    const int passes = divide_up(p.m(), C::kRows), first_row = passes == 1 ? 0 : blockIdx.x % passes * C::kRows;
    const int rows = min(C::kRows, p.m() - first_row),
              first_n = (passes == 1 ? blockIdx.x : blockIdx.x / passes) * Layout::kColumns;
    const WeightStream<C> weights(p, first_n);
    RowStager<C> stager(p, first_row, rows);
    p.begin();

    const int column = threadIdx.x % Layout::kColumns, n = first_n + column, own_row = threadIdx.x / Layout::kColumns;
    Extras<C, 1> extras;
    // Outside any branch, so that the loads of the rows need not wait for it.
    p.fetch((first_row + min(own_row, rows - 1)) * C::kN + min(n, C::kN - 1), extras);
    stager.run();
    weights.wait_for_scales();
    __syncthreads();
    Either<kIsHalf<typename C::A>, TensorSums<C>, PlainSums<C>> sums;
    weights.multiply(sums, rows);
    sums.save(partial[threadIdx.x / 32], rows);
    __syncthreads();

    for (int row = own_row; row < rows && n < C::kN; row += Layout::kThreads / Layout::kColumns) {
      if (row != own_row) p.fetch((first_row + row) * C::kN + n, extras);
      f32 sum = 0;
      UNROLL
      for (int part = 0; part < C::kSplit; ++part) sum += partial[column / 16 * C::kSplit + part][row][column % 16];
      p.write((first_row + row) * C::kN + n, extras, &sum);
    }
  }
};
