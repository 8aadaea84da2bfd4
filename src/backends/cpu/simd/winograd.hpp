// The transforms of Winograd's F(2, 3) and F(4, 3), with interpolation points 0, +-1 and +-2 (Lavin and Gray, 2016).
//
// For integers, the filters are scaled to whole numbers, so that results come out 4 or 576 times too large, modulo
// 2^32. Since 9 has an inverse there, the low 30 or 26 bits of each result can be had back exactly.
#pragma once

#include "backends/cpu/simd/moves.hpp"

namespace kiln::cpu {
namespace {

template <int Tile>
KILN_INLINE void transform_filter(Floats a, Floats b, Floats c, Floats (&to)[Tile + 2]) {
  if constexpr (Tile == 2) {
    to[0] = a;
    to[1] = (a + c + b) * 0.5F;
    to[2] = (a + c - b) * 0.5F;
  } else {
    const Floats even = mul_add(a, splat(1.0F / 24), c * (1.0F / 6));
    to[0] = a * 0.25F;
    to[1] = (a + c + b) * (-1.0F / 6);
    to[2] = (a + c - b) * (-1.0F / 6);
    to[3] = mul_add(b, splat(1.0F / 12), even);
    to[4] = mul_add(b, splat(-1.0F / 12), even);
  }
  to[Tile + 1] = c;
}

using Shorts = VectorOf<std::uint16_t, 2 * kLanes>::Type;

/// The last point is a quarter of what it should be, so as to fit 16 bits.
template <int Tile>
KILN_INLINE void transform_filter(Shorts a, Shorts b, Shorts c, Shorts (&to)[Tile + 2]) {
  if constexpr (Tile == 2) {
    to[0] = a * 2;
    to[1] = a + c + b;
    to[2] = a + c - b;
    to[3] = c * 2;
  } else {
    to[0] = a * 6;
    to[1] = -(a + c + b) * 4;
    to[2] = -(a + c - b) * 4;
    to[3] = a + c * 4 + b * 2;
    to[4] = a + c * 4 - b * 2;
    to[5] = c * 6;
  }
}

/// x * Factor + y
template <int Factor>
KILN_INLINE Floats times_plus(Floats x, Floats y) {
  return mul_add(x, splat(Factor), y);
}
template <int Factor, class Integers>
KILN_INLINE Integers times_plus(Integers x, Integers y) {
  return Factor > 0 ? y + x * (Factor > 0 ? Factor : 0) : y - x * (Factor > 0 ? 0 : -Factor);
}

template <int Tile, class T>
KILN_INLINE void transform_input(const T (&d)[Tile + 2], T (&to)[Tile + 2]) {
  if constexpr (Tile == 2) {
    to[0] = d[0] - d[2];
    to[1] = d[1] + d[2];
    to[2] = d[2] - d[1];
    to[3] = d[3] - d[1];
  } else {
    const T even1 = times_plus<-4>(d[2], d[4]), odd1 = times_plus<-4>(d[1], d[3]);
    const T even2 = d[4] - d[2], odd2 = d[3] - d[1];
    to[0] = times_plus<4>(d[0] - d[2], even2);
    to[1] = even1 + odd1;
    to[2] = even1 - odd1;
    to[3] = times_plus<2>(odd2, even2);
    to[4] = times_plus<-2>(odd2, even2);
    to[5] = times_plus<-4>(odd2, d[5] - d[3]);
  }
}

template <int Tile, bool Integers, class T>
KILN_INLINE void transform_output(const T (&m)[Tile + 2], T (&to)[Tile]) {
  const T sum1 = m[1] + m[2], difference1 = m[1] - m[2];
  if constexpr (Tile == 2) {
    to[0] = m[0] + sum1;
    to[1] = difference1 + m[3];
  } else {
    const T sum2 = m[3] + m[4], difference2 = m[3] - m[4];
    to[0] = m[0] + sum1 + sum2;
    to[1] = times_plus<2>(difference2, difference1);
    to[2] = times_plus<4>(sum2, sum1);
    to[3] = times_plus<8>(difference2, difference1 + (Integers ? m[5] * 4 : m[5]));
  }
}

template <int Tile, class T>
void transform_filters(const float* taps, Index count, float* points, Index point_stride) {
  constexpr int kSide = Tile + 2;
  for (Index i = 0; i < count; i += kLanes) {
    T columns[3][kSide], row[kSide];
    for (int x = 0; x < 3; ++x) {
      const float* tap = taps + x * count + i;
      transform_filter<Tile>(load<T>(tap), load<T>(tap + 3 * count), load<T>(tap + 6 * count), columns[x]);
    }
    for (int y = 0; y < kSide; ++y) {
      transform_filter<Tile>(columns[0][y], columns[1][y], columns[2][y], row);
      KILN_UNROLL for (int x = 0; x < kSide; ++x) store(points + (y * kSide + x) * point_stride + i, row[x]);
    }
  }
}

/// Pixels of `From` become points of `To`, which are the lanes of `T`.
template <int Tile, class From, class To, class T>
void transform_inputs(const WinogradInput& input) {
  constexpr int kSide = Tile + 2, kCount = kVectorBytes / sizeof(To);
  const Index channels = input.channels, stride = input.point_stride;
  for (Index next = 0; next < channels; next += kCount) {
    const Index channel = smaller(next, channels - kCount);
    T rows[kSide][kSide], from[kSide], to[kSide];
    for (int y = 0; y < kSide; ++y) {
      KILN_UNROLL for (int x = 0; x < kSide; ++x) {
        T pixel;
        convert_vector<From, To>(reinterpret_cast<std::byte*>(&pixel),
                                 input.pixels[y * kSide + x] + channel * sizeof(From));
        from[x] = pixel;
      }
      transform_input<Tile>(from, rows[y]);
    }
    float* point = input.points + channel * sizeof(To) / 4;
    for (int x = 0; x < kSide; ++x, point += stride) {
      KILN_UNROLL for (int y = 0; y < kSide; ++y) from[y] = rows[y][x];
      transform_input<Tile>(from, to);
      KILN_UNROLL for (int y = 0; y < kSide; ++y) store(point + y * kSide * stride, to[y]);
    }
  }
}

template <int Tile, bool Integers, class T>
void transform_outputs(const WinogradOutput& task) {
  constexpr int kSide = Tile + 2;
  constexpr std::uint32_t kInverseOfNine = 0x38e38e39;
  const WinogradOutput output = task;
  const Head head = Integers ? Head{} : *task.head;
  for (Index channel = 0; channel < output.channels; channel += kLanes) {
    T columns[kSide][Tile], from[kSide], to[Tile];
    const float* point = output.points + channel;
    for (int x = 0; x < kSide; ++x, point += output.point_stride) {
      KILN_UNROLL for (int y = 0; y < kSide; ++y) from[y] = load<T>(point + y * kSide * output.point_stride);
      transform_output<Tile, Integers>(from, columns[x]);
    }
    for (Index y = 0; y < output.height; ++y) {
      KILN_UNROLL for (int x = 0; x < kSide; ++x) from[x] = columns[x][y];
      transform_output<Tile, Integers>(from, to);
      KILN_UNROLL for (int x = 0; x < Tile; ++x) {
        if (x >= output.width) break;
        const Index pixel = y * output.image_width + x;
        float* out = output.out + pixel * output.out_stride + channel;
        if constexpr (Integers) {
          store(out,
                Tile == 2 ? reinterpret_cast<Words>(to[x]) >> 2 : reinterpret_cast<Words>(to[x] * kInverseOfNine) >> 6);
        } else {
          store(out, apply_head(head, to[x], pixel, channel));
        }
      }
    }
  }
}

template <int Tile>
WinogradTransforms winograd_for(Pixels pixels) {
  if (pixels == Pixels::kFloats) {
    return {transform_filters<Tile, Floats>, transform_inputs<Tile, float, float, Floats>,
            transform_outputs<Tile, false, Floats>};
  }
  return {transform_filters<Tile, Shorts>,
          pixels == Pixels::kUInt8 ? transform_inputs<Tile, std::uint8_t, std::int16_t, Shorts>
                                   : transform_inputs<Tile, std::int8_t, std::int16_t, Shorts>,
          transform_outputs<Tile, true, UnsignedWords>};
}

inline WinogradTransforms find_winograd(int tile, Pixels pixels) {
  return tile == 2 ? winograd_for<2>(pixels) : winograd_for<4>(pixels);
}

}  // namespace
}  // namespace kiln::cpu
