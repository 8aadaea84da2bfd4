#include "execute/control_flow.hpp"

#include <algorithm>
#include <functional>

#include "support/format.hpp"
#include "support/interrupts.hpp"

namespace kiln {
namespace {

/// An endless loop must end in an error.
constexpr std::int64_t kMostIterations = 1'000'000;
/// The host looks at a steered loop this often, so that it can be interrupted, or once its scans have grown by so much.
constexpr std::int64_t kSteeredIterations = 64, kSteeredBytes = 64 << 20;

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

/// What a loop's iterations give for one scanned result, end to end.
struct ControlFlow::Stack {
  Ints row_shape = {};
  std::size_t bytes = 0;

  std::size_t row_bytes(DType dtype) const { return element_count(row_shape) * size_of(dtype); }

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

/// Result i of a loop has the blocks 2i and 2i + 1, and the last block counts.
struct ControlFlow::Progress {
  std::int64_t limit = 0, iteration = 0;
  bool going = false;
  std::vector<TensorView> inputs = {};  ///< Of the next iteration.
  std::vector<Stack> stacks = {};       ///< By result.

  bool has_more() const {
    if (going && iteration < limit && iteration >= kMostIterations)
      refuse("it has not ended after {} iterations", kMostIterations);
    return going && iteration < limit;
  }
};

ControlFlow::ControlFlow(SizingNode& sizing)
    : sizing_(sizing),
      executor_(sizing.executor_),
      segment_(sizing.segment_),
      state_(sizing.state_),
      node_(sizing.node_),
      queues_(sizing.queues_),
      memory_(queues_.device_memory()) {}

void ControlFlow::run_inner(Executor& inner, const std::vector<TensorView>& inputs, OutputSink& sink) {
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

bool ControlFlow::can_steer() const {
  return state_.steering && !queues_[Place::kDevice].is_captured() &&
         std::ranges::all_of(segment_.subplans, [&](const auto& plan) { return stays_on_gpu(*plan, queues_); });
}

bool ControlFlow::try_steering(const std::function<bool()>& attempt) {
  try {
    if (attempt()) return true;
  } catch (const ValueError&) {
    // These sizes do not suit a subgraph, which is an error only if it runs.
  }
  state_.steering.reset();
  return false;
}

void ControlFlow::run_if() {
  std::vector<TensorView> inputs;
  FunctionSink sink(
      [&](std::size_t index, const Ints& shape, std::size_t) { return sizing_.make_result(index, shape, memory_); });
  const auto branch = [&](std::size_t which) { return [&, which] { run_inner(*state_.inner[which], inputs, sink); }; };
  const Value condition = node_.inputs[0];
  const bool is_on_host = condition.as<op::Dims>() || executor_.slot_of(dense(condition).buffer).data[0];
  const auto steer = [&] {
    for (std::size_t i = 1; i < node_.inputs.size(); ++i) inputs.push_back(sizing_.operand(i, memory_));
    const TensorView flag = sizing_.operand(0, memory_);
    return flag.dtype == DType::kBool && flag.size() == 1 &&
           state_.steering->branch(flag.as<bool>(), branch(0), branch(1));
  };
  if (!is_on_host && segment_.found_symbols.empty() && can_steer() && try_steering(steer)) return;
  const std::size_t taken = sizing_.scalar_operand(0) != 0 ? 0 : 1;
  inputs = operands_read_by(*segment_.subplans[taken]->graph);
  branch(taken)();
}

std::vector<TensorView> ControlFlow::operands_read_by(const Graph& branch) {
  std::vector<TensorView> operands;
  for (const Port& port : branch.inputs()) {
    const std::size_t index = operands.size() + 1;
    const Value operand = node_.inputs[index];
    const bool is_read = !branch.users(port.value).empty() || branch.is_output(port.value);
    operands.push_back(is_read ? sizing_.operand(index, memory_)
                               : TensorView{nullptr, operand.dtype(), evaluate(operand.shape(), executor_.symbols_)});
  }
  return operands;
}

void ControlFlow::run_loop(const op::Loop& loop) {
  Progress progress{.limit = sizing_.scalar_operand(0), .going = sizing_.scalar_operand(1) != 0};
  progress.inputs = {{&progress.iteration, DType::kInt64, {}}, {&progress.going, DType::kBool, {}}};
  for (std::size_t i = 2; i < node_.inputs.size(); ++i) progress.inputs.push_back(sizing_.operand(i, memory_));
  progress.stacks.resize(node_.results.size());
  state_.blocks.resize(2 * node_.results.size() + 1);
  // A loop that only counts makes the host wait for nothing.
  const bool only_counts = is_leaf(dense(segment_.subplans[0]->graph->outputs()[0].value).buffer.node().op);
  if (!only_counts && loop.joined == 0 && progress.has_more() && can_steer()) steer_loop(loop, progress);
  if (progress.iteration == 0) loop_on_host(loop, progress);
  give_results(loop, progress);
}

void ControlFlow::steer_loop(const op::Loop& loop, Progress& progress) {
  std::vector<TensorView> inputs = progress.inputs;
  std::int64_t scanned_bytes = 1;
  for (std::size_t i = loop.carried; i < node_.results.size(); ++i) {
    const TensorType& type = node_.results[i].type;
    const TensorType row{type.dtype, {type.shape.begin() + 1, type.shape.end()}};
    if (mentions(row.shape, segment_.found_symbols)) return;
    progress.stacks[i].row_shape = evaluate(row.shape, executor_.symbols_);
    scanned_bytes += static_cast<std::int64_t>(bytes_of(row, executor_.symbols_));
  }
  for (int i = 0; i < loop.carried; ++i) {
    TensorView& carried = inputs[2 + i];
    const Address current = queues_.reserve(state_.blocks[2 * i + 1], carried.bytes(), memory_);
    queues_.copy(current, address_of(carried), carried.bytes());
    carried.data = current.data;
  }
  LoopCounter seen;
  const Address counter = queues_.reserve(state_.blocks.back(), sizeof seen, memory_);
  queues_.copy(counter, {&seen}, sizeof seen);
  inputs[0] = {&static_cast<LoopCounter*>(counter.data)->iteration, DType::kInt64, {}, {}, memory_};
  inputs[1] = {&static_cast<LoopCounter*>(counter.data)->going, DType::kBool, {}, {}, memory_};

  const std::int64_t at_once = std::clamp<std::int64_t>(kSteeredBytes / scanned_bytes, 1, kSteeredIterations);
  for (InterruptPoll interrupts(queues_.config().check_interrupt); progress.has_more(); interrupts.poll()) {
    const std::int64_t end = std::min({progress.limit, progress.iteration + at_once, kMostIterations});
    const auto attempt = [&] { return steer_iterations(loop, inputs, end, progress); };
    if (progress.iteration == 0 && !try_steering(attempt)) {
      progress.stacks.assign(node_.results.size(), {});
      return;
    }
    if (progress.iteration > 0 && !attempt()) fail("a loop's body has changed while it ran");
    queues_.copy({&seen}, counter, sizeof seen);
    progress.iteration = seen.iteration;
    progress.going = seen.going && seen.iteration == end;
    for (std::size_t i = loop.carried; i < node_.results.size(); ++i) {
      progress.stacks[i].bytes = seen.iteration * progress.stacks[i].row_bytes(node_.results[i].type.dtype);
    }
  }
  progress.inputs = inputs;
}

// The body writes each result to a block of its own, from where it is copied to its row, or to the next iteration's
// input.
bool ControlFlow::steer_iterations(const op::Loop& loop, const std::vector<TensorView>& inputs, std::int64_t end,
                                   Progress& progress) {
  const auto carried = static_cast<std::size_t>(loop.carried);
  auto* counter = reinterpret_cast<LoopCounter*>(state_.blocks.back().data());
  std::vector<std::size_t> sizes;
  for (std::size_t i = 0; i < node_.results.size(); ++i) {
    Stack& stack = progress.stacks[i];
    sizes.push_back(i < carried ? inputs[2 + i].bytes() : stack.row_bytes(node_.results[i].type.dtype));
    if (i >= carried)
      stack.push(stack.row_shape, sizes[i] * (end - progress.iteration), false, state_.blocks[2 * i], queues_);
  }
  const auto written = [&](std::size_t i) {
    return queues_.reserve(state_.blocks[i < carried ? 2 * i : 2 * i + 1], sizes[i], memory_);
  };
  FunctionSink sink([&](std::size_t output, const Ints& shape, std::size_t bytes) {
    if (output == 0 && bytes == 1) return Address{&counter->goes_on, memory_};
    const std::size_t i = output - 1;
    if (output == 0 || shape != (i < carried ? inputs[2 + i].shape : progress.stacks[i].row_shape))
      refuse("its shapes vary");
    return written(i);
  });
  return state_.steering->repeat(counter, end, [&] {
    run_inner(*state_.inner[0], inputs, sink);
    for (std::size_t i = 0; i < carried; ++i) queues_.copy(address_of(inputs[2 + i]), written(i), sizes[i]);
    for (std::size_t i = carried; i < sizes.size(); ++i) {
      state_.steering->copy_to_row(state_.blocks[2 * i].data(), counter, written(i).data, sizes[i]);
    }
  });
}

// A carried value alternates between its two blocks, since an iteration reads one while it writes the other.
void ControlFlow::loop_on_host(const op::Loop& loop, Progress& progress) {
  const auto carried = static_cast<std::size_t>(loop.carried), stacked = node_.results.size() - loop.joined;
  const std::int64_t& iteration = progress.iteration;
  IterationNumbers numbers(queues_, state_.blocks.back(), progress.limit);
  const bool counts_on_gpu = stays_on_gpu(*segment_.subplans[0], queues_);
  bool goes_on = false;
  std::vector<TensorView> next = progress.inputs;
  FunctionSink sink([&](std::size_t output, const Ints& shape, std::size_t bytes) {
    if (output == 0 && bytes != 1) refuse("its condition has the shape {}", to_string(shape));
    if (output == 0) return Address{&goes_on};
    const std::size_t i = output - 1;
    if (i >= carried)
      return progress.stacks[i].push(shape, bytes, iteration == 0 || i >= stacked, state_.blocks[2 * i], queues_);
    next[2 + i].shape = shape;
    next[2 + i].data = queues_.reserve(state_.blocks[2 * i + iteration % 2], bytes, memory_).data;
    return address_of(next[2 + i]);
  });
  InterruptPoll interrupts(queues_.config().check_interrupt);
  for (; progress.has_more(); ++progress.iteration, progress.going = goes_on, progress.inputs = next) {
    interrupts.poll();
    if (counts_on_gpu) progress.inputs[0] = numbers.at(iteration);
    run_inner(*state_.inner[0], progress.inputs, sink);
  }
}

void ControlFlow::give_results(const op::Loop& loop, const Progress& progress) {
  const std::size_t results = node_.results.size(), carried = loop.carried, stacked = results - loop.joined;
  const auto& [limit, iteration, going, inputs, stacks] = progress;
  for (std::size_t i = 0; i < results; ++i) {
    if (i < carried) {
      queues_.copy(sizing_.make_result(i, inputs[2 + i].shape, memory_), address_of(inputs[2 + i]),
                   inputs[2 + i].bytes());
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
    queues_.copy(sizing_.make_result(i, shape, memory_), {state_.blocks[2 * i].data(), memory_}, stacks[i].bytes);
  }
}

}  // namespace kiln
