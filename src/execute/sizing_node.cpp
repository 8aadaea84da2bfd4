#include "execute/sizing_node.hpp"

#include <algorithm>

#include "backends/cpu/suppression.hpp"
#include "backends/reference/reference.hpp"
#include "execute/control_flow.hpp"
#include "support/format.hpp"

namespace kiln {

SizingNode::SizingNode(Executor& executor, const PlanSegment& segment, Executor::SegmentState& state)
    : executor_(executor), segment_(segment), state_(state), node_(*segment.sizing), queues_(executor.queues_) {}

void SizingNode::run() {
  const auto work = [&] {
    if (const auto* read = node_.op.as<op::ReadDims>()) return read_dims(*read);
    if (const auto* loop = node_.op.as<op::Loop>()) return ControlFlow(*this).run_loop(*loop);
    if (node_.op.is<op::If>()) return ControlFlow(*this).run_if();
    return node_.op.is<op::Opaque>() ? run_custom() : run_on_host();
  };
  with_context([&] { return node_.describe(); }, work);
  for (const Guard* guard : segment_.guards) check_guard(*guard, executor_.symbols_);
}

TensorView SizingNode::operand(std::size_t index, Memory memory) {
  const Value value = node_.inputs[index];
  const Address address = executor_.fetch(dense(value).buffer, memory);
  return {address.data, value.dtype(), evaluate(value.shape(), executor_.symbols_), {}, memory};
}

std::int64_t SizingNode::scalar_operand(std::size_t index) {
  const auto* sizes = node_.inputs[index].as<op::Dims>();
  const Ints values =
      sizes ? evaluate(sizes->values, executor_.symbols_) : Tensor::copy_of(operand(index, Memory::host())).to_ints();
  if (values.size() != 1) refuse("operand {} has {} elements instead of one", index, values.size());
  return values[0];
}

Address SizingNode::make_result(std::size_t index, const Ints& shape, Memory memory) {
  const Value result = node_.output(static_cast<int>(index));
  Bindings& symbols = executor_.symbols_;
  for (std::size_t axis = 0; axis < std::min(shape.size(), result.shape().size()); ++axis) {
    const Dim& dim = result.shape()[axis];
    if (segment_.found_symbols.contains(dim.symbol_name())) bind_symbol(dim, shape[axis], symbols);
  }
  if (shape.size() != result.shape().size() || shape != evaluate(result.shape(), symbols)) {
    refuse("result {} has the shape {}, which is not {}", index, to_string(shape), to_string(result.shape()));
  }
  return executor_.make_room(result, bytes_of(result.type(), symbols), memory);
}

void SizingNode::read_dims(const op::ReadDims& read) {
  if (segment_.stays_on_device) {
    executor_.skipped_rows_ = operand(0, queues_.device_memory()).as<std::int64_t>();
    return bind_symbol(read.symbols[0], 0, executor_.symbols_);
  }
  const Ints sizes = Tensor::copy_of(operand(0, Memory::host())).to_ints();
  for (std::size_t i = 0; i < read.symbols.size(); ++i) bind_symbol(read.symbols[i], sizes.at(i), executor_.symbols_);
}

void SizingNode::run_on_host() {
  std::vector<TensorView> operands;
  for (std::size_t i = 0; i < node_.inputs.size(); ++i) operands.push_back(operand(i, Memory::host()));
  const auto* suppression = node_.op.as<op::NonMaxSuppression>();
  const Tensor result = suppression && queues_.backend(Place::kDevice).name() != "reference"
                            ? cpu::suppress_nearby_boxes(*suppression, operands)
                            : reference::run_sized_by_data(node_.op, operands);
  queues_.copy(make_result(0, result.shape(), Memory::host()), {result.data()}, result.bytes());
}

void SizingNode::run_custom() {
  const Memory memory = queues_.backend(segment_.place).memory();
  std::vector<bool> given(node_.results.size());
  CustomCall call;
  for (std::size_t i = 0; i < node_.inputs.size(); ++i) call.inputs.push_back(operand(i, memory));
  call.output = [&](std::size_t index, const Ints& shape) {
    if (index >= given.size() || given[index]) refuse("its kernel asked for result {} once too often", index);
    given[index] = true;
    return TensorView{make_result(index, shape, memory).data, node_.results[index].type.dtype, shape, {}, memory};
  };
  queues_[segment_.place].with_stream([&](void* stream) {
    call.stream = stream;
    segment_.custom_kernel(call);
  });
  if (const auto missing = std::find(given.begin(), given.end(), false); missing != given.end()) {
    refuse("its kernel did not give result {}", missing - given.begin());
  }
}

}  // namespace kiln
