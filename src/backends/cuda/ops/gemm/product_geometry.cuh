// A MatMul, Conv or ConvTranspose as BATCHES products of [M, K] and [N, K] matrices that are never written out.
#pragma once

#if RANK == 0

struct Geometry {
  struct Row {
    int offset;
  };
  struct Tap {
    int a, b;
    bool exists;
  };
  const Params& p;
  const int batch;

  DEV Geometry(const Params& params, int index) : p(params), batch(index) {}
  DEV Row a_row(int m) const { return {A_ROW(batch * M + m)}; }
  DEV int b_row(int n) const { return B_BATCH(batch) + n * B_ROW_STRIDE; }
  DEV Tap tap(int k) const { return {k * A_STRIDE, k * B_STRIDE, k < K}; }
  DEV bool inside(const Row&, const Tap& tap) const { return tap.exists; }
  DEV int result_row(int m) const { return (batch * M + m) * N; }
};

#else

// A batch is one group of channels. In a transposed convolution it is also one remainder of the result's position by
// the stride, as only some of the taps reach those positions: so no zeros are multiplied.
struct Geometry {
  struct Row {
    int offset, position[RANK];
  };
  struct Tap {
    int a, b, position[RANK];
    bool exists;
  };
  /// Row q and tap j read the input at q * scale + shift + j * delta, and the filter at first + j * step.
  struct Walk {
    int rows, taps, scale, shift, delta, first, step, remainder;
  };
  const Params& p;
  const Axis axes[RANK];
  const int group;
  Walk walks[RANK];

  DEV Geometry(const Params& params, u32 batch) : p(params), axes AXES, group(batch % GROUPS) {
    batch /= GROUPS;
    UNROLL
    for (int d = RANK - 1; d >= 0; --d) {
      const Axis& axis = axes[d];
      Walk& walk = walks[d] = {axis.out, axis.kernel, axis.stride, -axis.pad, axis.dilation, 0, 1, 0};
      if (!TRANSPOSED) continue;
      constexpr int kSteps[] = TAP_STEPS;
      const int step = kSteps[d], remainder = batch % axis.stride;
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
    Row row = {group * CHANNELS * A_STRIDE};
    UNROLL
    for (int d = RANK - 1; d >= 0; --d) {
      row.position[d] = int(m % walks[d].rows) * walks[d].scale + walks[d].shift;
      row.offset += row.position[d] * axes[d].pitch;
      m /= walks[d].rows;
    }
    row.offset += m * IMAGE_STRIDE;
    return row;
  }

  DEV int b_row(int n) const { return (group * N + n) * B_ROW_STRIDE; }

  DEV Tap tap(u32 k) const {
    Tap tap = {int(k % CHANNELS) * A_STRIDE, int(k % CHANNELS), {}, int(k) < K};
    u32 rest = k / CHANNELS;
    int filter_stride = CHANNELS;
    UNROLL
    for (int d = RANK - 1; d >= 0; --d) {
      const int j = d > 0 ? rest % walks[d].taps : rest, in_filter = walks[d].first + j * walks[d].step;
      rest /= walks[d].taps;
      tap.position[d] = j * walks[d].delta;
      tap.a += tap.position[d] * axes[d].pitch;
      tap.b += in_filter * filter_stride;
      filter_stride *= axes[d].kernel;
      if (TRANSPOSED) tap.exists &= in_filter < axes[d].kernel;
    }
    if (!TRANSPOSED) tap.b = k;
    return tap;
  }

  DEV bool inside(const Row& row, const Tap& tap) const {
    bool result = tap.exists;
    UNROLL
    for (int d = 0; d < RANK; ++d) result &= !PADDED || u32(row.position[d] + tap.position[d]) < u32(axes[d].in);
    return result;
  }

  /// Negative for a row beyond the result.
  DEV int result_row(u32 m) const {
    if (!TRANSPOSED) return (m * GROUPS + group) * N;
    int pixel = 0, stride = 1;
    bool exists = true;
    UNROLL
    for (int d = RANK - 1; d >= 0; --d) {
      const int position = int(m % walks[d].rows) * axes[d].stride + walks[d].remainder;
      m /= walks[d].rows;
      exists &= position < axes[d].out;
      pixel += position * stride;
      stride *= axes[d].out;
    }
    return exists ? ((m * stride + pixel) * GROUPS + group) * N : -1;
  }
};

#endif

/// Which of `rows` by `columns` pieces of which batch a worker has. Workers that share input are neighbours.
struct Piece {
  int batch, row, column;

  DEV Piece(const Params& p, u32 index, u32 rows, u32 columns) : column(index % columns) {
    index /= columns;
    batch = RANK == 0 ? index / rows : index % BATCHES;
    row = RANK == 0 ? index % rows : index / BATCHES;
  }
};
