#include "backends/cuda/tune/race.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln::cuda {
namespace {

// Over a longer stretch, jitter hides the difference that one layer makes.
constexpr double kStretchMicroseconds = 400;

void append(std::vector<KernelCall>& to, const std::vector<KernelCall>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

Race::Race(StreamQueue& queue, Trial trial, Bindings symbols)
    : queue_(queue), trial_(std::move(trial)), symbols_(std::move(symbols)) {
  std::vector<KernelCall> all;
  for (Call& call : trial_.calls) {
    launches_.emplace_back();
    if (has_output_elements(call.arguments)) launches_.back() = queue_.launches_of(*call.launch, call.arguments);
    append(all, launches_.back());
  }
  resting_.resize(launches_.size());
  const KernelGraph network = queue_.make_graph(all);
  layer_microseconds_ = time_in_turns({&network, 1}, 3)[0] / static_cast<double>(launches_.size());
}

std::size_t Race::position_of(const Step& step) const {
  const auto found =
      std::find_if(trial_.calls.begin(), trial_.calls.end(), [&](const Call& call) { return call.step == &step; });
  if (found == trial_.calls.end()) fail("the tuner cannot find {}", step.nodes[0]->describe());
  return found - trial_.calls.begin();
}

std::vector<KernelCall> Race::launches_with(std::size_t position, const Choice& choice) {
  const Call& call = trial_.calls[position];
  Arguments arguments = call.arguments;
  const auto launch = static_cast<const TunableKernel&>(*call.step->kernel).bind_choice(choice, arguments, symbols_);
  if (launch->workspace_bytes() > call.launch->workspace_bytes()) {
    if (launch->workspace_bytes() > workspace_bytes_) {
      workspace_bytes_ = 2 * launch->workspace_bytes();
      trial_.memory.push_back(queue_.gpu().allocate(workspace_bytes_));
    }
    arguments.workspace = trial_.memory.back().get();
  }
  return queue_.launches_of(*launch, arguments);
}

// Medians. Taking turns lets a drifting clock fall on all alike; the first round only warms up.
std::vector<double> Race::time_in_turns(std::span<const KernelGraph> graphs, int rounds) {
  const std::size_t count = graphs.size() * (rounds + 1);
  while (events_.size() <= count) events_.push_back(queue_.gpu().create_event(true));
  for (std::size_t i = 0; i <= count; ++i) {
    check(driver().record_event(events_[i].get(), queue_.stream()), "record an event");
    if (i < count) graphs[i % graphs.size()].launch(queue_.stream());
  }
  queue_.synchronize();
  std::vector<double> medians;
  for (std::size_t graph = 0; graph < graphs.size(); ++graph) {
    std::vector<float> times;
    for (std::size_t i = graph + graphs.size(); i < count; i += graphs.size()) {
      check(driver().elapsed_time(&times.emplace_back(), events_[i].get(), events_[i + 1].get()), "time a kernel");
    }
    std::sort(times.begin(), times.end());
    medians.push_back(1000.0 * times[times.size() / 2]);
  }
  return medians;
}

std::vector<double> Race::time_alone(const Step& step, std::span<const Choice> choices) {
  const int repeats = std::clamp(static_cast<int>(100 / layer_microseconds_), 3, 16);
  std::vector<KernelGraph> graphs;
  for (const Choice& choice : choices) {
    const std::vector<KernelCall> once = launches_with(position_of(step), choice);
    std::vector<KernelCall> chain;
    for (int i = 0; i < repeats; ++i) append(chain, once);
    graphs.push_back(queue_.make_graph(chain));
  }
  std::vector<double> times = time_in_turns(graphs, 3);
  for (double& time : times) time /= repeats;
  return times;
}

// What is missing on one side, at an end of the network, is added on the other.
Race::Stretch Race::around(Stretch stretch, std::size_t before, std::size_t after) const {
  auto& [first, last] = stretch;
  while (before > 0 && first > 0) before -= !resting_[--first];
  for (after += before; after > 0 && last < resting_.size();) after -= !resting_[last++];
  while (after > 0 && first > 0) after -= !resting_[--first];
  return stretch;
}

KernelGraph Race::graph_of(Stretch stretch, int repeats) const {
  std::vector<KernelCall> calls;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (std::size_t i = stretch.first; i < stretch.second; ++i) {
      if (!resting_[i]) append(calls, launches_[i]);
    }
  }
  return queue_.make_graph(calls);
}

std::vector<double> Race::time_in_network(std::span<Step* const> steps, std::span<const Choice> choices, int rounds) {
  const auto length = static_cast<std::size_t>(std::clamp(kStretchMicroseconds / layer_microseconds_, 5.0, 128.0));
  const std::size_t position = position_of(*steps[0]);
  const Stretch stretch = around({position, position + 1}, 2, length - 3);
  std::vector<KernelGraph> graphs;
  for (const Choice& choice : choices) {
    use(steps, choice);
    graphs.push_back(graph_of(stretch, 1));
  }
  return time_in_turns(graphs, rounds);
}

std::vector<double> Race::time_routes(std::span<const std::vector<Step*>> routes, int rounds) {
  Stretch own = {launches_.size(), 0};
  for (const std::vector<Step*>& route : routes) {
    own = {std::min(own.first, position_of(*route.front())), std::max(own.second, position_of(*route.back()) + 1)};
  }
  const int repeats = std::clamp(static_cast<int>(kStretchMicroseconds / 16 / layer_microseconds_), 1, 8);
  std::vector<KernelGraph> graphs;
  for (const std::vector<Step*>& taken : routes) {
    for (const std::vector<Step*>& route : routes) {
      for (const Step* step : route) rest(*step, &route != &taken);
    }
    graphs.push_back(graph_of(around(own, 2, 2), repeats));
  }
  std::vector<double> times = time_in_turns(graphs, rounds);
  for (double& time : times) time /= repeats;
  return times;
}

void Race::use(std::span<Step* const> steps, const Choice& choice) {
  for (const Step* step : steps) launches_[position_of(*step)] = launches_with(position_of(*step), choice);
}

}  // namespace kiln::cuda
