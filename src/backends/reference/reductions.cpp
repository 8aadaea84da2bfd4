// Ops along axes. Each moves its axes to the end and then works on one row at a time.
#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/reference/kernels.hpp"

namespace kiln::reference {
namespace {

template <class T>
T reduction_identity(ReduceFn fn, DType dtype) {
  if (fn == ReduceFn::kMin || fn == ReduceFn::kMax) return extreme_of<T>(dtype, fn == ReduceFn::kMax);
  return fn == ReduceFn::kProd ? 1 : 0;
}

template <class T>
T reduction_step(ReduceFn fn, T total, T x) {
  return fn == ReduceFn::kProd  ? total * x
         : fn == ReduceFn::kMin ? smaller(total, x)
         : fn == ReduceFn::kMax ? larger(total, x)
                                : total + x;
}

/// The order of TopK, in which NaN is above everything else.
template <class T>
bool sorts_below(T a, T b) {
  return a < b || (is_nan(b) && !is_nan(a));
}

}  // namespace

void compute(const op::Reduce& op, const Invocation& call) {
  const std::int64_t rows = call.out[0].size(), length = call.in[0].size() / rows;
  with_wide_type(call.in[0].dtype, [&]<class T>(T) {
    const std::vector<T> x = load<T>(with_axes_last(call.in[0], op.axes));
    std::vector<T> totals(rows, reduction_identity<T>(op.fn, call.in[0].dtype));
    for (std::int64_t row = 0; row < rows; ++row) {
      T total = totals[row];
      for (std::int64_t i = 0; i < length; ++i) total = reduction_step(op.fn, total, x[row * length + i]);
      // The mean of nothing is NaN, or 0 for integers, whose mean truncates.
      if (op.fn == ReduceFn::kMean && (length > 0 || std::is_same_v<T, double>)) total /= static_cast<T>(length);
      totals[row] = total;
    }
    store(totals, call.out[0]);
  });
}

void compute(const op::ArgReduce& op, const Invocation& call) {
  const std::int64_t rows = call.out[0].size(), length = call.in[0].shape[op.axis];
  with_wide_type(call.in[0].dtype, [&]<class T>(T) {
    const std::vector<T> x = load<T>(with_axes_last(call.in[0], {op.axis}));
    const auto beats = [&](T a, T b) { return (op.largest ? a > b : a < b) || (is_nan(a) && !is_nan(b)); };
    for (std::int64_t row = 0; row < rows; ++row) {
      const T* values = x.data() + row * length;
      std::int64_t best = 0;
      for (std::int64_t i = 1; i < length; ++i) {
        if (op.last ? !beats(values[best], values[i]) : beats(values[i], values[best])) best = i;
      }
      call.out[0].as<std::int64_t>()[row] = best;
    }
  });
}

void compute(const op::Cumulate& op, const Invocation& call) {
  const std::int64_t length = call.in[0].shape[op.axis];
  with_wide_type(call.in[0].dtype, [&]<class T>(T) {
    std::vector<T> x = load<T>(with_axes_last(call.in[0], {op.axis}));
    const T identity = reduction_identity<T>(op.fn, call.in[0].dtype);
    for (std::int64_t start = 0; start < std::ssize(x); start += length) {
      T total = identity;
      for (std::int64_t i = 0; i < length; ++i) {
        T& value = x[start + (op.reverse ? length - 1 - i : i)];
        const T before = std::exchange(total, reduction_step(op.fn, total, value));
        value = op.exclusive ? before : total;
      }
    }
    store(x, with_axes_last(call.out[0], {op.axis}));
  });
}

void compute(const op::TopK& op, const Invocation& call) {
  const std::int64_t length = call.in[0].shape[op.axis], k = call.out[0].shape[op.axis];
  with_wide_type(call.in[0].dtype, [&]<class T>(T) {
    const std::vector<T> x = load<T>(with_axes_last(call.in[0], {op.axis}));
    std::vector<T> values;
    Ints indices, order(length);
    for (const T* row = x.data(); row < x.data() + x.size(); row += length) {
      std::iota(order.begin(), order.end(), std::int64_t{0});
      std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](std::int64_t a, std::int64_t b) {
        if (sorts_below(row[a], row[b])) return !op.largest;
        return sorts_below(row[b], row[a]) ? op.largest : a < b;
      });
      for (std::int64_t i = 0; i < k; ++i) {
        values.push_back(row[order[i]]);
        indices.push_back(order[i]);
      }
    }
    store(values, with_axes_last(call.out[0], {op.axis}));
    store(indices, with_axes_last(call.out[1], {op.axis}));
  });
}

}  // namespace kiln::reference
