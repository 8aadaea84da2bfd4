// Element-wise work on [images, pixels, kChannels], one of whose operands is a gate for each image and channel: two
// small dense layers of that image's kInputs means. Every block computes the first layer anew, and the second for its
// own kSlice channels, which is quicker than two more kernels. The blocks along y share out the pixels.
#pragma once

#include "device/prelude.cuh"

template <class C>
struct Excite : Bounds<C::kThreads, C::kBlocks> {
  static constexpr int kWarps = C::kThreads / 32, kSlices = divide_up(C::kChannels, C::kSlice);
  static constexpr int kColumns = C::kSlice / C::kWidth, kRows = C::kThreads / kColumns, kTogether = 4;
  /// So many lanes share one gate.
  static constexpr int kLanes = smaller(C::kThreads / C::kSlice, 32), kTerms = divide_up(C::kHidden, kLanes);

  /// A warp for each result.
  static DEV void squeeze(const C& p, int image, f32* hidden) {
    constexpr int kWidth = C::kInputWidth, kResults = divide_up(C::kHidden, kWarps);
    const int warp = threadIdx.x / 32;
    if (warp >= C::kHidden) return;
    const auto result = [&](int r) { return min(warp + r * kWarps, C::kHidden - 1); };
    f32 sums[kResults] = {};
    _Pragma("unroll 5") for (int start = 0; start < C::kInputs; start += 32 * kWidth) {
      const int own = start + threadIdx.x % 32 * kWidth, input = min(own, C::kInputs - kWidth);
      f32 means[kWidth], weights[kResults][kWidth];
      p.means(image * C::kInputs + input, means);
      UNROLL
      for (int r = 0; r < kResults; ++r) p.squeezing_weights(result(r) * C::kInputs + input, weights[r]);
      UNROLL
      for (int i = 0; i < kResults * kWidth; ++i) {
        if (own == input) sums[i / kWidth] += means[i % kWidth] * weights[i / kWidth][i % kWidth];
      }
    }
    f32 own = 0;
    UNROLL
    for (int r = 0; r < kResults; ++r) {
      UNROLL
      for (int mask = 1; mask < 32; mask *= 2) sums[r] += shuffle_xor(sums[r], mask);
      own = threadIdx.x % 32 == r ? sums[r] : own;
    }
    const int index = warp + threadIdx.x % 32 * kWarps;
    if (index < C::kHidden) p.finish_squeezing(image * C::kHidden + index, &own, hidden + index);
  }

  static DEV void run(const C& p) {
    __shared__ f32 hidden[C::kHidden], gates[C::kSlice];
    const int image = blockIdx.x / kSlices, first = blockIdx.x % kSlices * C::kSlice;
    const int slot = threadIdx.x / kLanes, gate = min(first + slot, C::kChannels - 1), lane = threadIdx.x % kLanes;
    f32 weights[kTerms];
    UNROLL
    for (int i = 0; i < kTerms; ++i)
      p.gating_weights(gate * C::kHidden + min(lane + i * kLanes, C::kHidden - 1), weights + i);
    p.begin();

    const int column = threadIdx.x % kColumns * C::kWidth, stride = gridDim.y * kRows;
    int pixel = first + column < C::kChannels ? blockIdx.y * kRows + threadIdx.x / kColumns : p.pixels();
    const auto at = [&](int i) { return (image * p.pixels() + pixel + i * stride) * C::kChannels + first + column; };
    Extras<C, C::kWidth> extras[kTogether];
    const auto fetch = [&]() INLINED {
      UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (pixel + i * stride < p.pixels()) p.fetch(at(i), extras[i]);
      }
    };
    squeeze(p, image, hidden);
    fetch();
    __syncthreads();
    f32 sum = 0;
    UNROLL
    for (int i = 0; i < kTerms; ++i) {
      if (lane + i * kLanes < C::kHidden) sum += weights[i] * hidden[lane + i * kLanes];
    }
    UNROLL
    for (int mask = 1; mask < kLanes; mask *= 2) sum += shuffle_xor(sum, mask);
    if (lane == 0 && slot < C::kSlice) p.finish_gating(image * C::kChannels + gate, &sum, gates + slot);
    __syncthreads();
    f32 own[C::kWidth];
    UNROLL
    for (int j = 0; j < C::kWidth; ++j) own[j] = gates[column + j];
    NO_UNROLL
    while (pixel < p.pixels()) {
      UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (pixel + i * stride < p.pixels()) p.write(at(i), extras[i], own);
      }
      pixel += kTogether * stride;
      fetch();
    }
  }
};
