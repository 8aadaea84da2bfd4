// One `compute` for each core op. None is called for a result without elements, though an operand may have none.
#pragma once

#include <span>

#include "backends/reference/elements.hpp"
#include "ir/op.hpp"

namespace kiln::reference {

/// One run of one op.
struct Invocation {
  const Bindings& symbols;
  std::span<const TensorView> in, out;
};

/// Runs `program` at every position of `result`, to which the inputs broadcast.
void run_program(const Program& program, std::span<const TensorView> inputs, const TensorView& result);

/// In `take`, the position that stands for the fill value.
constexpr std::int64_t kFill = -1;
/// Copies the slices of `from` at `positions` on `axis`. `fill` points to one element.
void take(const TensorView& from, int axis, const Ints& positions, const void* fill, const TensorView& to);
/// The same, to a new tensor.
Tensor take(const TensorView& from, int axis, const Ints& positions, const void* fill);

void compute(const op::Dims& op, const Invocation& call);
void compute(const op::Iota& op, const Invocation& call);
void compute(const op::Random& op, const Invocation& call);
void compute(const op::BitCast& op, const Invocation& call);
void compute(const op::Unpack& op, const Invocation& call);
void compute(const op::Pack& op, const Invocation& call);
void compute(const op::Reshape& op, const Invocation& call);
void compute(const op::Transpose& op, const Invocation& call);
void compute(const op::Expand& op, const Invocation& call);
void compute(const op::Slice& op, const Invocation& call);
void compute(const op::Concat& op, const Invocation& call);
void compute(const op::Append& op, const Invocation& call);
void compute(const op::Sample& op, const Invocation& call);
void compute(const op::Pad& op, const Invocation& call);
void compute(const op::Gather& op, const Invocation& call);
void compute(const op::GatherElements& op, const Invocation& call);
void compute(const op::GatherND& op, const Invocation& call);
void compute(const op::ScatterElements& op, const Invocation& call);
void compute(const op::ScatterND& op, const Invocation& call);
void compute(const op::Reduce& op, const Invocation& call);
void compute(const op::ArgReduce& op, const Invocation& call);
void compute(const op::Cumulate& op, const Invocation& call);
void compute(const op::TopK& op, const Invocation& call);
void compute(const op::Conv& op, const Invocation& call);
void compute(const op::ConvTranspose& op, const Invocation& call);
void compute(const op::MatMul& op, const Invocation& call);
void compute(const op::Pool& op, const Invocation& call);
void compute(const op::Resize& op, const Invocation& call);
void compute(const op::GridSample& op, const Invocation& call);
void compute(const op::RoiAlign& op, const Invocation& call);
void compute(const op::SelectBoxes& op, const Invocation& call);
void compute(const op::Recurrent& op, const Invocation& call);

Tensor find_nonzero(const TensorView& x);
Tensor suppress_boxes(const op::NonMaxSuppression& op, std::span<const TensorView> operands);

}  // namespace kiln::reference
