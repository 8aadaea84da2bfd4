// Layers that MXNet and Paddle share, in core ops. Images are channels-first unless a flag says otherwise.
#pragma once

#include <span>

#include "readers/dataflow/call.hpp"

namespace kiln::dataflow {

// ---- formulas.cpp ----

void expect_rank(Value x, int lowest, int highest);
/// x * factor + offset, leaving out what changes nothing.
Value affine(Builder& b, Value x, double factor, double offset = 0);
Value leaky_relu(Builder& b, Value x, Value slope);
Value elu(Builder& b, Value x, double alpha);
Value selu(Builder& b, Value x);
Value hard_sigmoid(Builder& b, Value x, double slope, double offset);
Value round_half_away(Builder& b, Value x);
Value round_towards_zero(Builder& b, Value x);
Value logical_not(Builder& b, Value x);
/// `x` where `condition` holds, else `otherwise`.
Value keep_where(Builder& b, Value condition, Value x, double otherwise);
/// (sum of |x| ^ order) ^ (1 / order), with `epsilon` added to the sum.
Value vector_norm(Builder& b, Value x, const Ints& axes, double order, double epsilon, bool keep_dims);
/// Every axis if `axes` is empty.
Ints axes_or_all(Value x, const Ints& axes);

Shape sizes_between(Value x, int first, int last);
/// With the axes from `first` to `last` - 1 replaced by `sizes`.
Value replace_axes(Builder& b, Value x, int first, int last, const Shape& sizes);
/// x[..., index, ...]
Value slice_at(Builder& b, Value x, std::int64_t axis, const Dim& index);
Values split_evenly(Builder& b, Value x, std::int64_t axis, std::int64_t parts);
Value flip(Builder& b, Value x, const Ints& axes);
/// int64 0, 1, ... count - 1, shaped to broadcast along `axis` of a tensor of rank `rank`.
Value counting(Builder& b, const Dim& count, std::int64_t axis = 0, int rank = 1);
Value as_indices(Builder& b, Value x);
/// Bools, on a new last axis.
Value one_hot(Builder& b, Value indices, const Dim& depth);
Value sum_of(Builder& b, const Values& terms);
Value product_of_matrices(Builder& b, Value x, Value y, bool transpose_x, bool transpose_y);
/// Widths go axis by axis: before, after.
Value pad_axes(Builder& b, Value x, const Shape& widths, PadMode mode, Value fill);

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
Value resize_image(Builder& b, Value x, op::Resize how, bool channels_last);
/// [H, W, (x, y)]: each cell's column and row.
Value cell_coordinates(Builder& b, const Dim& height, const Dim& width, DType dtype);
/// Where the transforms `theta` [N, 2, 3] send each cell of `plane`, as GridSample takes it.
Value affine_grid(Builder& b, Value theta, const Shape& plane, bool align_corners);
/// Statistics over each group of channels and all positions. `scale` and `bias` have a value a channel, or are none.
Value group_norm(Builder& b, Value x, const Dim& groups, Value scale, Value bias, double epsilon);
/// Moves square blocks of pixels out of the channels, or into them. With `blocks_outer` a channel's number counts
/// blocks first and then the original channels.
Value depth_to_space(Builder& b, Value x, std::int64_t block, bool blocks_outer);
Value space_to_depth(Builder& b, Value x, std::int64_t block, bool blocks_outer);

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
