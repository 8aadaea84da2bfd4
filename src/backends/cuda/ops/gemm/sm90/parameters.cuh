// What the Hopper kernels and their host code agree on. Both compile this file.
#pragma once

#include "device/fault_sink.cuh"

namespace kiln::cuda::hopper {

constexpr int kMaxStages = 24, kMaxOutputBuffers = 8, kBarrierBytes = 576;
constexpr int kMaxScalars = 8, kMaxStrided = 4, kMaxRowAxes = 4;
constexpr int kPatchWidth = 8;  // Of a tile of patch_loop.cuh, in pixels.

// Weight rows are permuted so that, of each piece of 32 accumulator columns, thread `quarter` of a row holds eight
// neighbouring channels, and needs no shuffle to store them. This is the first of them. With a `group` of 64 its
// channels in two pieces are neighbours too, which keeps 16-bit stores to shared memory free of bank conflicts.
constexpr int first_channel(int piece, int quarter, int group) {
  return piece / (group / 32) * group + quarter * (group / 4) + piece % (group / 32) * 8;
}

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// How the K steps of one term walk its input: channels first, then filter columns, rows and planes.
struct Walk {
  int im2col;  // Else the input is a plain matrix.
  int chunks;  // K steps for each tap.
  int taps_x, stride_x, stride_y, dilation_x, dilation_y, pad_x, pad_y;
  int taps_y, stride_z, dilation_z, pad_z;  // Only of a volume.
};

// A tensor that is read one element at a time. Strides are in elements; the channels' comes last.
struct Strided {
  const void* data;
  long long strides[kMaxRowAxes + 1];
};

struct ProductParameters {
  TensorMap input_maps[2];  // Of two terms, or of both operands of a batch of products.
  TensorMap output_map, residual_map;
  const char* weights;  // [K step][packed column][K bytes], swizzled ahead of time.
  const char* table;    // The epilogue's constants for each channel: [piece][half][constant][quarter][4].
  const char* residual;
  char* output;
  long long residual_pitch, output_pitch;  // Bytes from one row to the next.
  // Of the node that an Ending computes.
  const void* ending_inputs[2];
  char* ending_output;
  long long ending_pitch;
  int rows, channels, packed_columns, tiles, tiles_across;
  int steps, first_term_steps;
  int depth, height, width;         // Of the output.
  int group_inputs, group_outputs;  // A column reads the input channels of its own group.
  int stages, weight_slots, output_buffers;
  int keeps_weights;  // A persistent block stays on one column of tiles, and loads its weights once.
  int reverse;        // Walks the tiles backwards, to start on what the layer before left in L2.
  int band;           // Pairs of blocks finish so many columns of tiles before the next, whose weights then fit in L2.
  int token_rows;     // How many rows go with each of the `skipped_rows`.
  const long long* skipped_rows;
  Walk walks[2];
  int batch_steps[2][2];  // For each operand of a batch of products, and each batch axis: 0 if it broadcasts, else 1.
  unsigned scalars[kMaxScalars];
  unsigned row_sizes[kMaxRowAxes];
  Strided strided[kMaxStrided];
  FaultSink fault_sink;
};

constexpr int kChainBoxBytes = 128, kMaxChainBoxes = 8, kChainBarrierBytes = 1024;
constexpr int kChainLoaderRegisters = 40;

// The registers of a chain's multiplying threads: the block's, less those that its loading warpgroup keeps.
constexpr int chain_registers(int warpgroups) {
  const int at_launch = 512 / (warpgroups + 1) / 8 * 8;
  return warpgroups == 1 ? 255 : (at_launch * (warpgroups + 1) - kChainLoaderRegisters) / warpgroups / 8 * 8;
}

// See chain.cuh. A GEMM that the chain lacks has no parameters.
struct ChainParameters {
  ProductParameters head, body, tail;
  int input_slots, weight_slots, box_slots;
  int keeps_weights;  // The ring holds all the weights, which are loaded once.
};

constexpr int kRepackThreads = 256;

// How many pixels a block repacks through shared memory, or 0 where each thread makes one 16-byte chunk by itself.
constexpr int staged_pixels(int fold_x, int pixel_bytes) {
  const int pixels = kRepackThreads / fold_x;
  return (fold_x > 1 || pixel_bytes <= 32) && pixels * pixel_bytes <= 32 << 10 ? pixels : 0;
}

struct RepackParameters {
  Strided inputs[kMaxStrided];  // [batch, y, x, z, channel]
  void* output;
  unsigned chunks;  // Of 16 bytes, in all.
  unsigned packed_height, packed_width, depth, height, width;
  int pad_y, pad_x, pad_value;
  FaultSink fault_sink;
};

}  // namespace kiln::cuda::hopper
