// A few rows times a matrix of weights. A block makes TILES tiles of 16 results, and SPLIT warps share the K of each.
// Weights go straight to registers, DEPTH steps ahead of their use, and the first are on their way while the previous
// kernel still runs. In a step, lane l takes chunk l % 4 of four, for results l / 4 and 8 further.
#include "device/mma.cuh"
#include "device/packed.cuh"

constexpr int kWarps = TILES * SPLIT, kThreads = 32 * kWarps;
constexpr int kChunk = 128 / BITS, kChunks = K / kChunk, kSteps = divide_up(kChunks, 4);
static_assert(kWarps >= ROWS);

#include "ops/gemm/matvec_rows.cuh"

#ifdef ROW_BYTES
DEV u64 chunk_offset(u32 n, u32 chunk) { return u64(n) * ROW_BYTES + chunk * 16; }
#endif

/// 16 bytes of one result's weights.
struct Chunk {
  u32 words[4];
#if BITS < 16
  Scale scale;
  u32 zero;
#endif

  /// Past the end it reads the last chunk again, and `clear_if` must follow.
  DEV void fetch(const Params& p, u32 n, u32 chunk) {
    if (kChunks % 4 != 0) chunk = min(chunk, kChunks - 1);
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(WEIGHTS + chunk_offset(n, chunk)));
#if BITS < 16
    const u32 block = n * BLOCKS + chunk / (BLOCK / kChunk);
    scale = SCALES[block];
#ifdef ZEROS
    zero = ZEROS[block];
#else
    zero = 1 << BITS - 1;
#endif
#endif
  }

  DEV void clear_if(bool is_past_end) {
    if (is_past_end) *this = {};
  }

  DEV f32 element(int index) const {
#if BITS < 16
    constexpr int kInWord = 32 / BITS;
    return (biased_code<BITS>(words[index / kInWord], index % kInWord) - __uint_as_float(0x4b000000 | zero)) *
           f32(widen(scale));
#else
    return __uint_as_float(words[index]);
#endif
  }

  /// The 16-bit weights that meet word `j` of a unit of the rows.
  DEV u32 pair(int unit, int j) const {
#if BITS >= 16
    return words[j];
#else
    if constexpr (!kPairsNibbles) return pack_pair<A>(element(8 * unit + 2 * j), element(8 * unit + 2 * j + 1));
    // Under these bits, a nibble is the float16 1024 + nibble.
    constexpr u32 kBias = 0x64006400;
    const f32 wide = widen(scale);
    u32 both = words[unit] >> 4 * j & 0x000f000f | kBias;
    asm("sub.f16x2 %0, %0, %1;" : "+r"(both) : "r"(zero * 0x10001 + kBias));
    asm("mul.f16x2 %0, %0, %1;" : "+r"(both) : "r"(pack_pair<f16>(wide, wide)));
    return both;
#endif
  }
};

/// The weights are the instruction's 16 rows, and our rows its 8 columns. Any order of K will do, if both agree.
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
        mma<A, A>(sums[half], left, x.at + 2 * half);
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

/// One warp's weights, on their way from memory.
struct WeightStream {
  const Params& p;
  const int first_n, first_step = threadIdx.x / 32 % SPLIT;
  Chunk chunks[DEPTH][2];

  DEV WeightStream(const Params& params, int block_n) : p(params), first_n(block_n + threadIdx.x / 32 / SPLIT * 16) {
    UNROLL
    for (int slot = 0; slot < DEPTH; ++slot) fetch(slot, first_step + slot * SPLIT);
  }

  DEV void fetch(int slot, int step) {
    if (step >= kSteps) return;
    UNROLL
    for (int i = 0; i < 2; ++i) {
      chunks[slot][i].fetch(p, min(first_n + int(threadIdx.x % 32 / 4) + 8 * i, N - 1), 4 * step + threadIdx.x % 4);
    }
  }

  template <class Sums>
  DEV void multiply(Sums& sums, int rows) {
    NO_UNROLL
    for (int first = first_step; first < kSteps; first += DEPTH * SPLIT) {
      UNROLL
      for (int slot = 0; slot < DEPTH; ++slot) {
        const int step = first + slot * SPLIT;
        if (kSteps % (DEPTH * SPLIT) != 0 && step >= kSteps) break;
        UNROLL
        for (Chunk& chunk : chunks[slot]) chunk.clear_if(kChunks % 4 != 0 && 4 * step + threadIdx.x % 4 >= kChunks);
        sums.add(chunks[slot], step, rows);
        if (kSteps > DEPTH * SPLIT) fetch(slot, step + DEPTH * SPLIT);
      }
    }
  }
};

KERNEL(matvec, kThreads, 512 / kThreads) {
  constexpr int kColumns = 16 * TILES;
  __shared__ f32 partial[kWarps][ROWS][16];
  const int passes = divide_up(M, ROWS), first_row = passes == 1 ? 0 : blockIdx.x % passes * ROWS;
  const int rows = min(ROWS, M - first_row), first_n = (passes == 1 ? blockIdx.x : blockIdx.x / passes) * kColumns;
  WeightStream weights(p, first_n);
  RowStager stager(p, first_row, rows);
  begin(p);

  const int column = threadIdx.x % kColumns, n = first_n + column, own_row = threadIdx.x / kColumns;
  Extras<1> extras;
  if (own_row < rows && n < N) fetch(p, (first_row + own_row) * N + n, extras);
  stager.run();
  __syncthreads();
  Either<kIsHalf<A>, TensorSums, PlainSums> sums;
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
