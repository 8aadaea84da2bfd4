// A convolution with one filter a channel. A thread makes kTileY by kTileX pixels of kWidth channels, so each input
// that it loads serves several taps. The filters are [kKernelY, kKernelX, kChannels], already of type Sum. With a
// kGroup, a block keeps to so many channels and holds their weights in shared memory, which suits large filters.
#pragma once

#include "device/prelude.cuh"

// Asking for few resident blocks frees registers, so that more loads are in flight.
template <class C>
struct Depthwise : Bounds<128, C::kGroup ? 4 : 0> {
  using T = typename C::T;
  using Sum = typename C::Sum;
  static constexpr int kWidth = C::kWidth, kTileY = C::kTileY, kTileX = C::kTileX;
  static constexpr int kKernelY = C::kKernelY, kKernelX = C::kKernelX, kChannels = C::kChannels, kGroup = C::kGroup;

  /// Chooses between whole words, as a choice for each element would take several instructions.
  static DEV Vec<T, kWidth> load_or_pad(const T* from, bool inside) {
    Words<T, kWidth> data;
    fill<kWidth>(data.vec.at, convert<T>(C::kPadValue));
    auto word = data.words[0];
    if (inside) word = *reinterpret_cast<const decltype(word)*>(from);
    data.words[0] = word;
    UNROLL
    for (int i = 0; i < Words<T, kWidth>::kBytes / 4; ++i) asm("" : "+r"(data.pairs[i]));
    return data.vec;
  }

  static DEV void run(const C& p) {
    constexpr int kSpanY = (kTileY - 1) * C::kStrideY + (kKernelY - 1) * C::kDilationY + 1;
    constexpr int kSpanX = (kTileX - 1) * C::kStrideX + (kKernelX - 1) * C::kDilationX + 1;
    constexpr int kTaps = kKernelY * kKernelX, kLanes = (kGroup ? kGroup : kChannels) / kWidth;
    constexpr bool kSmall = kTileY * kTileX * kWidth <= 16, kEarlyWeights = kSmall && kTaps * kWidth <= 100 && !kGroup;
    constexpr u32 kGroups = kChannels / kWidth / kLanes;
    const Axis axes[] = {p.axes().at[0], p.axes().at[1]};  // As an array, fixed sizes fold sooner.
    const u32 across = divide_up(axes[1].out, kTileX), down = divide_up(axes[0].out, kTileY);
    const u32 item = blockIdx.x / kGroups * 128 + threadIdx.x, tile = item / kLanes;
    const int first_channel = blockIdx.x % kGroups * kGroup, channel = first_channel + item % kLanes * kWidth;
    const int image = tile / across / down;
    const int left = tile % across * kTileX, top = tile / across % down * kTileY;
    const auto result_at = [&](int y, int x) {
      return ((image * axes[0].out + min(top + y, axes[0].out - 1)) * axes[1].out + min(left + x, axes[1].out - 1)) *
                 kChannels +
             channel;
    };
    const Sum* filter;
    if constexpr (kGroup > 0) {
      __shared__ Vec<Sum, kGroup> filters[kTaps];
      for (int i = threadIdx.x * 4; i < kTaps * kGroup; i += 128 * 4) {
        store_raw(filters[0].at + i, load_raw<4>(p.filters() + i / kGroup * kChannels + first_channel + i % kGroup));
      }
      __syncthreads();
      filter = filters[0].at + item % kLanes * kWidth;
    } else {
      filter = p.filters() + channel;
    }
    Sum weights[kKernelY][kKernelX][kWidth];
    const auto load_weights = [&](int ky) INLINED {
      UNROLL
      for (int kx = 0; kx < kKernelX; ++kx)
        load<kWidth>(filter + (ky * kKernelX + kx) * kLanes * kWidth, weights[ky][kx]);
    };
    // With few threads only latency counts, and weights may be read while the previous kernel still runs.
    if constexpr (kEarlyWeights) {
      UNROLL
      for (int ky = 0; ky < kKernelY; ++ky) load_weights(ky);
    }
    p.begin();
    if (image >= p.images()) return;
    Extras<C, kWidth> extras[kTileY][kTileX];
    const auto fetch_row = [&](int y) INLINED {
      UNROLL
      for (int x = 0; x < kTileX; ++x) p.fetch(result_at(y, x), extras[y][x]);
    };
    UNROLL
    for (int y = 0; y < (kSmall ? kTileY : 0); ++y) fetch_row(y);

    Sum sums[kTileY][kTileX][kWidth] = {};
    const int first_y = top * C::kStrideY - axes[0].pad, first_x = left * C::kStrideX - axes[1].pad;
    const T* corner =
        p.input() + (image * p.image_stride() + first_y * axes[0].pitch + first_x * axes[1].pitch + channel);
    UNROLL
    for (int row = 0; row < kSpanY; ++row) {
      if (!kEarlyWeights && row % C::kDilationY == 0 && row / C::kDilationY < kKernelY)
        load_weights(row / C::kDilationY);
      // The compiler drops the loads that no tap uses.
      Sum pixels[kSpanX][kWidth];
      UNROLL
      for (int column = 0; column < kSpanX; ++column) {
        const bool inside = u32(first_y + row) < u32(axes[0].in) && u32(first_x + column) < u32(axes[1].in);
        const Vec<T, kWidth> raw = load_or_pad(corner + (row * axes[0].pitch + column * axes[1].pitch), inside);
        UNROLL
        for (int j = 0; j < kWidth; ++j) pixels[column][j] = widen(raw.at[j]);
      }
      UNROLL
      for (int y = 0; y < kTileY; ++y) {
        const int reach = row - y * C::kStrideY, ky = reach / C::kDilationY;
        if (reach < 0 || reach % C::kDilationY != 0 || ky >= kKernelY) continue;
        UNROLL
        for (int kx = 0; kx < kKernelX; ++kx) {
          UNROLL
          for (int e = 0; e < kTileX * kWidth; ++e) {
            sums[y][e / kWidth][e % kWidth] +=
                pixels[e / kWidth * C::kStrideX + kx * C::kDilationX][e % kWidth] * weights[ky][kx][e % kWidth];
          }
        }
      }
    }
    UNROLL
    for (int y = 0; y < kTileY; ++y) {
      if (!kSmall) fetch_row(y);
      UNROLL
      for (int x = 0; x < kTileX; ++x) {
        if (top + y < axes[0].out && left + x < axes[1].out) p.write(result_at(y, x), extras[y][x], sums[y][x]);
      }
    }
  }
};
