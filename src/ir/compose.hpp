// Shorthands over Builder::add, with NumPy's conventions: a negative axis counts from the end.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// `axis` as an index from 0. Refuses one that is out of range.
int normalize_axis(std::int64_t axis, int rank);
/// Normalised, sorted and without repeats.
Ints normalize_axes(const Ints& axes, int rank);
/// first, first + 1, ... last - 1
Ints axis_range(std::int64_t first, std::int64_t last);
Ints inverse_permutation(const Ints& perm);

Value scalar(Builder& b, DType dtype, double value);
/// A one-dimensional tensor of sizes, and a scalar one.
Value dims_tensor(Builder& b, const Shape& values, DType dtype = DType::kInt64);
Value dim_scalar(Builder& b, const Dim& value, DType dtype = DType::kInt64);
Value full(Builder& b, DType dtype, const Shape& shape, double value);

Value unary(Builder& b, UnaryFn fn, Value x);
Value binary(Builder& b, BinaryFn fn, Value x, Value y);
/// With a literal of the other operand's type.
Value binary(Builder& b, BinaryFn fn, Value x, double y);
Value binary(Builder& b, BinaryFn fn, double x, Value y);
#define KILN_DECLARE_SHORTHAND(name, fn)  \
  template <class X, class Y>             \
  Value name(Builder& b, X x, Y y) {      \
    return binary(b, BinaryFn::fn, x, y); \
  }
KILN_DECLARE_SHORTHAND(add, kAdd)
KILN_DECLARE_SHORTHAND(sub, kSub)
KILN_DECLARE_SHORTHAND(mul, kMul)
KILN_DECLARE_SHORTHAND(divide, kDiv)
KILN_DECLARE_SHORTHAND(minimum, kMin)
KILN_DECLARE_SHORTHAND(maximum, kMax)
KILN_DECLARE_SHORTHAND(equal_to, kEqual)
KILN_DECLARE_SHORTHAND(less_than, kLess)
#undef KILN_DECLARE_SHORTHAND
Value where(Builder& b, Value condition, Value x, Value y);
Value cast(Builder& b, Value x, DType to);
Value clip(Builder& b, Value x, double low, double high);

Value reshape(Builder& b, Value x, Shape shape);
/// One entry of `shape` may be -1, for whatever size is left.
Value reshape_inferred(Builder& b, Value x, Shape shape);
Value squeeze(Builder& b, Value x, const Ints& axes);
/// `axes` are positions in the result.
Value unsqueeze(Builder& b, Value x, const Ints& axes);
/// To a matrix whose rows span the axes before `axis`.
Value flatten(Builder& b, Value x, int axis);
/// A vector, reshaped so that it broadcasts along `axis` of a tensor of rank `rank`.
Value along_axis(Builder& b, Value vector, std::int64_t axis, int rank);
Value transpose(Builder& b, Value x, Ints perm);
Value move_axis(Builder& b, Value x, std::int64_t from, std::int64_t to);
/// [N, C, spatial...] to [N, spatial..., C], and back. They serve [O, C, kernel...] weights too.
Value to_channels_last(Builder& b, Value x);
Value to_channels_first(Builder& b, Value x);
/// To the shape that `x` and `shape` both broadcast to.
Value expand(Builder& b, Value x, const Shape& shape);
Value tile(Builder& b, Value x, const Shape& repeats);
/// `size` elements from `start` on one axis, which must all exist.
Value narrow(Builder& b, Value x, std::int64_t axis, const Dim& start, const Dim& size);
/// x[start:stop:step] on one axis, as in Python: negative bounds count from the end and all are clamped.
Value slice(Builder& b, Value x, std::int64_t axis, const std::optional<Dim>& start, const std::optional<Dim>& stop,
            std::int64_t step = 1);
std::vector<Value> split(Builder& b, Value x, std::int64_t axis, const Shape& sizes);
Value concat(Builder& b, std::vector<Value> parts, std::int64_t axis);
Value stack(Builder& b, std::vector<Value> parts, std::int64_t axis);
Value gather(Builder& b, Value data, Value indices, std::int64_t axis);
/// A gather for which a negative index is an error.
Value gather_forward(Builder& b, Value data, Value indices, std::int64_t axis);
/// Puts negative indices out of range, for an op that would count them from the end.
Value forward_only(Builder& b, Value indices);
/// start, start + step, ... before `limit`; all three are scalars of one type. Floats are counted by a
/// division in `counted_in`.
Value arange(Builder& b, Value start, Value limit, Value step, DType counted_in = DType::kFloat64);

Value reduce(Builder& b, ReduceFn fn, Value x, const Ints& axes, bool keep_dims);
/// numpy.matmul, vectors included.
Value matmul(Builder& b, Value x, Value y);
Value softmax(Builder& b, Value x, std::int64_t axis, bool log = false);
/// Turns pairs of numbers, which lie along the negative `axis` of size 2, by angles that broadcast to `x`.
Value rotate_pairs(Builder& b, Value x, Value cos, Value sin, int axis);
/// Inference-time batch normalisation along `axis`, as one Mul and one Add. `gamma` and `beta` may be none.
Value batch_norm(Builder& b, Value x, std::int64_t axis, Value gamma, Value beta, Value mean, Value variance,
                 double epsilon);
/// x / (bias + alpha * (sum of squares from `before` channels below to `after` above)) ^ beta
Value local_response_norm(Builder& b, Value x, std::int64_t axis, std::int64_t before, std::int64_t after, double bias,
                          double alpha, double beta);

/// Sets `window`'s pads so that each axis of channels-last `x` has ceil(in / stride) positions. An odd cell goes at
/// the end, or with `odd_first` at the start.
void pad_same(Window& window, Value x, const Ints& kernel, bool odd_first = false);
/// Pool::overhang for sizes that round up. With `drop_outside`, a last window that starts in the padding is dropped.
Shape ceil_overhang(const Window& window, Value x, const Ints& kernel, bool drop_outside);

/// A composite op, spelled out in simpler ones.
Value decompose(Builder& b, const Op& composite, const std::vector<Value>& operands);

}  // namespace kiln
