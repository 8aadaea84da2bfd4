// A few rows times a matrix of weights. A block makes TILES tiles of 16 results, and SPLIT warps share the K of each.
// Weights are fetched DEPTH steps ahead of their use, and the first are on their way while the previous kernel still
// runs. In a step, lane l takes chunk l % 4 of four, for results l / 4 and 8 further.
#include "device/mma.cuh"
#include "device/packed.cuh"

constexpr int kWarps = TILES * SPLIT, kThreads = 32 * kWarps, kColumns = 16 * TILES;
constexpr int kChunk = 128 / BITS, kChunks = K / kChunk, kSteps = divide_up(kChunks, 4);
constexpr int kRingBytes = DEPTH * kThreads * 32;
/// A unit is 16 bytes of a row. This many meet one chunk of weights.
constexpr int kUnit = 16 / sizeof(A), kUnits = kChunk / kUnit;
/// Whether a word's nibbles are decoded in pairs, which lie four apart.
constexpr bool kPairsNibbles = BITS == 4 && kSame<A, f16>;
static_assert(kWarps >= ROWS);

#include "ops/gemm/matvec_weights.cuh"
// The rows follow the weights in shared memory.
#include "ops/gemm/matvec_rows.cuh"

/// The weights are the instruction's 16 rows, and our rows its 8 columns. Any order of K will do, if both agree.
template <class T>
struct TensorSums {
  f32 sums[2][4] = {};

  DEV void add(const Chunk (&weights)[2], int step, int rows) {
    const int row = threadIdx.x % 32 / 4;
    UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      Vec<u32, 4> x = {};
      if (row < rows) x = load_raw<4>(staged<u32>(row, step, unit, threadIdx.x % 4));
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 left[4] = {weights[0].pair(unit, 2 * half), weights[1].pair(unit, 2 * half),
                             weights[0].pair(unit, 2 * half + 1), weights[1].pair(unit, 2 * half + 1)};
        mma<T, T>(sums[half], left, x.at + 2 * half);
      }
    }
  }

  DEV void save(f32 (&tile)[ROWS][16], int rows) const {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = threadIdx.x % 4 * 2 + i % 2;
      if (row < rows) tile[row][threadIdx.x % 32 / 4 + i / 2 * 8] = sums[0][i] + sums[1][i];
    }
  }
};

/// In true FP32.
struct PlainSums {
  f32 sums[ROWS][2] = {};

  DEV void add(const Chunk (&weights)[2], int step, int rows) {
    UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      f32 right[2][4];
      UNROLL
      for (int i = 0; i < 8; ++i) right[i / 4][i % 4] = weights[i / 4].element(4 * unit + i % 4);
      UNROLL
      for (int row = 0; row < ROWS; ++row) {
        if (row > 0 && row >= rows) break;
        f32 x[4];
        load<4>(staged<f32>(row, step, unit, threadIdx.x % 4), x);
        UNROLL
        for (int i = 0; i < 8; ++i) sums[row][i % 2] = fmaf(x[i / 2], right[i % 2][i / 2], sums[row][i % 2]);
      }
    }
  }

  DEV void save(f32 (&tile)[ROWS][16], int rows) const {
    UNROLL
    for (int i = 0; i < 2 * ROWS; ++i) {
      if (i / 2 >= rows) break;
      f32 sum = sums[i / 2][i % 2];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (threadIdx.x % 4 == 0) tile[i / 2][threadIdx.x % 32 / 4 + i % 2 * 8] = sum;
    }
  }
};

KERNEL(matvec, kThreads, 1024 / kThreads) {
  __shared__ f32 partial[kWarps][ROWS][16];
  const int passes = divide_up(M, ROWS), first_row = passes == 1 ? 0 : blockIdx.x % passes * ROWS;
  const int rows = min(ROWS, M - first_row), first_n = (passes == 1 ? blockIdx.x : blockIdx.x / passes) * kColumns;
  const WeightStream weights(p, first_n);
  RowStager stager(p, first_row, rows);
  begin(p);

  const int column = threadIdx.x % kColumns, n = first_n + column, own_row = threadIdx.x / kColumns;
  Extras<1> extras;
  // Outside any branch, so that the loads of the rows need not wait for it.
  fetch(p, (first_row + min(own_row, rows - 1)) * N + min(n, N - 1), extras);
  stager.run();
  weights.wait_for_scales();
  __syncthreads();
  Either<kIsHalf<A>, TensorSums<A>, PlainSums> sums;
  weights.multiply(sums, rows);
  sums.save(partial[threadIdx.x / 32], rows);
  __syncthreads();

  for (int row = own_row; row < rows && n < N; row += kThreads / kColumns) {
    if (row != own_row) fetch(p, (first_row + row) * N + n, extras);
    f32 sum = 0;
    UNROLL
    for (int part = 0; part < SPLIT; ++part) sum += partial[column / 16 * SPLIT + part][row][column % 16];
    write(p, (first_row + row) * N + n, extras, &sum);
  }
}
