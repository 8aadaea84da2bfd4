// Compositions of core ops that several formats have.
#pragma once

#include <string_view>
#include <vector>

#include "ir/compose.hpp"

namespace kiln {

using Values = std::vector<Value>;

void expect_rank(Value x, int lowest, int highest, std::string_view role = "an operand");
inline void expect_rank(Value x, int rank, std::string_view role) { expect_rank(x, rank, rank, role); }

/// x * factor + offset, leaving out what changes nothing.
Value affine(Builder& b, Value x, double factor, double offset = 0);
Value leaky_relu(Builder& b, Value x, Value slope);
Value elu(Builder& b, Value x, double alpha);
Value selu(Builder& b, Value x);
Value hard_sigmoid(Builder& b, Value x, double slope, double offset);
/// log(1 + x) and exp(x) - 1, precise near zero too.
Value log_one_plus(Builder& b, Value x);
Value exp_minus_one(Builder& b, Value x);
/// Over `axes`, which stay. It neither overflows nor turns infinities into NaN.
Value log_sum_exp(Builder& b, Value x, const Ints& axes);
Value cube_root(Builder& b, Value x);
Value round_half_away(Builder& b, Value x);
Value round_towards_zero(Builder& b, Value x);
/// floor(x / y) of integers, with no overflow on the way.
Value floor_quotient(Builder& b, Value x, Value y);
Value logical_not(Builder& b, Value x);
Value is_finite(Builder& b, Value x);
/// One bool, which is true if `flags` has no false element.
Value all_true(Builder& b, Value flags);
/// `x` where `condition` holds, else `otherwise`.
Value keep_where(Builder& b, Value condition, Value x, double otherwise);
/// (sum of |x| ^ order) ^ (1 / order), with `epsilon` added to the sum.
Value vector_norm(Builder& b, Value x, const Ints& axes, double order, double epsilon, bool keep_dims);
/// Every axis if `axes` is empty.
Ints axes_or_all(Value x, const Ints& axes);

Shape sizes_between(Value x, int first, int last);
Shape joined(Shape front, const Shape& back);
/// With the axes from `first` to `last` - 1 replaced by `sizes`.
Value replace_axes(Builder& b, Value x, int first, int last, const Shape& sizes);
/// The sizes in `target`, an int64 vector that only the run knows, with a -1 standing for what is left of `x`.
Shape inferred_at_run_time(Builder& b, Value x, Value target);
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
/// Makes an average divide by whole windows.
void count_overhang(op::Pool& pool);
/// Widths go axis by axis: before, after.
Value pad_axes(Builder& b, Value x, const Shape& widths, PadMode mode, Value fill);
/// Moves square blocks of channels-first pixels out of the channels, or into them. With `blocks_outer` a channel's
/// number counts blocks first and then the original channels.
Value depth_to_space(Builder& b, Value x, std::int64_t block, bool blocks_outer);
Value space_to_depth(Builder& b, Value x, std::int64_t block, bool blocks_outer);

}  // namespace kiln
