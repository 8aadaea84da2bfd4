// What a back end on the host need not write for itself.
#include "backends/backend.hpp"

#include <chrono>
#include <cstring>
#include <numeric>

#include "backends/faults.hpp"
#include "support/format.hpp"
#include "support/memory.hpp"

namespace kiln {
namespace {

class PlainSequence final : public Sequence {
 public:
  PlainSequence(std::span<Call> calls, Queue& queue) : calls_(calls), queue_(queue) {}

  void run() override {
    for (Call& call : calls_) {
      try {
        with_context([&] { return call.step->nodes.front()->describe(); },
                     [&] { call.launch->run(call.arguments, queue_); });
      } catch (const ValueError&) {
        refuse_if_requirement(call.step->nodes);
        throw;
      }
    }
  }

 private:
  std::span<Call> calls_;
  Queue& queue_;
};

}  // namespace

std::unique_ptr<Sequence> Queue::record(std::span<Call> calls) { return std::make_unique<PlainSequence>(calls, *this); }

void Queue::copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes) {
  if (!to_memory.is_host() || !from_memory.is_host()) refuse("a tensor is on a GPU, but the engine runs on the CPU");
  if (bytes > 0) std::memmove(to, from, bytes);
}

double Queue::time(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

std::shared_ptr<void> Queue::allocate_result(std::size_t bytes) { return allocate_host(bytes); }

std::shared_ptr<void> Backend::allocate(std::size_t bytes) const { return allocate_host(bytes); }

Step Backend::lower_copy(const Node& concat, const ElementwiseWork& /*copy*/, const Lowering& /*lowering*/) {
  fail("{} cannot copy one part of {}", name(), concat.describe());
}

std::size_t Backend::footprint(std::span<const std::size_t> blocks) const {
  return std::accumulate(blocks.begin(), blocks.end(), std::size_t{0});
}

Arguments arguments_of(const Step& step, const Bindings& symbols, Memory memory) {
  const auto evaluate_all = [&](const std::vector<Operand>& operands, std::vector<TensorView>& views, Ints& offsets) {
    views.reserve(operands.size());
    offsets.reserve(operands.size());
    for (const Operand& operand : operands) {
      views.push_back(
          {nullptr, operand.dtype(), evaluate(operand.shape, symbols), evaluate(operand.strides, symbols), memory});
      offsets.push_back(operand.offset.evaluate(symbols));
    }
  };
  Arguments arguments;
  evaluate_all(step.inputs, arguments.inputs, arguments.input_offsets);
  evaluate_all(step.outputs, arguments.outputs, arguments.output_offsets);
  return arguments;
}

}  // namespace kiln
