// A product in tiles of TILE_M by TILE_N, on TENSOR_CORES or else in true FP32. Slabs of 128 bytes of K pass through
// STAGES buffers in shared memory. With SPLITS, the blocks along y each sum a part of K into the workspace.
#include "device/mma.cuh"

constexpr int kThreads = WARPS_M * WARPS_N * 32;
constexpr int kWarpM = TILE_M / WARPS_M, kWarpN = TILE_N / WARPS_N;
constexpr int kChunk = 16 / sizeof(A), kSlab = 8 * kChunk;  // In elements.
constexpr int kRowsOfB = B_ALONG_N ? kSlab : TILE_N;
constexpr int kStageBytes = (TILE_M + (B_ALONG_N ? divide_up(TILE_N, kSlab) * kSlab : TILE_N)) * kPitch;
constexpr int kSumPitch = TILE_N + 8;

/// Fills 16 bytes of shared memory in pieces of kWidth elements. `locate(e, offset)` says where element e is, or that
/// it is `kAbsent` instead.
template <int kWidth, int kAbsent, class T, class Locate>
DEV void copy_chunk(char* to, const T* data, Locate locate) {
  constexpr int kBytes = kWidth * sizeof(T);
  Vec<T, kChunk> gathered;
  UNROLL
  for (int e = 0; e < kChunk; e += kWidth) {
    int offset;
    const bool present = locate(e, offset);
    if constexpr (kBytes < 4) {
      UNROLL
      for (int j = 0; j < kWidth; ++j) gathered.at[e + j] = present ? data[offset + j] : convert<T>(kAbsent);
    } else if (kAbsent == 0 || present) {
      copy_async<kBytes>(to + e * sizeof(T), data + offset, present);
    } else {
      fill<kWidth>(gathered.at, convert<T>(kAbsent));
      store_raw(reinterpret_cast<T*>(to) + e, reinterpret_cast<const Vec<T, kWidth>&>(gathered));
    }
  }
  if constexpr (kBytes < 4) store_raw(reinterpret_cast<T*>(to), gathered);
}

/// A thread copies one chunk of every so many rows. Rows beyond the matrices are not read.
struct Loader {
  static constexpr int kRowStep = kThreads / 8, kRowsA = TILE_M / kRowStep, kRowsB = TILE_N / kRowStep;
  static_assert(kRowStep % 8 == 0);
  const Params& p;
  const Geometry& geometry;
  const int m, n, row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  Geometry::Row rows[kRowsA];

  DEV Loader(const Params& params, const Geometry& shape, int first_m, int first_n)
      : p(params), geometry(shape), m(first_m), n(first_n) {
    UNROLL
    for (int j = 0; j < kRowsA; ++j) rows[j] = geometry.a_row(m + row + j * kRowStep);
  }

  DEV void load_a(int slab, char* stage) const {
    char* to = stage + tile_offset<TILE_M>(row, chunk);
    UNROLL
    for (int j = 0; j < kRowsA; ++j) {
      copy_chunk<A_WIDTH, PAD_VALUE>(to + j * kRowStep * kPitch, A_DATA, [&](int e, int& offset) INLINED {
        const Geometry::Tap tap = geometry.tap(slab * kSlab + chunk * kChunk + e);
        offset = rows[j].offset + tap.a;
        return geometry.inside(rows[j], tap) & (j * kRowStep < M - m - row);
      });
    }
  }

#ifdef B_DECODE
  // Reading from a clamped place, rather than in a branch, lets all the loads start together.
  DEV void load_b(int slab, char* stage) const {
    Wide<B> values[kRowsB][kChunk];
    UNROLL
    for (int j = 0; j < kRowsB; ++j) {
      UNROLL
      for (int e = 0; e < kChunk; e += B_WIDTH) {
        const int k = slab * kSlab + chunk * kChunk + e;
        B_DECODE(p, geometry.b_row(min(n + row + j * kRowStep, N - 1)) + min(k, K - B_WIDTH), values[j] + e);
        if (K % kSlab != 0 && k >= K) fill<B_WIDTH>(values[j] + e, 0);
      }
    }
    char* to = stage + TILE_M * kPitch + tile_offset<TILE_N>(row, chunk);
    UNROLL
    for (int j = 0; j < kRowsB; ++j) store<kChunk>(reinterpret_cast<B*>(to + j * kRowStep * kPitch), values[j]);
  }
#else
  DEV void load_b(int slab, char* stage) const {
    UNROLL
    for (int j = 0; j < kRowsB; ++j) {
      constexpr int kAcross = B_ALONG_N ? TILE_N / kChunk : 8;
      const int line = threadIdx.x / kAcross + j * (kThreads / kAcross), first = threadIdx.x % kAcross * kChunk;
      char* to = stage + TILE_M * kPitch + tile_offset<kRowsOfB>(line, threadIdx.x % kAcross);
      copy_chunk<B_WIDTH, 0>(to, B_DATA, [&](int e, int& offset) INLINED {
        const Geometry::Tap tap = geometry.tap(slab * kSlab + (B_ALONG_N ? line : first + e));
        const int column = n + (B_ALONG_N ? first + e : line);
        offset = geometry.b_row(column) + tap.b;
        return tap.exists & (column < N);
      });
    }
  }
#endif
};

#if TENSOR_CORES

/// One warp's part of the tile, from row `m` and column `n` on.
struct Accumulators {
  Sum sums[kWarpM / 16][kWarpN / 8][4] = {};

  DEV void add(const char* a, const char* b, int m, int n) {
    UNROLL
    for (int step = 0; step < smaller(4, divide_up(MOST_K, 2 * kChunk)); ++step) {
      u32 left[kWarpM / 16][4], right[4];
      UNROLL
      for (int i = 0; i < kWarpM / 16; ++i) {
        load_matrices(left[i], tile_place<TILE_M>(a, a_lane_offset<TILE_M>(m), i * 16, step * 2));
        if (kSame<A, f32>) round_to_tf32(left[i]);
      }
      UNROLL
      for (int j = 0; j < kWarpN / 16; ++j) {
        if constexpr (!B_ALONG_N) {
          load_matrices(right, tile_place<TILE_N>(b, b_lane_offset<TILE_N>(n), j * 16, step * 2));
        } else if constexpr (sizeof(B) == 2) {
          load_matrices<true>(right, tile_place<kSlab>(b, a_lane_offset<kSlab>(0, n / kChunk), step * 16, j * 2));
        } else {
          UNROLL
          for (int r = 0; r < 4; ++r) {
            const int line = step * 8 + r % 2 * 4 + threadIdx.x % 4,
                      column = n + j * 16 + r / 2 * 8 + threadIdx.x / 4 % 8;
            right[r] = reinterpret_cast<const u32*>(b + tile_offset<kSlab>(line, column / 4))[column % 4];
          }
        }
        if (kSame<A, f32>) round_to_tf32(right);
        UNROLL
        for (int i = 0; i < kWarpM / 16; ++i) {
          mma<A, B>(sums[i][2 * j], left[i], right);
          mma<A, B>(sums[i][2 * j + 1], left[i], right + 2);
        }
      }
    }
  }

  DEV void save(Sum* tile) const {
    tile += threadIdx.x / 4 % 8 * kSumPitch + threadIdx.x % 4 * 2;
    UNROLL
    for (int i = 0; i < kWarpM / 8; ++i) {
      UNROLL
      for (int j = 0; j < kWarpN / 8; ++j) store<2>(tile + i * 8 * kSumPitch + j * 8, sums[i / 2][j] + i % 2 * 2);
    }
  }
};

#else

/// The lanes form 4 rows and 8 columns, ordered so that pairs of them share each 16-byte read.
struct Accumulators {
  static constexpr int kM = kWarpM / 4, kN = kWarpN / 8;
  const int lane_m = threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2, lane_n = threadIdx.x / 2 % 8;
  f32 sums[kM][kN] = {};

  DEV int column(int j) const { return B_ALONG_N ? j / 4 * 32 + lane_n * 4 + j % 4 : j * 8 + lane_n; }

  DEV void add(const char* a, const char* b, int m, int n) {
    const auto read = [](const char* from, f32* values)
                          INLINED { load<4>(reinterpret_cast<const f32*>(from), values); };
    const u32 from_a = tile_offset<TILE_M>(m + lane_m, 0);
    const u32 from_b = B_ALONG_N ? tile_offset<kSlab>(0, n / 4 + lane_n) : tile_offset<TILE_N>(n + lane_n, 0);
#pragma unroll(kM* kN > 32 ? 4 : 8)
    for (u32 k = 0; k < smaller(kSlab, MOST_K); k += 4) {
      f32 left[kM][4];
      UNROLL
      for (int i = 0; i < kM; ++i) read(tile_place<TILE_M>(a, from_a ^ k * 4, i * 4, 0), left[i]);
      UNROLL
      for (int j = 0; j < kN; ++j) {
        // Four depths of column j, or four columns at depth j % 4.
        f32 right[4];
        read(B_ALONG_N ? tile_place<kSlab>(b + k / 8 * 8 * kPitch, from_b, k % 8 + j % 4, j / 4 * 8)
                       : tile_place<TILE_N>(b, from_b ^ k * 4, j * 8, 0),
             right);
        UNROLL
        for (int e = 0; e < 4; ++e) {
          UNROLL
          for (int i = 0; i < kM; ++i)
            sums[i][B_ALONG_N ? j / 4 * 4 + e : j] += left[i][B_ALONG_N ? j % 4 : e] * right[e];
        }
      }
    }
  }

  DEV void save(f32* tile) const {
    UNROLL
    for (int i = 0; i < kM; ++i) {
      UNROLL
      for (int j = 0; j < kN; ++j) tile[(i * 4 + lane_m) * kSumPitch + column(j)] = sums[i][j];
    }
  }
};

#endif

/// Runs the epilogue on the tile's sums, a few vectors at a time so that their operands are fetched together.
DEV void write_tile(const Params& p, const Geometry& geometry, const Sum* tile, int m, int n) {
  constexpr int kAcross = TILE_N / WIDTH, kTurns = TILE_M * kAcross / kThreads, kTogether = smaller(kTurns, 4);
  NO_UNROLL
  for (int turn = 0; turn < kTurns; turn += kTogether) {
    Extras<WIDTH> extras[kTogether];
    int at[kTogether], place[kTogether];
    UNROLL
    for (int j = 0; j < kTogether; ++j) {
      const int item = threadIdx.x + (turn + j) * kThreads, row = u32(item) / kAcross,
                column = u32(item) % kAcross * WIDTH;
      const int start = geometry.result_row(m + row);
      at[j] = m + row < M && n + column < N && start >= 0 ? start + n + column : -1;
      place[j] = row * kSumPitch + column;
      if (SPLITS == 1) fetch(p, max(at[j], 0), extras[j]);
    }
    UNROLL
    for (int j = 0; j < kTogether; ++j) {
      if (at[j] < 0) continue;
      Sum sums[WIDTH];
      load<WIDTH>(tile + place[j], sums);
      if (SPLITS == 1)
        write(p, at[j], extras[j], sums);
      else
        store<WIDTH>(static_cast<Sum*>(p.workspace) + blockIdx.y * u64(COUNT) + at[j], sums);
    }
  }
}

KERNEL(product, kThreads) {
  const Piece piece(p, blockIdx.x, divide_up(M, TILE_M), divide_up(N, TILE_N));
  const Geometry geometry(p, piece.batch);
  const int m = piece.row * TILE_M, n = piece.column * TILE_N;
  const int warp_m = threadIdx.x / 32 / WARPS_N * kWarpM, warp_n = threadIdx.x / 32 % WARPS_N * kWarpN;
  const int all = divide_up(K, kSlab), first = SPLITS > 1 ? all * blockIdx.y / SPLITS : 0;
  const int slabs = SPLITS > 1 ? all * (blockIdx.y + 1) / SPLITS - first : all;
  const Loader loader(p, geometry, m, n);
  Accumulators accumulators;
  // Weights set out while the previous kernel still runs.
  NO_UNROLL
  for (int slab = 0; B_CONSTANT && slab < min(STAGES - 1, slabs); ++slab) {
    loader.load_b(first + slab, shared_memory + slab * kStageBytes);
  }
  begin(p);
  NO_UNROLL
  for (int slab = 1 - STAGES, stage = 0; slab < slabs; ++slab) {
    if (slab >= 0) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
    }
    if (slab + STAGES - 1 < slabs) {
      char* to = shared_memory + stage * kStageBytes;
      loader.load_a(first + slab + STAGES - 1, to);
      if (!B_CONSTANT || slab >= 0) loader.load_b(first + slab + STAGES - 1, to);
    }
    commit_copies();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    if (slab < 0) continue;
    const char* a = shared_memory + stage * kStageBytes;
    accumulators.add(a, a + TILE_M * kPitch, warp_m, warp_n);
  }
  __syncthreads();
  Sum* tile = reinterpret_cast<Sum*>(shared_memory);
  accumulators.save(tile + warp_m * kSumPitch + warp_n);
  __syncthreads();
  write_tile(p, geometry, tile, m, n);
}
