// The transforms of Winograd's F(2, 3) and F(4, 3), with interpolation points 0, +-1 and +-2 (Lavin and Gray, 2016).
#pragma once

#include "backends/cpu/simd/vector.hpp"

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

template <int Tile>
KILN_INLINE void transform_input(const Floats (&d)[Tile + 2], Floats (&to)[Tile + 2]) {
  if constexpr (Tile == 2) {
    to[0] = d[0] - d[2];
    to[1] = d[1] + d[2];
    to[2] = d[2] - d[1];
    to[3] = d[3] - d[1];
  } else {
    const Floats even1 = mul_add(d[2], splat(-4), d[4]), odd1 = mul_add(d[1], splat(-4), d[3]);
    const Floats even2 = d[4] - d[2], odd2 = d[3] - d[1];
    to[0] = mul_add(d[0] - d[2], splat(4), even2);
    to[1] = even1 + odd1;
    to[2] = even1 - odd1;
    to[3] = mul_add(odd2, splat(2), even2);
    to[4] = mul_add(odd2, splat(-2), even2);
    to[5] = mul_add(odd2, splat(-4), d[5] - d[3]);
  }
}

template <int Tile>
KILN_INLINE void transform_output(const Floats (&m)[Tile + 2], Floats (&to)[Tile]) {
  const Floats sum1 = m[1] + m[2], difference1 = m[1] - m[2];
  if constexpr (Tile == 2) {
    to[0] = m[0] + sum1;
    to[1] = difference1 + m[3];
  } else {
    const Floats sum2 = m[3] + m[4], difference2 = m[3] - m[4];
    to[0] = m[0] + sum1 + sum2;
    to[1] = mul_add(difference2, splat(2), difference1);
    to[2] = mul_add(sum2, splat(4), sum1);
    to[3] = mul_add(difference2, splat(8), difference1 + m[5]);
  }
}

template <int Tile>
void transform_filters(const float* taps, Index count, float* points, Index point_stride) {
  constexpr int kSide = Tile + 2;
  for (Index i = 0; i < count; i += kLanes) {
    Floats columns[3][kSide], row[kSide];
    for (int x = 0; x < 3; ++x) {
      const float* tap = taps + x * count + i;
      transform_filter<Tile>(load(tap), load(tap + 3 * count), load(tap + 6 * count), columns[x]);
    }
    for (int y = 0; y < kSide; ++y) {
      transform_filter<Tile>(columns[0][y], columns[1][y], columns[2][y], row);
      KILN_UNROLL for (int x = 0; x < kSide; ++x) store(points + (y * kSide + x) * point_stride + i, row[x]);
    }
  }
}

template <int Tile>
void transform_inputs(const WinogradInput& input) {
  constexpr int kSide = Tile + 2;
  const Index channels = input.channels, stride = input.point_stride;
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = smaller(next, channels - kLanes);
    Floats rows[kSide][kSide], from[kSide], to[kSide];
    for (int y = 0; y < kSide; ++y) {
      KILN_UNROLL for (int x = 0; x < kSide; ++x) from[x] = load(input.pixels[y * kSide + x] + channel);
      transform_input<Tile>(from, rows[y]);
    }
    float* point = input.points + channel;
    for (int x = 0; x < kSide; ++x, point += stride) {
      KILN_UNROLL for (int y = 0; y < kSide; ++y) from[y] = rows[y][x];
      transform_input<Tile>(from, to);
      KILN_UNROLL for (int y = 0; y < kSide; ++y) store(point + y * kSide * stride, to[y]);
    }
  }
}

template <int Tile>
void transform_outputs(const WinogradOutput& task) {
  constexpr int kSide = Tile + 2;
  const WinogradOutput output = task;
  for (Index channel = 0; channel < output.channels; channel += kLanes) {
    Floats columns[kSide][Tile], from[kSide], to[Tile];
    const float* point = output.points + channel;
    for (int x = 0; x < kSide; ++x, point += output.point_stride) {
      KILN_UNROLL for (int y = 0; y < kSide; ++y) from[y] = load(point + y * kSide * output.point_stride);
      transform_output<Tile>(from, columns[x]);
    }
    for (Index y = 0; y < output.height; ++y) {
      KILN_UNROLL for (int x = 0; x < kSide; ++x) from[x] = columns[x][y];
      transform_output<Tile>(from, to);
      KILN_UNROLL for (int x = 0; x < Tile; ++x) {
        if (x >= output.width) break;
        const Index pixel = y * output.image_width + x;
        store(output.out + pixel * output.out_stride + channel, apply_head(output.head, to[x], pixel, channel));
      }
    }
  }
}

inline void winograd_filters(int tile, const float* taps, Index count, float* points, Index point_stride) {
  (tile == 2 ? transform_filters<2> : transform_filters<4>)(taps, count, points, point_stride);
}
inline void winograd_input(int tile, const WinogradInput& input) {
  (tile == 2 ? transform_inputs<2> : transform_inputs<4>)(input);
}
inline void winograd_output(int tile, const WinogradOutput& output) {
  (tile == 2 ? transform_outputs<2> : transform_outputs<4>)(output);
}

}  // namespace
}  // namespace kiln::cpu
