// Depthwise convolution: a vector of channels times a few neighbouring pixels at a time.
#pragma once

#include "backends/cpu/simd/vector.hpp"

namespace kiln::cpu {
namespace {

/// With the kernel's width and stride known, each input is loaded once for all the taps that use it. A `Width` of 0
/// takes any kernel.
template <int Pixels, int Width, int Stride>
__attribute__((noinline)) void depthwise_tiles(const DepthwiseRow& row) {
  constexpr int kSpan = (Pixels - 1) * Stride + Width;
  const Head head = row.head;
  const Index pixel = row.pixel_stride, channels = row.channels, out_stride = row.out_stride;
  const auto within = static_cast<std::int32_t>(row.group - 1);
  const Words rotation = (lane_numbers() & ~within) | ((lane_numbers() + 1) & within);
  for (Index x = 0; x < row.out_width; x += Pixels) {
    const Index first = x * row.stride - row.pad, count = row.out_width - x;
    unsigned inside = 0;
    for (int i = 0; i < kSpan; ++i) inside |= (first + i >= 0 && first + i < row.width ? 1U : 0U) << i;
    const float* weights = row.weights;
    for (Index next = 0; next < channels; next += kLanes) {
      const Index channel = smaller(next, channels - kLanes);
      Floats sums[Pixels];
      KILN_UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = Floats{};
      for (Index y = 0, left = row.group * row.kernel_height; left > 0;
           --left, ++y, weights += row.kernel_width * kLanes) {
        if (y == row.kernel_height) {
          y = 0;
          KILN_UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = permuted(sums[p], rotation);
        }
        if (row.rows[y] == nullptr) continue;
        const float* in = row.rows[y] + first * pixel + channel;
        if constexpr (Width > 0) {
          Floats taps[Width];
          KILN_UNROLL for (int k = 0; k < Width; ++k) taps[k] = load(weights + k * kLanes);
          KILN_UNROLL for (int i = 0; i < kSpan; ++i, in += pixel) {
            asm("" : "+r"(in));
            if (__builtin_expect((inside & 1U << i) == 0, 0)) continue;
            const Floats value = load(in);
            KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
              const int k = i - p * Stride;
              if (k >= 0 && k < Width) sums[p] = mul_add(value, taps[k], sums[p]);
            }
          }
        } else {
          for (Index k = 0; k < row.kernel_width; ++k) {
            const Floats tap = load(weights + k * kLanes);
            KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
              const Index i = p * row.stride + k * row.dilation;
              if (first + i >= 0 && first + i < row.width) sums[p] = mul_add(load(in + i * pixel), tap, sums[p]);
            }
          }
        }
      }
      if (count >= Pixels && head.addends[1] == nullptr && head.strides[0] == 0) {
        const Floats bias = head.addends[0] != nullptr ? load(head.addends[0] + channel) : Floats{};
        float* out = row.out + x * out_stride + channel;
        KILN_UNROLL for (int p = 0; p < Pixels; ++p, out += out_stride) {
          store(out, at_most(at_least(sums[p] + bias, splat(head.low)), splat(head.high)));
        }
      } else {
        Floats spilled[Pixels];
        KILN_UNROLL for (int p = 0; p < Pixels; ++p) spilled[p] = sums[p];
        for (Index p = 0; p < smaller(count, Pixels); ++p) {
          store(row.out + (x + p) * out_stride + channel, apply_head(head, spilled[p], x + p, channel));
        }
      }
    }
  }
}

template <int Width, int Stride>
void depthwise_sized(const DepthwiseRow& row) {
  if (row.out_width % 7 == 0) return depthwise_tiles<7, Width, Stride>(row);
  depthwise_tiles<8, Width, Stride>(row);
}

inline void depthwise_row(const DepthwiseRow& row) {
  if constexpr (kLanes > 4) {
    if (row.dilation == 1 && row.stride == 1) {
      if (row.kernel_width == 3) return depthwise_sized<3, 1>(row);
      if (row.kernel_width == 5) return depthwise_sized<5, 1>(row);
      if (row.kernel_width == 7) return depthwise_sized<7, 1>(row);
    } else if (row.dilation == 1 && row.stride == 2) {
      if (row.kernel_width == 3) return depthwise_sized<3, 2>(row);
      if (row.kernel_width == 5) return depthwise_sized<5, 2>(row);
    }
  }
  depthwise_tiles<8, 0, 1>(row);
}

}  // namespace
}  // namespace kiln::cpu
