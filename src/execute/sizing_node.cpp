#include "execute/sizing_node.hpp"

#include <algorithm>
#include <functional>

#include "backends/cpu/suppression.hpp"
#include "backends/reference/reference.hpp"
#include "support/format.hpp"
#include "support/interrupts.hpp"

namespace kiln {
namespace {

/// An endless loop must end in an error.
constexpr std::int64_t kMostIterations = 1'000'000;

class FunctionSink final : public OutputSink {
 public:
  using Function = std::function<Address(std::size_t, const Ints&, std::size_t)>;
  explicit FunctionSink(Function function) : function_(std::move(function)) {}
  Address reserve(std::size_t index, const Ints& shape, std::size_t bytes) override {
    return function_(index, shape, bytes);
  }

 private:
  Function function_;
};

Address address_of(const TensorView& view) { return {view.data, view.memory}; }

/// What a loop's iterations give for one scanned result, end to end.
struct Stack {
  Ints row_shape = {};
  std::size_t bytes = 0;

  /// With `is_free`, the row need not have the shape of the one before.
  Address push(const Ints& shape, std::size_t more, bool is_free, Block& block, const Queues& queues) {
    if (is_free) row_shape = shape;
    if (shape != row_shape) refuse("a scanned result changes from {} to {}", to_string(row_shape), to_string(shape));
    const Memory memory = queues.device_memory();
    if (bytes + more >= block.capacity()) {
      Block larger;
      queues.copy(queues.reserve(larger, 2 * (bytes + more), memory), {block.data(), memory}, bytes);
      block = std::move(larger);
    }
    bytes += more;
    return {block.data() + bytes - more, memory};
  }
};

/// A loop's iteration numbers on the device. An upload for each would make the host wait for the device.
class IterationNumbers {
 public:
  IterationNumbers(const Queues& queues, Block& block, std::int64_t limit)
      : queues_(queues),
        block_(block),
        count_(std::clamp<std::int64_t>(limit, 1, kAtOnce)),
        spacing_(std::max<std::size_t>(queues.backend(Place::kDevice).alignment() / sizeof(std::int64_t), 1)) {}

  /// Call it for each iteration in turn.
  TensorView at(std::int64_t iteration) {
    const Memory memory = queues_.device_memory();
    if (iteration % count_ == 0) {
      Ints numbers(count_ * spacing_);
      for (std::int64_t i = 0; i < count_; ++i) numbers[i * spacing_] = iteration + i;
      const std::size_t bytes = numbers.size() * sizeof(std::int64_t);
      queues_.copy(queues_.reserve(block_, bytes, memory), {numbers.data()}, bytes);
    }
    return {block_.data() + iteration % count_ * spacing_ * sizeof(std::int64_t), DType::kInt64, {}, {}, memory};
  }

 private:
  static constexpr std::int64_t kAtOnce = 1024;

  const Queues& queues_;
  Block& block_;
  std::int64_t count_;
  std::size_t spacing_;
};

/// Whether only a GPU's kernels can read the first input of this subgraph.
bool stays_on_gpu(const Plan& plan, const Queues& queues) {
  const auto is_on_device = [](const PlanSegment& part) { return !part.sizing && part.place == Place::kDevice; };
  return !queues.device_memory().is_host() && std::ranges::all_of(plan.segments, is_on_device);
}

}  // namespace

SizingNode::SizingNode(Executor& executor, const PlanSegment& segment, Executor::SegmentState& state)
    : executor_(executor), segment_(segment), state_(state), node_(*segment.sizing), queues_(executor.queues_) {}

void SizingNode::run() {
  const auto work = [&] {
    if (const auto* read = node_.op.as<op::ReadDims>()) return read_dims(*read);
    if (const auto* loop = node_.op.as<op::Loop>()) return run_loop(*loop);
    if (node_.op.is<op::If>()) return run_if();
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

void SizingNode::run_inner(Executor& inner, const std::vector<TensorView>& inputs, OutputSink& sink) {
  Bindings symbols = executor_.symbols_;
  std::vector<Address> addresses;
  for (const TensorView& input : inputs) {
    const Shape& shape = inner.plan_.graph->inputs().at(addresses.size()).value.shape();
    for (std::size_t axis = 0; axis < std::min(shape.size(), input.shape.size()); ++axis) {
      if (!shape[axis].symbol_name().empty()) bind_symbol(shape[axis], input.shape[axis], symbols);
    }
    if (product(shape).evaluate(symbols) != input.size()) {
      refuse("its subgraph takes {}, and is given {}", to_string(shape), to_string(input.shape));
    }
    addresses.push_back(address_of(input));
  }
  inner.set_symbols(symbols);
  inner.run(addresses, sink);
}

void SizingNode::run_if() {
  const Memory memory = queues_.device_memory();
  std::vector<TensorView> inputs;
  for (std::size_t i = 1; i < node_.inputs.size(); ++i) inputs.push_back(operand(i, memory));
  FunctionSink sink(
      [&](std::size_t index, const Ints& shape, std::size_t) { return make_result(index, shape, memory); });
  run_inner(*state_.inner[scalar_operand(0) != 0 ? 0 : 1], inputs, sink);
}

void SizingNode::run_loop(const op::Loop& loop) {
  const Memory memory = queues_.device_memory();
  const auto carried = static_cast<std::size_t>(loop.carried);
  const std::size_t results = node_.results.size(), stacked = results - static_cast<std::size_t>(loop.joined);
  const std::int64_t limit = scalar_operand(0);
  std::int64_t iteration = 0;
  bool going = scalar_operand(1) != 0;
  bool goes_on = false;
  std::vector<TensorView> inputs{{&iteration, DType::kInt64, {}}, {&going, DType::kBool, {}}};
  for (std::size_t i = 2; i < node_.inputs.size(); ++i) inputs.push_back(operand(i, memory));

  // A carried value alternates between two blocks, since an iteration reads one while it writes the other.
  state_.blocks.resize(2 * results + 1);
  IterationNumbers numbers(queues_, state_.blocks.back(), limit);
  const bool counts_on_gpu = stays_on_gpu(*segment_.subplans[0], queues_);
  std::vector<TensorView> next = inputs;
  std::vector<Stack> stacks(results);
  FunctionSink sink([&](std::size_t output, const Ints& shape, std::size_t bytes) {
    if (output == 0 && bytes != 1) refuse("its condition has the shape {}", to_string(shape));
    if (output == 0) return Address{&goes_on};
    const std::size_t i = output - 1;
    if (i >= carried)
      return stacks[i].push(shape, bytes, iteration == 0 || i >= stacked, state_.blocks[2 * i], queues_);
    next[2 + i].shape = shape;
    next[2 + i].data = queues_.reserve(state_.blocks[2 * i + iteration % 2], bytes, memory).data;
    return address_of(next[2 + i]);
  });
  InterruptPoll interrupts(queues_.config().check_interrupt);
  for (; going && iteration < limit; ++iteration, going = goes_on, inputs = next) {
    if (iteration == kMostIterations) refuse("it has not ended after {} iterations", kMostIterations);
    interrupts.poll();
    if (counts_on_gpu) inputs[0] = numbers.at(iteration);
    run_inner(*state_.inner[0], inputs, sink);
  }

  for (std::size_t i = 0; i < results; ++i) {
    if (i < carried) {
      queues_.copy(make_result(i, inputs[2 + i].shape, memory), address_of(inputs[2 + i]), inputs[2 + i].bytes());
      continue;
    }
    Ints shape{i < stacked ? iteration
                           : static_cast<std::int64_t>(stacks[i].bytes / size_of(node_.results[i].type.dtype))};
    for (const Dim& dim : std::span(node_.results[i].type.shape).subspan(1)) {
      const bool unknown = segment_.found_symbols.contains(dim.symbol_name());
      shape.push_back(iteration > 0 ? stacks[i].row_shape.at(shape.size() - 1)
                      : unknown     ? 0
                                    : dim.evaluate(executor_.symbols_));
    }
    queues_.copy(make_result(i, shape, memory), {state_.blocks[2 * i].data(), memory}, stacks[i].bytes);
  }
}

}  // namespace kiln
