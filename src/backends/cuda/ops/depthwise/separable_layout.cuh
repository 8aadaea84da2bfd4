// The sizes and the shared memory of a block of separable.cuh. The kernel and its host code both compile this file.
#pragma once

namespace kiln::cuda {

/// The most neighbouring pixels that one thread of the depthwise convolution makes.
constexpr int kStripPixels = 4;
/// On one SM, which leaves each 64 registers. Two blocks of the largest size then fit, one of them the next kernel's.
constexpr int kSeparableThreadsPerSm = 1024;

struct SeparableLayout {
  /// Channels. `inputs` or `outputs` is 0 where there is no such pointwise convolution.
  int inputs, hidden, outputs;
  int kernel_y, kernel_x, stride_y, stride_x;
  int constant_bytes;  ///< That the inner epilogues read, for each channel.
  int tile_y, tile_x, slices;

  /// To what a warp multiplies at a time.
  static constexpr int padded(int size) { return (size + 15) / 16 * 16; }
  /// Bytes, an odd multiple of 16, which keeps eight rows in different banks.
  static constexpr int pitch(int channels) { return 2 * padded(channels) + 16; }

  constexpr int slice() const { return padded((hidden + slices - 1) / slices); }
  constexpr int span_y() const { return (tile_y - 1) * stride_y + kernel_y; }
  constexpr int span_x() const { return (tile_x - 1) * stride_x + kernel_x; }
  constexpr int window_rows() const { return padded(span_y() * span_x()); }
  constexpr int pixels() const { return tile_y * tile_x; }
  /// Longer strips share more loads, and shorter ones keep more threads busy.
  constexpr int strip(int threads) const {
    const int pairs = pixels() * slice() / 2;
    return pairs <= threads ? 1 : pairs <= 2 * threads ? 2 : kStripPixels;
  }
  /// The pixels that each block of a cluster finishes.
  constexpr int own_pixels() const { return (pixels() + slices - 1) / slices; }
  constexpr int sums_pitch() const { return 4 * (padded(outputs) + 8); }

  // Offsets. The depthwise convolution's input comes first.
  constexpr int input_at() const { return window_rows() * pitch(slice()); }
  constexpr int expansion_at() const { return input_at() + (inputs ? window_rows() * pitch(inputs) : 0); }
  constexpr int filtered_at() const { return expansion_at() + (inputs ? slice() * pitch(inputs) : 0); }
  constexpr int projection_at() const { return filtered_at() + (outputs ? padded(pixels()) * pitch(slice()) : 0); }
  constexpr int sums_at() const { return projection_at() + padded(outputs) * pitch(slice()); }
  constexpr int filters_at() const { return sums_at() + (outputs ? slices * own_pixels() * sums_pitch() : 0); }
  constexpr int constants_at() const { return filters_at() + 4 * kernel_y * kernel_x * slice(); }
  constexpr int barrier_at() const { return constants_at() + constant_bytes * slice(); }
  constexpr int bytes() const { return barrier_at() + 8; }
};

}  // namespace kiln::cuda
