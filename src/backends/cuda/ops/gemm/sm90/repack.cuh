// Rewrites an input that bulk copies cannot read well, such as a three-channel image, as a padded tensor whose pixels
// are kFoldY x kFoldX blocks of the input's and a multiple of 16 bytes. The config has:
//   Out, kChannels, kFoldY, kFoldX, kPackedChannels
//   kVolume   whether an "image" is one plane of a volume
//   kStrideY, kStrideX, kStrideChannel    within a packed pixel
//   result    the element-wise functor, of the faults and an Element
#pragma once

#include "device/faults.cuh"
#include "ops/gemm/sm90/parameters.cuh"

using namespace kiln::cuda::hopper;

template <class C>
struct Repack {
  using Out = typename C::Out;
  static constexpr int kVector = 16 / sizeof(Out), kPixelChunks = C::kPackedChannels / kVector;
  static constexpr u32 kPixelElements = C::kFoldY * C::kFoldX * C::kChannels;

  template <class T>
  static DEV Wide<T> load_pixel(const Strided& input, u32 depth, u32 image, int y, int x, int dy, int dx, int channel) {
    const i64 plane =
        C::kVolume ? image / depth * input.strides[0] + image % depth * input.strides[3] : image * input.strides[0];
    const T* corner = static_cast<const T*>(input.data) + plane + y * input.strides[1] + x * input.strides[2];
    return widen(corner[dy * input.strides[1] + dx * input.strides[2] + channel * input.strides[kMaxRowAxes]]);
  }

  /// What the functor may read.
  struct Element {
    const RepackParameters& p;
    u32 image;
    int y, x;
    u32 dy, dx, channel;

    template <class T>
    DEV Wide<T> input(int k) const {
      return load_pixel<T>(p.inputs[k], p.depth, image, y, x, dy, dx, channel);
    }
  };

  // The corner of a packed pixel in the input.
  struct Corner {
    u32 image;
    int y, x;

    DEV Corner(const RepackParameters& p, u32 pixel) {
      const u32 line = pixel / p.packed_width;
      image = line / p.packed_height;
      y = (line - image * p.packed_height) * C::kFoldY - p.pad_y;
      x = (pixel - line * p.packed_width) * C::kFoldX - p.pad_x;
    }

    DEV Wide<Out> read(const RepackParameters& p, u32 dy, u32 dx, u32 channel, Faults& faults) const {
      return y + dy < p.height && x + dx < p.width
                 ? Wide<Out>(C::result(faults, Element{p, image, y, x, dy, dx, channel}))
                 : Wide<Out>(p.pad_value);
    }
  };

  static DEV void repack_chunk(const RepackParameters& p, u32 index, Faults& faults) {
    const Corner corner(p, index / kPixelChunks);
    Wide<Out> values[kVector];
    UNROLL
    for (int i = 0; i < kVector; ++i) {
      const u32 at = index % kPixelChunks * kVector + i;
      values[i] = p.pad_value;
      if (at >= kPixelElements) continue;
      values[i] = corner.read(p, at / C::kStrideY % C::kFoldY, at / C::kStrideX % C::kFoldX,
                              at / C::kStrideChannel % C::kChannels, faults);
    }
    store<kVector>(static_cast<Out*>(p.output) + u64(index) * kVector, values);
  }

  // Neighbouring threads read neighbouring columns of the input, and write neighbouring chunks.
  template <int kPixels>
  static DEV void repack_pixels(const RepackParameters& p, Faults& faults) {
    __shared__ uint4 chunks[kPixels * kPixelChunks];
    const u32 slot = threadIdx.x / C::kFoldX, dx = threadIdx.x % C::kFoldX, pixel = blockIdx.x * kPixels + slot;
    if (slot < kPixels && pixel < p.chunks / kPixelChunks) {
      const Corner corner(p, pixel);
      Out* const packed = reinterpret_cast<Out*>(chunks) + slot * C::kPackedChannels;
      UNROLL
      for (u32 i = 0; i < C::kFoldY * C::kChannels; ++i) {
        const u32 dy = i / C::kChannels, channel = i % C::kChannels;
        packed[dy * C::kStrideY + dx * C::kStrideX + channel * C::kStrideChannel] =
            convert<Out>(corner.read(p, dy, dx, channel, faults));
      }
      for (u32 i = kPixelElements + dx; i < C::kPackedChannels; i += C::kFoldX) packed[i] = Out{};
    }
    __syncthreads();
    const u32 first = blockIdx.x * kPixels * kPixelChunks;
    UNROLL
    for (u32 i = 0; i < kPixels * kPixelChunks; i += kRepackThreads) {
      const u32 at = i + threadIdx.x;
      if (at < kPixels * kPixelChunks && first + at < p.chunks) static_cast<uint4*>(p.output)[first + at] = chunks[at];
    }
  }

  static DEV void run(const RepackParameters& p) {
    constexpr int kPixels = staged_pixels(C::kFoldX, 16 * kPixelChunks);
    wait_for_previous_kernel();
    release_next_kernel();
    Faults faults;
    if constexpr (kPixels > 0) {
      repack_pixels<kPixels>(p, faults);
    } else if (const u32 index = blockIdx.x * kRepackThreads + threadIdx.x; index < p.chunks) {
      repack_chunk(p, index, faults);
    }
    faults.report(p.fault_sink);
  }
};

#define REPACK_KERNEL(name, Config)                                                                               \
  extern "C" __global__ void __launch_bounds__(kRepackThreads) name(const __grid_constant__ RepackParameters p) { \
    Repack<Config>::run(p);                                                                                       \
  }
