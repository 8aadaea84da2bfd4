// Conv, ConvTranspose and MatMul: each result is the sum, in order, of the products of two rows.
#include <algorithm>
#include <array>

#include "backends/reference/sliding_window.hpp"

namespace kiln::reference {
namespace {

/// Rows of the left operand go this many at a time, side by side, which lets the compiler vectorise across them
/// without reordering any sum.
constexpr std::int64_t kLanes = 8;

template <class T>
using Lanes = std::array<T, kLanes>;

/// sums[lane * stride + j] = the sum over k of left[k][lane] * right[j][k], for the first `lanes` lanes.
template <class T>
void multiply_rows(const std::vector<Lanes<T>>& left, std::int64_t lanes, const T* right, std::int64_t columns, T* sums,
                   std::int64_t stride) {
  for (std::int64_t j = 0; j < columns; ++j) {
    Lanes<T> totals{};
    for (const Lanes<T>& values : left) {
      const T factor = *right++;
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; ++lane) totals[lane] += values[lane] * factor;
    }
    const Lanes<T> finished = totals;  // Indexing `totals` by a variable would keep it out of registers.
    for (std::int64_t lane = 0; lane < lanes; ++lane) sums[lane * stride + j] = finished[lane];
  }
}

/// Sums with `sum_products`, in double or in wrapping int64, and then applies the epilogue.
template <class SumProducts>
void run_product(const Program& epilogue, const Invocation& call, const SumProducts& sum_products) {
  const Tensor sums(accumulator_type(call.in[0].dtype), call.out[0].shape);
  if (is_float(call.in[0].dtype)) {
    store(sum_products(0.0), sums.view());
  } else {
    store(sum_products(std::int64_t{0}), sums.view());
  }
  if (epilogue.empty()) return convert_view(sums.view(), call.out[0]);
  std::vector<TensorView> inputs(call.in.begin() + 1, call.in.end());
  inputs[0] = sums.view();
  run_program(epilogue, inputs, call.out[0]);
}

void convolve(const Window& geometry, bool transposed, std::int64_t groups, std::int64_t pad_value,
              const Program& epilogue, const Invocation& call) {
  const Ints& filter_shape = call.in[1].shape;
  const SlidingWindow window(geometry, Ints(filter_shape.begin() + 1, filter_shape.end() - 1), transposed, call);
  const std::int64_t filters = filter_shape.front(), group_filters = filters / groups;
  const std::int64_t channels = call.in[0].shape.back(), group_channels = filter_shape.back();
  const std::int64_t depth = call.in[1].size() / filters, pixels = call.out[0].size() / filters;

  run_product(epilogue, call, [&]<class T>(T) {
    const std::vector<T> x = load<T>(call.in[0]), weights = load<T>(call.in[1]);
    std::vector<T> sums(pixels * filters);
    std::vector<Lanes<T>> patches(depth);
    Lanes<Ints> taps;
    for (std::int64_t first = 0; first < pixels; first += kLanes) {
      const std::int64_t lanes = std::min(kLanes, pixels - first);
      for (std::int64_t lane = 0; lane < lanes; ++lane) window.find_taps(first + lane, taps[lane]);
      for (std::int64_t group = 0; group < groups; ++group) {
        for (std::int64_t lane = 0; lane < lanes; ++lane) {
          std::int64_t k = 0;
          for (const std::int64_t tap : taps[lane]) {
            for (std::int64_t c = group * group_channels; c < (group + 1) * group_channels; ++c) {
              patches[k++][lane] = tap < 0 ? static_cast<T>(pad_value) : x[tap * channels + c];
            }
          }
        }
        multiply_rows(patches, lanes, weights.data() + group * group_filters * depth, group_filters,
                      sums.data() + first * filters + group * group_filters, filters);
      }
    }
    return sums;
  });
}

/// For each matrix of the result, which of an operand's matrices it takes.
Ints matrix_sources(const TensorView& operand, const TensorView& result) {
  const Ints own(operand.shape.begin(), operand.shape.end() - 2), all(result.shape.begin(), result.shape.end() - 2);
  Ints numbers(element_count(own));
  for (std::int64_t i = 0; i < std::ssize(numbers); ++i) numbers[i] = i;
  return load<std::int64_t>(broadcast_view({numbers.data(), DType::kInt64, own}, all));
}

}  // namespace

void compute(const op::Conv& op, const Invocation& call) {
  convolve(op.window, false, op.groups, is_float(call.in[0].dtype) ? 0 : op.pad_value, op.epilogue, call);
}

void compute(const op::ConvTranspose& op, const Invocation& call) {
  convolve(op.window, true, op.groups, 0, op.epilogue, call);
}

void compute(const op::MatMul& op, const Invocation& call) {
  const TensorView &left = call.in[0], &right = call.in[1], &result = call.out[0];
  const std::int64_t rows = result.shape.end()[-2], columns = result.shape.back(), depth = left.shape.back();
  const Ints left_matrices = matrix_sources(left, result), right_matrices = matrix_sources(right, result);

  run_product(op.epilogue, call, [&]<class T>(T) {
    const std::vector<T> a = load<T>(left);
    const std::vector<T> b = load<T>(op.transpose_b ? right : with_axes_last(right, {rank_of(right) - 2}));
    std::vector<T> sums(result.size());
    std::vector<Lanes<T>> block(depth);
    for (std::int64_t matrix = 0; matrix < std::ssize(left_matrices); ++matrix) {
      for (std::int64_t first = 0; first < rows; first += kLanes) {
        const std::int64_t lanes = std::min(kLanes, rows - first);
        for (std::int64_t lane = 0; lane < lanes; ++lane) {
          const T* row = a.data() + (left_matrices[matrix] * rows + first + lane) * depth;
          for (std::int64_t k = 0; k < depth; ++k) block[k][lane] = row[k];
        }
        multiply_rows(block, lanes, b.data() + right_matrices[matrix] * columns * depth, columns,
                      sums.data() + (matrix * rows + first) * columns, columns);
      }
    }
    return sums;
  });
}

}  // namespace kiln::reference
