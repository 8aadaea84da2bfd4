// The Gather and Scatter families.
#include <cstring>

#include "backends/reference/kernels.hpp"
#include "support/format.hpp"

namespace kiln::reference {
namespace {

std::int64_t checked_index(std::int64_t index, const TensorView& data, int axis, bool from_end = true) {
  const std::int64_t size = data.shape[axis], lowest = from_end ? -size : 0;
  if (index < lowest || index >= size) refuse("index {} is out of range for axis {}, of size {}", index, axis, size);
  return index < 0 ? index + size : index;
}

/// The runs of elements that indices select in `data`.
struct Selection {
  Ints starts;
  std::int64_t run = 1;
};

Selection select_elements(const TensorView& data, const TensorView& indices, int axis) {
  const Ints strides = dense_strides(data.shape);
  Selection selection{load<std::int64_t>(indices)};
  Ints position(indices.shape.size());
  for (std::int64_t& start : selection.starts) {
    start = checked_index(start, data, axis) * strides[axis];
    for (int other = 0; other < rank_of(data); ++other) {
      if (other != axis) start += checked_index(position[other], data, other) * strides[other];
    }
    next_index(position, indices.shape);
  }
  return selection;
}

Selection select_slices(const TensorView& data, const TensorView& indices, int batch_dims) {
  const Ints strides = dense_strides(data.shape), coordinates = load<std::int64_t>(indices);
  const int depth = static_cast<int>(indices.shape.back()), last = rank_of(indices) - 1;
  const std::int64_t per_batch = count_between(indices.shape, batch_dims, last);
  const std::int64_t batch_size = count_between(data.shape, batch_dims, rank_of(data));
  Selection selection{Ints(count_between(indices.shape, 0, last)),
                      count_between(data.shape, batch_dims + depth, rank_of(data))};
  for (std::int64_t i = 0; i < std::ssize(selection.starts); ++i) {
    selection.starts[i] = i / per_batch * batch_size;
    for (int k = 0; k < depth; ++k) {
      selection.starts[i] += checked_index(coordinates[i * depth + k], data, batch_dims + k) * strides[batch_dims + k];
    }
  }
  return selection;
}

void gather_selection(const Selection& selection, const Invocation& call) {
  const std::size_t bytes = selection.run * size_of(call.in[0].dtype);
  for (std::size_t i = 0; i < selection.starts.size(); ++i) {
    std::memcpy(call.out[0].as<std::byte>() + i * bytes, address_of(call.in[0], selection.starts[i]), bytes);
  }
}

/// Updates apply in row-major order, so of two that replace one element the later stays.
void scatter_selection(const Selection& selection, ScatterFn fn, const Invocation& call) {
  with_wide_type(call.in[0].dtype, [&]<class T>(T) {
    std::vector<T> data = load<T>(call.in[0]);
    const std::vector<T> updates = load<T>(call.in[2]);
    const T* update = updates.data();
    for (const std::int64_t start : selection.starts) {
      for (std::int64_t i = start; i < start + selection.run; ++i, ++update) {
        data[i] = fn == ScatterFn::kAdd   ? data[i] + *update
                  : fn == ScatterFn::kMul ? data[i] * *update
                  : fn == ScatterFn::kMin ? smaller(data[i], *update)
                  : fn == ScatterFn::kMax ? larger(data[i], *update)
                                          : *update;
      }
    }
    store(data, call.out[0]);
  });
}

}  // namespace

void compute(const op::Gather& op, const Invocation& call) {
  Ints positions = load<std::int64_t>(call.in[1]);
  for (std::int64_t& position : positions) position = checked_index(position, call.in[0], op.axis, op.from_end);
  take(call.in[0], op.axis, positions, nullptr, call.out[0]);
}

void compute(const op::GatherElements& op, const Invocation& call) {
  gather_selection(select_elements(call.in[0], call.in[1], op.axis), call);
}

void compute(const op::GatherND& op, const Invocation& call) {
  gather_selection(select_slices(call.in[0], call.in[1], op.batch_dims), call);
}

void compute(const op::ScatterElements& op, const Invocation& call) {
  scatter_selection(select_elements(call.in[0], call.in[1], op.axis), op.fn, call);
}

void compute(const op::ScatterND& op, const Invocation& call) {
  scatter_selection(select_slices(call.in[0], call.in[1], 0), op.fn, call);
}

}  // namespace kiln::reference
