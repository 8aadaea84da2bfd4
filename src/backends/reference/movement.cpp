// Ops that make or move elements without looking at them.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/reference/kernels.hpp"
#include "support/format.hpp"

namespace kiln::reference {
namespace {

std::int64_t wrap_position(std::int64_t position, std::int64_t period) { return (position % period + period) % period; }

/// Where a position outside an axis of `size` elements takes its value from.
std::int64_t padding_source(PadMode mode, std::int64_t position, std::int64_t size) {
  if (mode == PadMode::kConstant) return kFill;
  if (size <= 0) refuse("an axis without elements cannot be padded in mode {}", to_string(mode));
  if (mode == PadMode::kEdge || size == 1) return std::clamp<std::int64_t>(position, 0, size - 1);
  if (mode == PadMode::kWrap) return wrap_position(position, size);
  const std::int64_t repeated_edge = mode == PadMode::kSymmetric ? 1 : 0;
  const std::int64_t period = 2 * (size - 1 + repeated_edge), phase = wrap_position(position, period);
  return phase < size ? phase : period - repeated_edge - phase;
}

/// Cropping comes first, so padding never brings back what was cropped.
Ints padded_positions(PadMode mode, std::int64_t size, std::int64_t begin, std::int64_t end) {
  const std::int64_t first = std::max<std::int64_t>(-begin, 0), kept = size + std::min<std::int64_t>(end, 0) - first;
  Ints positions(size + begin + end);
  for (std::int64_t i = 0; i < std::ssize(positions); ++i) {
    const std::int64_t position = i - begin - first;
    const std::int64_t source = position >= 0 && position < kept ? position : padding_source(mode, position, kept);
    positions[i] = source == kFill ? kFill : first + source;
  }
  return positions;
}

}  // namespace

void take(const TensorView& from, int axis, const Ints& positions, const void* fill, const TensorView& to) {
  const std::size_t width = size_of(from.dtype), run = count_between(from.shape, axis + 1, rank_of(from)) * width;
  if (run == 0) return;
  const std::int64_t outer = count_between(from.shape, 0, axis);
  auto* target = to.as<std::byte>();
  for (std::int64_t i = 0; i < outer; ++i) {
    for (const std::int64_t position : positions) {
      if (position == kFill) {
        for (std::size_t at = 0; at < run; at += width) std::memcpy(target + at, fill, width);
      } else {
        std::memcpy(target, from.as<std::byte>() + (i * from.shape[axis] + position) * run, run);
      }
      target += run;
    }
  }
}

Tensor take(const TensorView& from, int axis, const Ints& positions, const void* fill) {
  Ints shape = from.shape;
  shape[axis] = std::ssize(positions);
  Tensor result(from.dtype, shape);
  take(from, axis, positions, fill, result.view());
  return result;
}

void compute(const op::Dims& op, const Invocation& call) {
  store(kiln::evaluate(op.values, call.symbols), call.out[0]);
}

void compute(const op::BitCast& /*op*/, const Invocation& call) {
  std::memcpy(call.out[0].data, call.in[0].data, call.out[0].bytes());
}

void compute(const op::Iota& /*op*/, const Invocation& call) {
  std::iota(call.out[0].as<std::int64_t>(), call.out[0].as<std::int64_t>() + call.out[0].size(), std::int64_t{0});
}

void compute(const op::Reshape& /*op*/, const Invocation& call) {
  std::memmove(call.out[0].data, call.in[0].data, call.out[0].bytes());
}

void compute(const op::Transpose& op, const Invocation& call) {
  copy_elements(permuted(call.in[0], op.perm), call.out[0]);
}

void compute(const op::Expand& /*op*/, const Invocation& call) {
  copy_elements(broadcast_view(call.in[0], call.out[0].shape), call.out[0]);
}

void compute(const op::Slice& op, const Invocation& call) {
  TensorView window{call.in[0].data, call.in[0].dtype, call.out[0].shape, strides_of(call.in[0])};
  for (int axis = 0; axis < rank_of(window); ++axis) {
    window.data = address_of(window, op.starts[axis].evaluate(call.symbols) * window.strides[axis]);
    window.strides[axis] *= op.steps[axis];
  }
  copy_elements(window, call.out[0]);
}

void compute(const op::Concat& op, const Invocation& call) {
  TensorView window{call.out[0].data, call.out[0].dtype, {}, strides_of(call.out[0])};
  for (const TensorView& part : call.in) {
    if (part.size() == 0) continue;
    window.shape = part.shape;
    copy_elements(part, window);
    window.data = address_of(window, part.shape[op.axis] * window.strides[op.axis]);
  }
}

void compute(const op::Append& op, const Invocation& call) {
  const std::span parts = call.in.first(call.in.size() - 1);
  TensorView window = call.out[0];
  std::int64_t start = window.shape[op.axis] - *call.in.back().as<std::int64_t>();
  for (const TensorView& part : parts) start -= part.shape[op.axis];
  window.data = address_of(window, start * strides_of(window)[op.axis]);
  compute(op::Concat{op.axis}, {call.symbols, parts, {&window, 1}});
}

void compute(const op::Pad& op, const Invocation& call) {
  TensorView padded = call.in[0];
  Tensor owner;
  for (int axis = 0; axis < rank_of(padded); ++axis) {
    const std::int64_t begin = op.begin[axis].evaluate(call.symbols), end = op.end[axis].evaluate(call.symbols);
    if (begin == 0 && end == 0) continue;
    owner = take(padded, axis, padded_positions(op.mode, padded.shape[axis], begin, end), call.in[1].data);
    padded = owner.view();
  }
  copy_elements(padded, call.out[0]);
}

}  // namespace kiln::reference
