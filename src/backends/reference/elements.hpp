// How the reference reads and writes elements. All arithmetic is in one of three wide types: double for floats, uint64
// for itself, and int64 for every other integer and for bools.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "kiln/tensor.hpp"
#include "support/numeric.hpp"

namespace kiln::reference {

template <class T>
constexpr DType kWideType = std::is_same_v<T, double> ? DType::kFloat64
                            : std::is_signed_v<T>     ? DType::kInt64
                                                      : DType::kUInt64;

/// Calls `work` with a zero of the wide type that holds every value of `dtype`.
template <class Work>
void with_wide_type(DType dtype, const Work& work) {
  if (is_float(dtype)) {
    work(0.0);
  } else if (dtype == DType::kUInt64) {
    work(std::uint64_t{0});
  } else {
    work(std::int64_t{0});
  }
}

/// Converts between views of one shape, whatever their types and strides.
void convert_view(const TensorView& from, const TensorView& to);

/// A view's elements in row-major order.
template <class T>
std::vector<T> load(const TensorView& from) {
  std::vector<T> values(from.size());
  convert_view(from, {values.data(), kWideType<T>, from.shape});
  return values;
}

/// Rounds floats and wraps integers.
template <class T>
void store(const std::vector<T>& values, const TensorView& to) {
  convert_view({const_cast<T*>(values.data()), kWideType<T>, to.shape}, to);
}

/// The value that every other is above (`lowest`) or below: an infinity, if the type has one.
template <class T>
T extreme_of(DType dtype, bool lowest) {
  if (dtype == DType::kBool) return lowest ? 0 : 1;
  const double infinity = lowest ? -__builtin_inf() : __builtin_inf();
  std::uint64_t narrow = 0;
  T wide = 0;
  convert_elements(&infinity, DType::kFloat64, &narrow, dtype, 1);
  convert_elements(&narrow, dtype, &wide, kWideType<T>, 1);
  return wide;
}

template <class T>
bool is_nan(T x) {
  if constexpr (std::is_same_v<T, double>) return __builtin_isnan(x);
  return false;
}

/// The smaller and the larger of two values, passing NaN on.
template <class T>
T smaller(T a, T b) {
  return a < b || is_nan(a) ? a : b;
}
template <class T>
T larger(T a, T b) {
  return a > b || is_nan(a) ? a : b;
}

inline int rank_of(const TensorView& view) { return static_cast<int>(view.shape.size()); }
Ints strides_of(const TensorView& view);
/// The product of the sizes of axes `first` to `last` - 1.
std::int64_t count_between(const Ints& shape, int first, int last);
std::byte* address_of(const TensorView& view, std::int64_t offset);

/// The same elements with the axes in the order `perm`.
TensorView permuted(const TensorView& view, const Ints& perm);
/// The same elements with `axes` moved to the end, so that what lies along them forms one row.
TensorView with_axes_last(const TensorView& view, const Ints& axes);
TensorView broadcast_view(const TensorView& view, const Ints& shape);

/// Steps `index` to the next position in `shape`, in row-major order; after the last, back to the first.
inline void next_index(Ints& index, std::span<const std::int64_t> shape) {
  for (std::size_t axis = index.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return;
    index[axis] = 0;
  }
}

/// Hands out a strided view's elements in row-major order, a block at a time.
class ElementStream {
 public:
  explicit ElementStream(const TensorView& view);
  /// The next `count` elements: in place if they lie together, else copied to `buffer`.
  const void* next(std::int64_t count, void* buffer);

 private:
  void skip(std::int64_t count);

  const std::byte* position_;
  std::int64_t width_;
  Ints shape_, byte_strides_, index_;  ///< With neighbouring axes merged wherever their strides allow.
};

}  // namespace kiln::reference
