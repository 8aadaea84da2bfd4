// Layers that MXNet and Paddle share, in core ops. Images are channels-first unless a flag says otherwise.
#pragma once

#include <span>

#include "readers/dataflow/call.hpp"
#include "readers/formulas.hpp"

namespace kiln::dataflow {

/// Whether the one element of `x` is other than zero.
inline Value truth_of(Builder& b, Value x) { return cast(b, reshape(b, x, {}), DType::kBool); }

// ---- image_layers.cpp ----

Value image_last(Builder& b, Value x, bool channels_last);
Value image_back(Builder& b, Value x, bool channels_last);
Ints spatial_axes(Value x, bool channels_last);
/// The sizes of [O, C, kernel...] weights' taps.
Ints kernel_sizes(Value weights);
/// x + `bias` along the channels; `bias` may be none.
Value add_bias(Builder& b, Value x, Value bias, bool channels_last);
/// For channels-last `x` and [C, O / groups, kernel...] weights.
Value deconvolve(Builder& b, Value x, Value weights, const Window& window, std::int64_t groups);
/// Cell i of an axis covers floor(i * in / out) up to ceil((i + 1) * in / out).
Value adaptive_pool(Builder& b, Value x, PoolFn fn, const Shape& sizes, bool channels_last);
/// floor(size * scale)
Dim scaled_size(const Dim& size, double scale);
/// `how` has the mode, and a size and a scale (or none at all) for each spatial axis only.
Value resize_image(Builder& b, Value x, const op::Resize& how, bool channels_last);
/// Such a resize, with the batch and the channels of the channels-last `image`.
op::Resize over_all_axes(Value image, op::Resize how);
/// [H, W, (x, y)]: each cell's column and row.
Value cell_coordinates(Builder& b, const Dim& height, const Dim& width, DType dtype);
/// Where the transforms `theta` [N, 2, 3] send each cell of `plane`, as GridSample takes it.
Value affine_grid(Builder& b, Value theta, const Shape& plane, bool align_corners);
/// Statistics over each group of channels and all positions. `scale` and `bias` have a value a channel, or are none.
Value group_norm(Builder& b, Value x, const Dim& groups, Value scale, Value bias, double epsilon);

// ---- recurrent.cpp ----

enum class Cell { kRelu, kTanh, kLstm, kGru };
/// How many blocks of rows its weights have: i, f, g, o for an LSTM, and r, z, n for a GRU.
int gate_count(Cell cell);

/// One direction of one layer. Matrices are [gates * hidden, inputs].
struct CellWeights {
  Value input, hidden, input_bias, hidden_bias;
};

/// Runs stacked layers over x [T, N, C]. `weights` go layer by layer, forward before backward, as do the rows of each
/// of `states` [layers * directions, N or 1, hidden]. `lengths` [N] may be none. Returns the outputs [T, N, directions
/// * hidden] and then the final states.
Values recurrent_layers(Builder& b, Cell cell, Value x, std::span<const CellWeights> weights, int directions,
                        const Values& states, Value lengths);

}  // namespace kiln::dataflow
