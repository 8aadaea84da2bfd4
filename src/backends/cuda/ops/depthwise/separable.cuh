// A depthwise convolution with the pointwise one before it, the one after it, or both, as in an inverted residual
// block. A block takes a tile of pixels and a slice of the hidden channels, which never leave its shared memory. With a
// projection, the slices of one tile are a cluster, which adds up their sums. The config has:
//   the fields of SeparableLayout, and kThreads
//   expansion(), projection()   weights as [outputs, inputs]; filters() as FP32 [taps, channels]
//   the stages `expanded` and, with a projection, `filtered`: see Generator::define_stage
#pragma once

#include "device/mma.cuh"
#include "device/prelude.cuh"
#include "ops/depthwise/separable_layout.cuh"
#include "ops/gemm/sm90/instructions.cuh"

template <class C>
struct Separable : Bounds<C::kThreads, kiln::cuda::kSeparableThreadsPerSm / C::kThreads> {
  using T = typename C::T;
  using Layout = kiln::cuda::SeparableLayout;
  static constexpr Layout kLayout = {C::kInputs,  C::kHidden,        C::kOutputs, C::kKernelY, C::kKernelX, C::kStrideY,
                                     C::kStrideX, C::kConstantBytes, C::kTileY,   C::kTileX,   C::kSlices};
  static constexpr bool kExpands = C::kInputs > 0, kProjects = C::kOutputs > 0;
  static constexpr int kCluster = kProjects ? C::kSlices : 1, kStrip = kLayout.strip(C::kThreads);
  static constexpr int kSlice = kLayout.slice(), kPairs = kSlice / 2, kPitch = Layout::pitch(kSlice);
  static constexpr int kSpanX = kLayout.span_x(), kWindowPixels = kLayout.span_y() * kSpanX;
  static constexpr int kWindowRows = kLayout.window_rows(), kPixels = kLayout.pixels();
  static constexpr int kOwnPixels = kLayout.own_pixels(), kSumsPitch = kLayout.sums_pitch();
  static constexpr int kInputAt = kLayout.input_at(), kExpansionAt = kLayout.expansion_at();
  static constexpr int kFilteredAt = kLayout.filtered_at(), kProjectionAt = kLayout.projection_at();
  static constexpr int kSumsAt = kLayout.sums_at(), kFiltersAt = kLayout.filters_at();
  static constexpr int kConstantsAt = kLayout.constants_at(), kBarrierAt = kLayout.barrier_at();

  /// For two neighbouring channels.
  struct alignas(8) Constants {
    typename C::ExpandedConstants expanded;
    typename C::FilteredConstants filtered;
  };
  static_assert(sizeof(Constants) <= 2 * C::kConstantBytes);

  const C& p;
  const Axis down = p.axes().at[0], across = p.axes().at[1];
  const u32 tiles_x = divide_up(across.out, C::kTileX), tiles_y = divide_up(down.out, C::kTileY);
  const int slice = blockIdx.x % C::kSlices, first_channel = slice * kSlice;
  const u32 tile = blockIdx.x / C::kSlices;
  const int image = tile / tiles_x / tiles_y, top = tile / tiles_x % tiles_y * C::kTileY;
  const int left = tile % tiles_x * C::kTileX;

  DEV Separable(const C& config) : p(config) {}

  static DEV Constants* constants() { return reinterpret_cast<Constants*>(shared_memory + kConstantsAt); }

  /// Where a pixel of the tile's window lies in the input, or -1 if it is padding.
  DEV int input_offset(u32 pixel) const {
    const u32 y = top * C::kStrideY - down.pad + pixel / kSpanX, x = left * C::kStrideX - across.pad + pixel % kSpanX;
    const bool is_inside = pixel < kWindowPixels && y < down.in && x < across.in;
    return is_inside ? image * p.image_stride() + int(y) * down.pitch + int(x) * across.pitch : -1;
  }

  /// The index in the result of a pixel of the tile, or -1 if it overhangs.
  DEV int result_index(u32 pixel, int channels) const {
    const int y = top + pixel / C::kTileX, x = left + pixel % C::kTileX;
    return pixel < kPixels && y < down.out && x < across.out ? ((image * down.out + y) * across.out + x) * channels
                                                             : -1;
  }

  /// `row_offset` gives -1 for a row of zeros, and rows have zeros from the column `end` on.
  template <int kRows, int kColumns, class RowOffset>
  static DEV void copy_matrix(int to, const T* from, int end, RowOffset row_offset) {
    constexpr u32 kChunks = Layout::padded(kColumns) / 8;
    for (u32 i = threadIdx.x; i < kRows * kChunks; i += C::kThreads) {
      const int offset = row_offset(i / kChunks), column = i % kChunks * 8;
      copy_async<16>(shared_memory + to + i / kChunks * Layout::pitch(kColumns) + 2 * column, from + offset + column,
                     offset >= 0 && column < end);
    }
  }

  DEV void copy_weights() const {
    const int channels = C::kHidden - first_channel;
    if constexpr (kExpands) {
      copy_matrix<kSlice, C::kInputs>(kExpansionAt, p.expansion(), C::kInputs, [&](int row) INLINED {
        return row < channels ? (first_channel + row) * C::kInputs : -1;
      });
    }
    if constexpr (kProjects) {
      copy_matrix<Layout::padded(C::kOutputs), kSlice>(kProjectionAt, p.projection(), channels, [&](int row) INLINED {
        return row < C::kOutputs ? row * C::kHidden + first_channel : -1;
      });
    }
    for (u32 i = 4 * threadIdx.x; i < C::kKernelY * C::kKernelX * kSlice; i += 4 * C::kThreads) {
      copy_async<16>(shared_memory + kFiltersAt + 4 * i,
                     p.filters() + i / kSlice * C::kHidden + first_channel + i % kSlice, int(i % kSlice) < channels);
    }
    for (int pair = threadIdx.x; pair < kPairs; pair += C::kThreads) {
      const u32 channel = min(first_channel + 2 * pair, C::kHidden - 2);
      Constants both;
      if constexpr (kExpands) p.fetch_expanded(channel, both.expanded);
      if constexpr (kProjects) p.fetch_filtered(channel, both.filtered);
      constants()[pair] = both;
    }
  }

  DEV void copy_input() const {
    const auto offset = [&](int pixel) INLINED { return input_offset(pixel); };
    if constexpr (kExpands) {
      copy_matrix<kWindowRows, C::kInputs>(kInputAt, p.input(), C::kInputs, offset);
    } else {
      copy_matrix<kWindowRows, kSlice>(0, p.input() + first_channel, C::kHidden - first_channel, offset);
    }
  }

  /// Of two matrices in shared memory, with K last. `for_row(row)` gives what takes two sums of that row, and their
  /// first column.
  template <int kRows, int kColumns, int kDepth, class ForRow>
  static DEV void multiply(int a, int b, ForRow for_row) {
    constexpr u32 kSteps = Layout::padded(kDepth) / 16, kRowBytes = Layout::pitch(kDepth), kWarps = C::kThreads / 32;
    constexpr u32 kAcross = Layout::padded(kColumns) / 16, kSquares = Layout::padded(kRows) / 16 * kAcross;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, end = (warp + 1) * kSquares / kWarps;
    NO_UNROLL
    for (u32 square = warp * kSquares / kWarps; square < end;) {
      const u32 row = square / kAcross * 16, row_end = min(end, (square / kAcross + 1) * kAcross);
      const char* const inputs = shared_memory + a + (row + lane % 16) * kRowBytes + lane / 16 * 16;
      // A shallow left operand stays in registers for the whole row.
      constexpr bool kIsShallow = kSteps <= 3;
      u32 left[kSteps][4];
      UNROLL
      for (int k = 0; k < kSteps * kIsShallow; ++k) load_matrices(left[k], inputs + 32 * k);
      const auto upper = for_row(row + lane / 4), lower = for_row(row + lane / 4 + 8);
      NO_UNROLL
      for (u32 column = square % kAcross * 16; square < row_end; ++square, column += 16) {
        const char* weights = shared_memory + b + (column + lane % 8 + lane / 16 * 8) * kRowBytes + lane / 8 % 2 * 16;
        // A deep product has two chains of sums, since each instruction waits for the one before.
        constexpr int kChains = kIsShallow ? 1 : 2;
        f32 sums[kChains][2][4] = {};
        UNROLL
        for (int k = 0; k < kSteps; ++k) {
          u32 right[4];
          if (!kIsShallow) load_matrices(left[k], inputs + 32 * k);
          load_matrices(right, weights + 32 * k);
          mma<T, T>(sums[k % kChains][0], left[k], right);
          mma<T, T>(sums[k % kChains][1], left[k], right + 2);
        }
        UNROLL
        for (int half = 0; half < 2; ++half) {
          UNROLL
          for (int i = 0; i < 4 * (kChains - 1); ++i) sums[0][half][i] += sums[kChains - 1][half][i];
          upper(sums[0][half], column + half * 8 + lane % 4 * 2);
          lower(sums[0][half] + 2, column + half * 8 + lane % 4 * 2);
        }
      }
    }
  }

  // It is the expanded image that is padded with zeros.
  DEV void expand() const {
    multiply<kWindowRows, kSlice, C::kInputs>(kInputAt, kExpansionAt, [&](u32 pixel) INLINED {
      return [this, pixel, is_inside = input_offset(pixel) >= 0](const f32* sums, u32 channel) INLINED {
        f32 y[2];
        p.finish_expanded(constants()[channel / 2].expanded, sums, y);
        *reinterpret_cast<u32*>(shared_memory + pixel * kPitch + 2 * channel) =
            is_inside ? pack_pair<T>(y[0], y[1]) : 0;
      };
    });
  }

  static DEV void filter_strip(u32 pixel, u32 pair, f32 (&sums)[kStrip][2]) {
    constexpr int kStripSpan = (kStrip - 1) * C::kStrideX + C::kKernelX;
    const u32 corner = pixel / C::kTileX * C::kStrideY * kSpanX + pixel % C::kTileX * C::kStrideX;
    const T* const hidden = reinterpret_cast<const T*>(shared_memory + corner * kPitch) + 2 * pair;
    const f32* const filters = reinterpret_cast<const f32*>(shared_memory + kFiltersAt) + 2 * pair;
    UNROLL
    for (int ky = 0; ky < C::kKernelY; ++ky) {
      f32 line[kStripSpan][2];
      UNROLL
      for (int x = 0; x < kStripSpan; ++x) load<2>(hidden + (ky * kSpanX + x) * (kPitch / 2), line[x]);
      UNROLL
      for (int kx = 0; kx < C::kKernelX; ++kx) {
        f32 weights[2];
        load<2>(filters + (ky * C::kKernelX + kx) * kSlice, weights);
        UNROLL
        for (int e = 0; e < 2 * kStrip; ++e)
          sums[e / 2][e % 2] += line[e / 2 * C::kStrideX + kx][e % 2] * weights[e % 2];
      }
    }
  }

  DEV void filter() const {
    NO_UNROLL
    for (u32 item = threadIdx.x; item < kPixels / kStrip * kPairs; item += C::kThreads) {
      const u32 pair = item % kPairs, pixel = item / kPairs * kStrip;
      const int channel = first_channel + 2 * pair;
      f32 sums[kStrip][2] = {};
      if constexpr (kProjects) {
        filter_strip(pixel, pair, sums);
        UNROLL
        for (int x = 0; x < kStrip; ++x) {
          f32 y[2];
          p.finish_filtered(constants()[pair].filtered, sums[x], y);
          *reinterpret_cast<u32*>(shared_memory + kFilteredAt + (pixel + x) * kPitch + 4 * pair) =
              channel < C::kHidden ? pack_pair<T>(y[0], y[1]) : 0;
        }
      } else if (const int first = result_index(pixel, C::kHidden); first >= 0 && channel < C::kHidden) {
        const int count = across.out - left - int(pixel % C::kTileX);
        Extras<C, 2> extras[kStrip];
        UNROLL
        for (int x = 0; x < kStrip; ++x) p.fetch(first + min(x, count - 1) * C::kHidden + channel, extras[x]);
        filter_strip(pixel, pair, sums);
        UNROLL
        for (int x = 0; x < kStrip; ++x) {
          if (x < count) p.write(first + x * C::kHidden + channel, extras[x], sums[x]);
        }
      }
    }
  }

  static DEV u32 inbox_barrier() { return shared_address(shared_memory) + kBarrierAt; }

  /// No block may write to another before that has done this.
  DEV void open_inbox() const {
    if (threadIdx.x == 0) {
      barrier_init(inbox_barrier(), 1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      barrier_expect(inbox_barrier(),
                     (kPixels - slice + kCluster - 1) / kCluster * kCluster * 4 * Layout::padded(C::kOutputs));
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  /// Each pixel's sums go to the block that finishes it, whose barrier counts their bytes.
  DEV void project() const {
    if constexpr (kCluster > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    multiply<kPixels, C::kOutputs, kSlice>(kFilteredAt, kProjectionAt, [&](u32 pixel) INLINED {
      const u32 row = kSumsAt + (slice * kOwnPixels + pixel / kCluster) * kSumsPitch;
      return [row, pixel](const f32* sums, u32 channel) INLINED {
        if (kPixels % 16 != 0 && pixel >= kPixels) return;
        if constexpr (kCluster > 1) {
          send_pair_to_block(pixel % kCluster, shared_address(shared_memory) + row + 4 * channel, inbox_barrier(),
                             sums);
        } else {
          store<2>(reinterpret_cast<f32*>(shared_memory + row) + channel, sums);
        }
      };
    });
    if constexpr (kCluster > 1) {
      barrier_wait(inbox_barrier(), 0);
    } else {
      __syncthreads();
    }
  }

  /// An item is four channels of one of the block's own pixels.
  DEV int item_index(u32 item) const {
    const int first = result_index(item / (C::kOutputs / 4) * kCluster + slice, C::kOutputs);
    return first < 0 ? -1 : first + item % (C::kOutputs / 4) * 4;
  }

  template <class Fetched>
  DEV void write_results(Fetched& extras) const {
    NO_UNROLL
    for (u32 item = threadIdx.x; item < kOwnPixels * C::kOutputs / 4; item += C::kThreads) {
      const int index = item_index(item);
      if (index < 0) continue;
      if (item >= C::kThreads) p.fetch(index, extras);
      const char* parts =
          shared_memory + kSumsAt + item / (C::kOutputs / 4) * kSumsPitch + item % (C::kOutputs / 4) * 16;
      f32 sums[4] = {};
      UNROLL
      for (int part = 0; part < kCluster; ++part) {
        f32 more[4];
        load<4>(reinterpret_cast<const f32*>(parts + part * kOwnPixels * kSumsPitch), more);
        UNROLL
        for (int j = 0; j < 4; ++j) sums[j] += more[j];
      }
      p.write(index, extras, sums);
    }
  }

  static DEV void run(const C& p) {
    const Separable block(p);
    if constexpr (kCluster > 1) block.open_inbox();
    block.copy_weights();
    p.begin();
    block.copy_input();
    commit_copies();
    Extras<C, kProjects ? 4 : 2> first_extras;
    if constexpr (kProjects) p.fetch(max(block.item_index(threadIdx.x), 0), first_extras);
    wait_for_copies<0>();
    __syncthreads();
    if constexpr (kExpands) {
      block.expand();
      __syncthreads();
    }
    block.filter();
    if constexpr (kProjects) {
      __syncthreads();
      block.project();
      block.write_results(first_extras);
    }
  }
};
