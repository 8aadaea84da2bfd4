#include "backends/cuda/ops/control/control.hpp"

#include <algorithm>

#include "backends/cuda/driver/conditional_graph.hpp"
#include "backends/cuda/ops/control/control_parameters.cuh"
#include "backends/cuda/ops/generator.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

long long* as_counter(const std::int64_t* iteration) {
  return reinterpret_cast<long long*>(const_cast<std::int64_t*>(iteration));
}

class GraphSteering final : public Steering {
 public:
  GraphSteering(StreamQueue& queue, ControlFunctions functions) : queue_(queue), functions_(std::move(functions)) {}

  bool branch(const bool* condition, const Work& if_true, const Work& if_false) override {
    const auto first = list(if_true), second = list(if_false);
    if (!first || !second) return false;
    run(ConditionKind::kIf, [&](const ConditionalGraph::Conditions& conditions) -> ConditionalGraph::Chains {
      return {{steer({{conditions[0], conditions[1]}, 2, const_cast<bool*>(condition), nullptr, 0, nullptr})},
              *first,
              *second};
    });
    return true;
  }

  bool repeat(LoopCounter* counter, std::int64_t end, const Work& body) override {
    const auto listed = list(body);
    if (!listed) return false;
    run(ConditionKind::kWhile, [&](const ConditionalGraph::Conditions& conditions) {
      SteerParameters parameters{{conditions[0]}, 1, &counter->going, as_counter(&counter->iteration), end, nullptr};
      ConditionalGraph::Chains chains = {{steer(parameters)}, *listed};
      parameters.next_flag = &counter->goes_on;
      chains[1].push_back(steer(parameters));
      return chains;
    });
    return true;
  }

  void copy_to_row(void* rows, const LoopCounter* counter, const void* from, std::size_t bytes) override {
    if (bytes == 0) return;
    const CopyParameters parameters{static_cast<char*>(rows), static_cast<const char*>(from),
                                    static_cast<long long>(bytes),
                                    counter != nullptr ? as_counter(&counter->iteration) : nullptr};
    launch(queue_, functions_.copy, launch_over(ceil_div(static_cast<std::int64_t>(bytes), 16), kCopyThreads),
           parameters);
  }

 private:
  std::optional<std::vector<KernelCall>> list(const Work& work) {
    const auto copy = [this](void* to, const void* from, std::size_t bytes) { copy_to_row(to, nullptr, from, bytes); };
    std::optional<std::vector<KernelCall>> calls = queue_.list_device_work(work, copy);
    const auto is_cooperative = [](const KernelCall& call) { return call.shape.cooperative; };
    return calls && std::ranges::none_of(*calls, is_cooperative) ? calls : std::nullopt;
  }

  KernelCall steer(const SteerParameters& parameters) const {
    return {functions_.steer, {}, std::string(reinterpret_cast<const char*>(&parameters), sizeof parameters)};
  }

  void run(ConditionKind kind, const ConditionalGraph::ChainMaker& chains_for) {
    const Gpu::Scope scope(queue_.gpu());
    if (!graph_ || !graph_->update(chains_for)) graph_.emplace(queue_.gpu(), kind, chains_for);
    graph_->launch(queue_.stream());
    queue_.mark_progress();
  }

  StreamQueue& queue_;
  ControlFunctions functions_;
  std::optional<ConditionalGraph> graph_;
};

}  // namespace

ControlFunctions request_control_functions(Device& device) {
  const std::string text = "#include \"ops/control/control.cuh\"\n";
  return {device.request({"steer", text}), device.request({"copy_bytes", text})};
}

std::unique_ptr<Steering> make_graph_steering(StreamQueue& queue, ControlFunctions functions) {
  return std::make_unique<GraphSteering>(queue, std::move(functions));
}

}  // namespace kiln::cuda
