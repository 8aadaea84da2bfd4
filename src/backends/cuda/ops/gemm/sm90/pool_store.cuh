// The store of a convolution whose result only a max pool reads. Finished tiles stay in the ring of StagedStore, where
// further warps pool each line as soon as its windows are complete. The config has:
//   kPoolY, kPoolX    PoolAxis
//   kPixels           of the convolution, in one row of the GEMM
//   kChannels         of one pixel
#pragma once

#include "ops/gemm/sm90/staged_store.cuh"

template <class C>
struct PoolStore : StagedStore<C> {
  using Tile = GemmTile<C>;
  using Strip = StripScheduler<C>;
  using Out = typename C::Out;
  static constexpr int kThreads = 32 * C::kMoverWarps, kPixelChunks = C::kChannels * Tile::kOutBytes / 16;

  /// Of each of the elements in two words.
  static DEV u32 larger(u32 a, u32 b) {
    if constexpr (kSame<Out, f16>) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (kSame<Out, bf16>) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return kIsHalf<Out> ? a : kIsSigned<Out> ? __vmaxs4(a, b) : __vmaxu4(a, b);
  }

  /// `row` counts from the start of the ring, and may be one turn further.
  static DEV uint4 load_chunk(const Block<C>& b, u32 row, u32 byte) {
    const u32 ring_rows = b.p.output_buffers * Tile::kRows;
    row -= row >= ring_rows ? ring_rows : 0;
    const u32 swizzle = C::kBoxBytes == 128 ? row % 8 * 16 : C::kBoxBytes == 64 ? row / 2 % 4 * 16 : 0;
    const u32 box = row / Tile::kRows * Tile::kTileBytes + byte / C::kBoxBytes * Tile::kRows * C::kBoxBytes;
    return *reinterpret_cast<const uint4*>(shared + b.memory.output_at + box + row % Tile::kRows * C::kBoxBytes +
                                           (byte % C::kBoxBytes ^ swizzle));
  }

  /// A tap outside the image reads the nearest pixel, which is in the window anyway.
  static DEV void pool_line(const Block<C>& b, u32 line, int thread) {
    constexpr PoolAxis kY = C::kPoolY, kX = C::kPoolX;
    const int top = line % kY.out * kY.stride - kY.pad;
    const u32 first_row = u32(Strip::first_row(line) - b.work.start) % (b.p.output_buffers * Tile::kRows);
    NO_UNROLL
    for (u32 item = thread; item < kX.out * kPixelChunks; item += kThreads) {
      const int x = item / kPixelChunks, byte = item % kPixelChunks * 16;
      uint4 best;
      UNROLL
      for (int tap = 0; tap < kY.kernel * kX.kernel; ++tap) {
        const int down = min(max(top + tap / kX.kernel, 0), kY.in - 1) - max(top, 0);
        const u32 across = min(max(x * kX.stride - kX.pad + tap % kX.kernel, 0), kX.in - 1);
        const uint4 next = load_chunk(b, first_row + down * Strip::kLineRows + across / C::kPixels,
                                      across % C::kPixels * kPixelChunks * 16 + byte);
        best = tap == 0 ? next
                        : uint4{larger(best.x, next.x), larger(best.y, next.y), larger(best.z, next.z),
                                larger(best.w, next.w)};
      }
      *reinterpret_cast<uint4*>(b.p.ending_output + (i64(line) * kX.out + x) * b.p.ending_pitch + byte) = best;
    }
  }

  static DEV void move(const Block<C>& b) {
    const int thread = threadIdx.x - (Tile::kThreads - kThreads), buffers = b.p.output_buffers;
    wait_for_previous_kernel();
    // Every thread arrives: racecheck does not see one thread's arrival as covering the reads of the others.
    const auto release = [&](int round, int buffer) {
      thread == 0 ? StagedStore<C>::fill(b, round, buffer) : barrier_arrive(b.memory.ready + 8 * buffer);
    };
    for (int round = 0; round < min(b.work.tiles, buffers); ++round) release(round, round);
    int finished = 0, reused = 0;  // Counts of tiles.
    const auto reuse_before = [&](int row) {
      const int end = min(finished, row / Tile::kRows);
      if (end > reused) asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
      for (; reused < end; ++reused) {
        if (reused + buffers < b.work.tiles) release(reused + buffers, reused % buffers);
      }
      __syncwarp();
    };
    __syncwarp();
    NO_UNROLL
    for (u32 line = b.work.first_line; line < b.work.end_line; ++line) {
      const int first = Strip::first_row(line) - b.work.start, end = Strip::end_row(line) - b.work.start;
      for (reuse_before(first); finished * Tile::kRows < end; reuse_before(first)) {
        barrier_wait(b.memory.done + 8 * (finished % buffers), finished / buffers & 1);
        ++finished;
      }
      pool_line(b, line, thread);
    }
  }
};
