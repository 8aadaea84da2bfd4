// Times variants of a layer against each other, on the buffers of a Trial.
#pragma once

#include <span>
#include <vector>

#include "backends/cuda/driver/queue.hpp"
#include "backends/cuda/tune/tunable.hpp"

namespace kiln::cuda {

class Race {
 public:
  Race(StreamQueue& queue, Trial trial, Bindings symbols);

  /// The microseconds of each variant, run as a chain of itself.
  std::vector<double> time_alone(const Step& step, std::span<const Choice> choices);
  /// The microseconds of a stretch of the network around the first of `steps`, with each variant in all of them. Which
  /// blocks share an SM, and what is in L2, depend on the neighbours.
  std::vector<double> time_in_network(std::span<Step* const> steps, std::span<const Choice> choices, int rounds);
  /// Makes `choice` what later timings run for these steps.
  void use(std::span<Step* const> steps, const Choice& choice);
  /// The same for a short stretch, with each of several lists of steps that do the same work.
  std::vector<double> time_routes(std::span<const std::vector<Step*>> routes, int rounds);
  /// A resting step is left out of later timings of the network.
  void rest(const Step& step, bool rests) { resting_[position_of(step)] = rests; }

 private:
  using Stretch = std::pair<std::size_t, std::size_t>;

  /// The positions from `first` up to `last`, with so many more steps that do not rest on each side.
  Stretch around(Stretch stretch, std::size_t before, std::size_t after) const;
  KernelGraph graph_of(Stretch stretch, int repeats) const;
  std::size_t position_of(const Step& step) const;
  std::vector<KernelCall> launches_with(std::size_t position, const Choice& choice);
  std::vector<double> time_in_turns(std::span<const KernelGraph> graphs, int rounds);

  StreamQueue& queue_;
  Trial trial_;
  Bindings symbols_;
  std::vector<std::vector<KernelCall>> launches_;  ///< For each of the trial's calls.
  std::vector<bool> resting_;
  std::vector<Resource> events_;
  std::size_t workspace_bytes_ = 0;
  double layer_microseconds_ = 0;  ///< The mean over the network.
};

}  // namespace kiln::cuda
