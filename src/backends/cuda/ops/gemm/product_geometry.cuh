// A MatMul, Conv or ConvTranspose as a batch of products of [M, K] and [N, K] matrices that are never written out.
#pragma once

#include "device/prelude.cuh"

template <class C>
struct MatMulGeometry {
  struct Row {
    int offset;
  };
  struct Tap {
    int a, b;
    bool exists;
  };
  const C& p;
  const int batch;

  DEV MatMulGeometry(const C& params, int index) : p(params), batch(index) {}
  DEV Row a_row(int m) const { return {p.a_row(batch * p.m() + m)}; }
  DEV int b_row(int n) const { return p.b_batch(batch) + n * p.b_row_stride(); }
  DEV Tap tap(int k) const { return {k * p.a_stride(), k * p.b_stride(), k < p.k()}; }
  DEV bool inside(const Row&, const Tap& tap) const { return tap.exists; }
  DEV int result_row(int m) const { return (batch * p.m() + m) * p.n(); }
};

// A batch is one group of channels. In a transposed convolution it is also one remainder of the result's position by
// the stride, as only some of the taps reach those positions: so no zeros are multiplied.
template <class C>
struct ConvGeometry {
  static constexpr int kRank = C::kRank;

  struct Row {
    int offset, position[kRank];
  };
  struct Tap {
    int a, b, position[kRank];
    bool exists;
  };
  /// Row q and tap j read the input at q * scale + shift + j * delta, and the filter at first + j * step.
  struct Walk {
    int rows, taps, scale, shift, delta, first, step, remainder;
  };
  const C& p;
  const Axes<kRank> axes;
  const int group;
  Walk walks[kRank];

  DEV ConvGeometry(const C& params, u32 batch) : p(params), axes(p.axes()), group(batch % C::kGroups) {
    batch /= C::kGroups;
    UNROLL
    for (int d = kRank - 1; d >= 0; --d) {
      const Axis& axis = axes[d];
      Walk& walk = walks[d] = {axis.out, axis.kernel, axis.stride, -axis.pad, axis.dilation, 0, 1, 0};
      if (!C::kTransposed) continue;
      const int step = C::tap_step(d), remainder = batch % axis.stride;
      batch /= axis.stride;
      int first = axis.kernel;
      UNROLL
      for (int tap = 0; tap < step; ++tap)
        first = (remainder + axis.pad - tap * axis.dilation) % axis.stride == 0 ? tap : first;
      walk = {divide_up(axis.out, axis.stride),
              divide_up(axis.kernel, step),
              1,
              (remainder + axis.pad - first * axis.dilation) / axis.stride,
              -step * axis.dilation / axis.stride,
              first,
              step,
              remainder};
    }
  }

  DEV Row a_row(u32 m) const {
    Row row = {group * p.channels() * p.a_stride()};
    UNROLL
    for (int d = kRank - 1; d >= 0; --d) {
      row.position[d] = int(m % walks[d].rows) * walks[d].scale + walks[d].shift;
      row.offset += row.position[d] * axes[d].pitch;
      m /= walks[d].rows;
    }
    row.offset += m * p.image_stride();
    return row;
  }

  DEV int b_row(int n) const { return (group * p.n() + n) * p.b_row_stride(); }

  DEV Tap tap(u32 k) const {
    Tap tap = {int(k % p.channels()) * p.a_stride(), int(k % p.channels()), {}, int(k) < p.k()};
    u32 rest = k / p.channels();
    int filter_stride = p.channels();
    UNROLL
    for (int d = kRank - 1; d >= 0; --d) {
      const int j = d > 0 ? rest % walks[d].taps : rest, in_filter = walks[d].first + j * walks[d].step;
      rest /= walks[d].taps;
      tap.position[d] = j * walks[d].delta;
      tap.a += tap.position[d] * axes[d].pitch;
      tap.b += in_filter * filter_stride;
      filter_stride *= axes[d].kernel;
      if (C::kTransposed) tap.exists &= in_filter < axes[d].kernel;
    }
    if (!C::kTransposed) tap.b = k;
    return tap;
  }

  DEV bool inside(const Row& row, const Tap& tap) const {
    bool result = tap.exists;
    UNROLL
    for (int d = 0; d < kRank; ++d) result &= !C::kPadded || u32(row.position[d] + tap.position[d]) < u32(axes[d].in);
    return result;
  }

  /// Negative for a row beyond the result.
  DEV int result_row(u32 m) const {
    if (!C::kTransposed) return (m * C::kGroups + group) * p.n();
    int pixel = 0, stride = 1;
    bool exists = true;
    UNROLL
    for (int d = kRank - 1; d >= 0; --d) {
      const int position = int(m % walks[d].rows) * axes[d].stride + walks[d].remainder;
      m /= walks[d].rows;
      exists &= position < axes[d].out;
      pixel += position * stride;
      stride *= axes[d].out;
    }
    return exists ? ((m * stride + pixel) * C::kGroups + group) * p.n() : -1;
  }
};

template <class C>
using Geometry = Either<C::kRank == 0, MatMulGeometry<C>, ConvGeometry<C>>;

/// Which of `rows` by `columns` parts of which batch a worker has. Workers that share input are neighbours.
struct WorkItem {
  int batch, row, column;

  template <class C>
  DEV WorkItem(const C& p, u32 index, u32 rows, u32 columns) : column(index % columns) {
    index /= columns;
    batch = C::kRank == 0 ? index / rows : index % p.batches();
    row = C::kRank == 0 ? index % rows : index / p.batches();
  }
};
