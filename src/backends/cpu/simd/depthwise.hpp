// Depthwise convolution: a vector of channels times a few neighbouring pixels at a time.
#pragma once

#include "backends/cpu/simd/vector.hpp"

namespace kiln::cpu {
namespace {

/// Adds one row of the filter to each pixel's sum, loading each input once for all the taps that use it. Bit i of
/// `inside` says whether input i is there; all but the first and last `Edge` must be.
template <int Width, int Stride, int Edge, int Pixels>
KILN_INLINE void add_filter_row(Floats (&sums)[Pixels], const float* in, Index pixel, const float* weights,
                                unsigned inside) {
  constexpr int kSpan = (Pixels - 1) * Stride + Width;
  Floats taps[Width];
  KILN_UNROLL for (int k = 0; k < Width; ++k) taps[k] = load(weights + k * kLanes);
  KILN_UNROLL for (int i = 0; i < kSpan; ++i, in += pixel) {
    asm("" : "+r"(in));
    if (smaller(i, kSpan - 1 - i) < Edge && __builtin_expect((inside & 1U << i) == 0, 0)) continue;
    const Floats value = load(in);
    KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
      const int k = i - p * Stride;
      if (k >= 0 && k < Width) sums[p] = mul_add(value, taps[k], sums[p]);
    }
  }
}

/// The usual tile: whole, of single channels, with no more than a bias and bounds, and padded by half a filter at most.
template <int Pixels, int Width, int Stride>
__attribute__((noinline)) void plain_depthwise_tile(const DepthwiseRow& row, Index x, unsigned inside) {
  const Index pixel = row.pixel_stride, channels = row.channels, out_stride = row.out_stride;
  const Index height = row.kernel_height, corner = (x * Stride - row.pad) * pixel;
  const Floats low = splat(row.head.low), high = splat(row.head.high);
  const float *weights = row.weights, *biases = row.head.addends[0];
  float* const first_out = row.out + x * out_stride;
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = smaller(next, channels - kLanes);
    Floats sums[Pixels];
    KILN_UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = Floats{};
    for (Index y = 0; y < height; ++y, weights += Width * kLanes) {
      if (row.rows[y] == nullptr) continue;
      add_filter_row<Width, Stride, Width / 2>(sums, row.rows[y] + corner + channel, pixel, weights, inside);
    }
    const Floats bias = biases != nullptr ? load(biases + channel) : Floats{};
    float* out = first_out + channel;
    KILN_UNROLL for (int p = 0; p < Pixels; ++p, out += out_stride) {
      store(out, at_most(at_least(sums[p] + bias, low), high));
    }
  }
}

/// A `Width` of 0 takes any filter.
template <int Pixels, int Width, int Stride>
__attribute__((noinline)) void depthwise_tile(const DepthwiseRow& row, Index x, unsigned inside) {
  const Head head = row.head;
  const Index pixel = row.pixel_stride, channels = row.channels, out_stride = row.out_stride;
  const Index first = x * row.stride - row.pad, count = row.out_width - x;
  const auto within = static_cast<std::int32_t>(row.group - 1);
  const Words rotation = (lane_numbers() & ~within) | ((lane_numbers() + 1) & within);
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
        add_filter_row<Width, Stride, Pixels * Stride + Width>(sums, in, pixel, weights, inside);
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
    KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
      if (p < count) store(row.out + (x + p) * out_stride + channel, apply_head(head, sums[p], x + p, channel));
    }
  }
}

template <int Pixels, int Width, int Stride>
void depthwise_tiles(const DepthwiseRow& row) {
  constexpr int kSpan = (Pixels - 1) * Stride + Width;
  const bool is_plain = row.group == 1 && row.head.addends[1] == nullptr && row.head.strides[0] == 0;
  for (Index x = 0; x < row.out_width; x += Pixels) {
    // The last tile overlaps its neighbour, so as to be whole.
    if (is_plain && x > 0) x = smaller(x, row.out_width - Pixels);
    const Index first = x * row.stride - row.pad;
    const Index before = first < 0 ? smaller(-first, kSpan) : 0;
    const Index end = row.width > first ? smaller(row.width - first, kSpan) : 0;
    const unsigned inside = ((1U << end) - 1) >> before << before;
    if constexpr (Width > 0) {
      if (is_plain && x + Pixels <= row.out_width && before <= Width / 2 && end >= kSpan - Width / 2) {
        plain_depthwise_tile<Pixels, Width, Stride>(row, x, inside);
        continue;
      }
    }
    depthwise_tile<Pixels, Width, Stride>(row, x, inside);
  }
}

template <int Width, int Stride>
void depthwise_sized(const DepthwiseRow& row) {
  if (row.out_width % 7 == 0) return depthwise_tiles<7, Width, Stride>(row);
  depthwise_tiles<8, Width, Stride>(row);
}

inline void depthwise_row(const DepthwiseRow& row) {
  if constexpr (!kIsPortable) {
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
