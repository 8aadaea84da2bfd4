// Rewrites an input that bulk copies cannot read well, such as a three-channel image, as a padded tensor whose pixels
// are kFoldY x kFoldX blocks of the input's and a multiple of 16 bytes. The host defines:
//   Out, kChannels, kFoldY, kFoldX, kPackedChannels
//   kStrideY, kStrideX, kStrideChannel    within a packed pixel
//   ELEMENT    an expression over INPUT(type, i)
#pragma once

#include "hopper/parameters.cuh"
#include "kernels/scalar.cuh"

using namespace kiln::cuda::hopper;

constexpr int kVector = 16 / sizeof(Out), kPixelChunks = kPackedChannels / kVector;

template <class T>
DEV Wide<T> load_pixel(const Strided& input, u32 image, int y, int x, int dy, int dx, int channel) {
  const T* corner =
      static_cast<const T*>(input.data) + image * input.strides[0] + y * input.strides[1] + x * input.strides[2];
  return widen(corner[dy * input.strides[1] + dx * input.strides[2] + channel * input.strides[kMaxRowAxes]]);
}

#define INPUT(type, k) load_pixel<type>(p.inputs[k], image, y, x, dy, dx, channel)

DEV void repack_chunk(const RepackParameters& p, u32 pixel, u32 chunk) {
  const u32 line = pixel / p.packed_width, image = line / p.packed_height;
  const int x = (pixel - line * p.packed_width) * kFoldX - p.pad_x;
  const int y = (line - image * p.packed_height) * kFoldY - p.pad_y;
  Wide<Out> values[kVector];
  UNROLL
  for (int i = 0; i < kVector; ++i) {
    const u32 at = chunk * kVector + i, channel = at / kStrideChannel % kChannels;
    const u32 dx = at / kStrideX % kFoldX, dy = at / kStrideY % kFoldY;
    values[i] = p.pad_value;
    if (at < kFoldY * kFoldX * kChannels && y + dy < p.height && x + dx < p.width) values[i] = ELEMENT;
  }
  store<kVector>(static_cast<Out*>(p.output) + (u64(pixel) * kPixelChunks + chunk) * kVector, values);
}

extern "C" __global__ void __launch_bounds__(256) hopper_repack(const __grid_constant__ RepackParameters p) {
  const u32 index = blockIdx.x * 256 + threadIdx.x;
  wait_for_previous_kernel();
  release_next_kernel();
  if constexpr (kPixelChunks <= kMostChunksAThread) {  // A whole pixel a thread makes every position in it a constant.
    if (index >= p.chunks / kPixelChunks) return;
    UNROLL
    for (int chunk = 0; chunk < kPixelChunks; ++chunk) repack_chunk(p, index, chunk);
  } else if (index < p.chunks) {
    repack_chunk(p, index / kPixelChunks, index % kPixelChunks);
  }
}
