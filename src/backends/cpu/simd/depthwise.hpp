// Depthwise convolution: a vector of channels times a few neighbouring pixels at a time.
#pragma once

#include "backends/cpu/simd/finish.hpp"

namespace kiln::cpu {
namespace {

/// Bytes are summed as floats, which is exact. Their padding may be any code, while that of floats is zero and skipped.
template <class Element>
constexpr bool kIsBytes = sizeof(Element) == 1;

template <class Element>
KILN_INLINE Floats load_channels(const Element* from) {
  if constexpr (kIsBytes<Element>) {
    return floats_of_bytes<Element>(reinterpret_cast<const std::byte*>(from));
  } else {
    return load(from);
  }
}

/// For one vector of channels. A head that is not plain is left to `finish_bytes`.
template <int Pixels>
KILN_INLINE void put_byte_sums(const Floats (&sums)[Pixels], const DepthwiseRow& row, Index x, Index channel,
                               bool is_plain) {
  Floats rows[Pixels][1];
  KILN_UNROLL for (int p = 0; p < Pixels; ++p) rows[p][0] = sums[p];
  const Columns<1, false> at = {channel};
  if (!is_plain) return store_rows(rows, row.sums, row.channels, at);
  const Floats scales = at.factors(row.head.scales, 0);
  KILN_UNROLL for (int p = 0; p < Pixels; ++p) rows[p][0] *= scales;
  finish_plainly(rows, row.head, x, at);
}

/// The pixels from `first` up to `end`, of the tile at `x`.
inline void finish_bytes(const DepthwiseRow& row, Index x, Index first, Index end) {
  finish_sums(row.head, {Sums::kWholeFloats, row.sums - x * row.channels, row.channels, end, 0, row.channels, row.out,
                         row.out_stride, first});
}

/// Adds a row of the filter that lies wholly in the padding.
template <class Element, int Pixels>
KILN_INLINE void add_padding_row(Floats (&sums)[Pixels], const float* weights, Index width, float padding) {
  if (!kIsBytes<Element> || padding == 0) return;
  Floats taps = {};
  for (Index k = 0; k < width; ++k) taps += load(weights + k * kLanes);
  KILN_UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = mul_add(taps, splat(padding), sums[p]);
}

/// Adds one row of the filter to each pixel's sum, loading each input once for all the taps that use it. Bit i of
/// `inside` says whether input i is there; all but the first and last `Edge` must be.
template <int Width, int Stride, int Edge, int Pixels, class Element>
KILN_INLINE void add_filter_row(Floats (&sums)[Pixels], const Element* in, Index pixel, const float* weights,
                                unsigned inside, float padding) {
  constexpr int kSpan = (Pixels - 1) * Stride + Width;
  Floats taps[Width];
  KILN_UNROLL for (int k = 0; k < Width; ++k) taps[k] = load(weights + k * kLanes);
  KILN_UNROLL for (int i = 0; i < kSpan; ++i, in += pixel) {
    asm("" : "+r"(in));
    const bool is_padding = smaller(i, kSpan - 1 - i) < Edge && __builtin_expect((inside & 1U << i) == 0, 0);
    if (is_padding && !kIsBytes<Element>) continue;
    const Floats value = is_padding ? splat(padding) : load_channels(in);
    KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
      const int k = i - p * Stride;
      if (k >= 0 && k < Width) sums[p] = mul_add(value, taps[k], sums[p]);
    }
  }
}

/// The usual tile: whole, of single channels, and padded by half a filter at most. Floats have no more than a bias and
/// bounds.
template <class Element, int Pixels, int Width, int Stride>
__attribute__((noinline)) void plain_depthwise_tile(const DepthwiseRow& row, Index x, unsigned inside) {
  const Index pixel = row.pixel_stride, channels = row.channels, out_stride = row.out_stride;
  const Index height = row.kernel_height, corner = (x * Stride - row.pad) * pixel;
  const Floats low = splat(row.head.low), high = splat(row.head.high);
  const float *weights = row.weights, *biases = row.head.addends[0];
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = smaller(next, channels - kLanes);
    Floats sums[Pixels];
    KILN_UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = Floats{};
    for (Index y = 0; y < height; ++y, weights += Width * kLanes) {
      if (const auto* in = static_cast<const Element*>(row.rows[y])) {
        add_filter_row<Width, Stride, Width / 2>(sums, in + corner + channel, pixel, weights, inside, row.padding);
      } else {
        add_padding_row<Element>(sums, weights, Width, row.padding);
      }
    }
    if constexpr (kIsBytes<Element>) {
      put_byte_sums(sums, row, x, channel, row.head.is_plain);
    } else {
      const Floats bias = biases != nullptr ? load(biases + channel) : Floats{};
      float* out = row.out + x * out_stride + channel;
      KILN_UNROLL for (int p = 0; p < Pixels; ++p, out += out_stride) {
        store(out, at_most(at_least(sums[p] + bias, low), high));
      }
    }
  }
}

#ifdef __AVX512F__
/// The usual tile for VNNI. Each word holds one channel's column of three bytes, so three taps are one instruction.
template <int Pixels, int Stride>
__attribute__((noinline)) void depthwise_tile_by_columns(const DepthwiseRow& row, Index x, unsigned inside) {
  constexpr int kSpan = (Pixels - 1) * Stride + 3;
  const Index pixel = row.pixel_stride, channels = row.channels, corner = (x * Stride - row.pad) * pixel;
  const Words padding = Words{} + static_cast<std::int32_t>(row.padding) * 0x10101, spread = lane_numbers() * 0x10101;
  const std::byte* rows[3];
  std::uint64_t places[3];
  KILN_UNROLL for (int y = 0; y < 3; ++y) {
    // A row in the padding reads the middle one, and keeps none of it.
    rows[y] = static_cast<const std::byte*>(row.rows[row.rows[y] != nullptr ? y : 1]) + corner;
    places[y] = row.rows[y] != nullptr ? std::uint64_t{0x1111111111111111} << y : 0;
  }
  const std::int32_t* weights = row.columns;
  for (Index next = 0; next < channels; next += kLanes, weights += 3 * kLanes) {
    const Index channel = smaller(next, channels - kLanes);
    const Words taps[3] = {load<Words>(weights), load<Words>(weights + kLanes), load<Words>(weights + 2 * kLanes)};
    Words sums[Pixels];
    KILN_UNROLL for (int p = 0; p < Pixels; ++p) sums[p] = Words{};
    Index at = channel;
    KILN_UNROLL for (int i = 0; i < kSpan; ++i, at += pixel) {
      asm("" : "+r"(at));
      Words column = padding;
      if ((i > 0 && i + 1 < kSpan) || __builtin_expect((inside & 1U << i) != 0, 1)) {
        KILN_UNROLL for (int y = 0; y < 3; ++y) column = with_bytes(column, places[y], rows[y] + at, spread);
      }
      KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
        if (const int k = i - p * Stride; k >= 0 && k < 3) sums[p] = add_byte_products(sums[p], column, taps[k]);
      }
    }
    Floats whole[Pixels];
    KILN_UNROLL for (int p = 0; p < Pixels; ++p) whole[p] = to_floats(sums[p]);
    put_byte_sums(whole, row, x, channel, row.head.is_plain);
  }
}
#endif

template <class Element, int Pixels, int Width, int Stride>
KILN_INLINE void usual_depthwise_tile(const DepthwiseRow& row, Index x, unsigned inside) {
#ifdef __AVX512F__
  if constexpr (Width == 3 && kIsBytes<Element>) {
    if (row.columns != nullptr && row.rows[1] != nullptr)
      return depthwise_tile_by_columns<Pixels, Stride>(row, x, inside);
  }
#endif
  plain_depthwise_tile<Element, Pixels, Width, Stride>(row, x, inside);
}

/// A `Width` of 0 takes any filter.
template <class Element, int Pixels, int Width, int Stride>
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
      if (row.rows[y] == nullptr) {
        add_padding_row<Element>(sums, weights, row.kernel_width, row.padding);
        continue;
      }
      const Element* in = static_cast<const Element*>(row.rows[y]) + first * pixel + channel;
      if constexpr (Width > 0) {
        add_filter_row<Width, Stride, Pixels * Stride + Width>(sums, in, pixel, weights, inside, row.padding);
      } else {
        for (Index k = 0; k < row.kernel_width; ++k) {
          const Floats tap = load(weights + k * kLanes);
          KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
            const Index i = p * row.stride + k * row.dilation;
            const bool is_padding = first + i < 0 || first + i >= row.width;
            if (is_padding && !kIsBytes<Element>) continue;
            sums[p] = mul_add(is_padding ? splat(row.padding) : load_channels(in + i * pixel), tap, sums[p]);
          }
        }
      }
    }
    if constexpr (kIsBytes<Element>) {
      put_byte_sums(sums, row, x, channel, false);
    } else {
      KILN_UNROLL for (int p = 0; p < Pixels; ++p) {
        if (p < count) store(row.out + (x + p) * out_stride + channel, apply_head(head, sums[p], x + p, channel));
      }
    }
  }
}

template <class Element, int Pixels, int Width, int Stride>
void depthwise_tiles(const DepthwiseRow& row) {
  constexpr int kSpan = (Pixels - 1) * Stride + Width;
  const bool is_plain =
      row.group == 1 && (kIsBytes<Element> || (row.head.addends[1] == nullptr && row.head.strides[0] == 0));
  for (Index next = 0; next < row.out_width; next += Pixels) {
    // The last tile overlaps its neighbour, so as to be whole.
    const Index x = is_plain && next > 0 ? smaller(next, row.out_width - Pixels) : next;
    const Index first = x * row.stride - row.pad;
    const Index before = first < 0 ? smaller(-first, kSpan) : 0;
    const Index end = row.width > first ? smaller(row.width - first, kSpan) : 0;
    const unsigned inside = ((1U << end) - 1) >> before << before;
    if constexpr (Width > 0) {
      if (is_plain && x + Pixels <= row.out_width && before <= Width / 2 && end >= kSpan - Width / 2) {
        usual_depthwise_tile<Element, Pixels, Width, Stride>(row, x, inside);
        if (kIsBytes<Element> && !row.head.is_plain) finish_bytes(row, x, next, x + Pixels);
        continue;
      }
    }
    depthwise_tile<Element, Pixels, Width, Stride>(row, x, inside);
    if (kIsBytes<Element>) finish_bytes(row, x, next, smaller(x + Pixels, row.out_width));
  }
}

template <class Element, int Width, int Stride>
void depthwise_sized(const DepthwiseRow& row) {
  if (row.out_width % 7 == 0) return depthwise_tiles<Element, 7, Width, Stride>(row);
  depthwise_tiles<Element, kDepthwiseTile, Width, Stride>(row);
}

template <class Element>
void depthwise_of(const DepthwiseRow& row) {
  if constexpr (!kIsPortable) {
    if (row.dilation == 1 && row.stride == 1) {
      if (row.kernel_width == 3) return depthwise_sized<Element, 3, 1>(row);
      if (row.kernel_width == 5) return depthwise_sized<Element, 5, 1>(row);
      if (row.kernel_width == 7) return depthwise_sized<Element, 7, 1>(row);
    } else if (row.dilation == 1 && row.stride == 2) {
      if (row.kernel_width == 3) return depthwise_sized<Element, 3, 2>(row);
      if (row.kernel_width == 5) return depthwise_sized<Element, 5, 2>(row);
    }
  }
  depthwise_tiles<Element, kDepthwiseTile, 0, 1>(row);
}

inline void depthwise_row(const DepthwiseRow& row) {
  if (row.pixels == Pixels::kFloats) return depthwise_of<float>(row);
  row.pixels == Pixels::kUInt8 ? depthwise_of<std::uint8_t>(row) : depthwise_of<std::int8_t>(row);
}

}  // namespace
}  // namespace kiln::cpu
