#include "backends/cuda/driver/graph_sequence.hpp"

#include <optional>
#include <utility>
#include <vector>

namespace kiln::cuda {
namespace {

struct RecordedCall {
  Call* call;
  std::size_t first_node = 0;
  std::vector<void*> addresses = {};

  // Whether any address differs from the last time that this was asked.
  bool moved() {
    const Arguments& arguments = call->arguments;
    addresses.resize(arguments.inputs.size() + arguments.outputs.size() + 1);
    bool changed = false;
    auto known = addresses.begin();
    const auto note = [&](void* address) { changed |= std::exchange(*known++, address) != address; };
    for (const TensorView& view : arguments.inputs) note(view.data);
    for (const TensorView& view : arguments.outputs) note(view.data);
    note(arguments.workspace);
    return changed;
  }
};

// Neighbouring calls that share a graph.
class Stretch {
 public:
  void add(Call& call) { calls_.push_back({&call}); }

  void run(StreamQueue& queue) {
    if (calls_.size() > 1) {
      graph_ ? patch(queue) : build(queue);
      graph_->launch(queue.stream());
    } else if (!calls_.empty()) {
      calls_[0].call->launch->run(calls_[0].call->arguments, queue);
    }
  }

 private:
  void build(StreamQueue& queue) {
    std::vector<KernelCall> all;
    for (RecordedCall& recorded : calls_) {
      recorded.moved();
      recorded.first_node = all.size();
      for (KernelCall& call : queue.launches_of(*recorded.call->launch, recorded.call->arguments)) {
        all.push_back(std::move(call));
      }
    }
    graph_ = queue.make_graph(all);
  }

  void patch(StreamQueue& queue) {
    try {
      for (RecordedCall& recorded : calls_) {
        if (!recorded.moved()) continue;
        std::size_t node = recorded.first_node;
        for (const KernelCall& call : queue.launches_of(*recorded.call->launch, recorded.call->arguments)) {
          graph_->update(node++, call);
        }
      }
    } catch (...) {
      graph_.reset();  // It no longer matches the noted addresses.
      throw;
    }
  }

  std::vector<RecordedCall> calls_;
  std::optional<KernelGraph> graph_;
};

class GraphSequence final : public Sequence {
 public:
  GraphSequence(StreamQueue& queue, std::span<Call> calls, bool use_graphs) : queue_(queue), use_graphs_(use_graphs) {
    for (Call& call : calls) {
      if (has_output_elements(call.arguments)) calls_.push_back(&call);
    }
  }

  void run() override {
    const Gpu::Scope scope(queue_.gpu());
    const bool uses_graphs = use_graphs_ && !queue_.is_listing();
    if (uses_graphs && stretches_.empty()) {
      stretches_ = run_and_divide();
    } else if (uses_graphs && !queue_.is_captured()) {
      for (Stretch& stretch : stretches_) stretch.run(queue_);
    } else {
      for (const Call* call : calls_) call->launch->run(call->arguments, queue_);
    }
    queue_.mark_progress();
  }

 private:
  std::vector<Stretch> run_and_divide() {
    std::vector<Stretch> stretches(1);
    for (Call* call : calls_) {
      const std::size_t before = queue_.custom_launches();
      call->launch->run(call->arguments, queue_);
      const bool is_custom = queue_.custom_launches() != before;
      (is_custom ? stretches.emplace_back() : stretches.back()).add(*call);
      if (is_custom) stretches.emplace_back();
    }
    return stretches;
  }

  StreamQueue& queue_;
  bool use_graphs_;
  std::vector<Call*> calls_;
  std::vector<Stretch> stretches_;
};

}  // namespace

std::unique_ptr<Sequence> make_graph_sequence(StreamQueue& queue, std::span<Call> calls, bool use_graphs) {
  return std::make_unique<GraphSequence>(queue, calls, use_graphs);
}

}  // namespace kiln::cuda
