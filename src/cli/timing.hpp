#pragma once

#include <cstdint>
#include <vector>

#include "cli/feeds.hpp"

namespace kiln::cli {

/// A context with inputs and outputs of its own on the engine's device.
class BoundContext {
 public:
  BoundContext(const Engine& engine, const Feeds& feeds);
  Context* operator->() { return &context_; }

 private:
  std::vector<Tensor> buffers_;
  Context context_;
};

/// Each stream runs for at least `seconds` and at least `iterations` times.
struct TimingPlan {
  double warmup_ms = 200, seconds = 2;
  std::int64_t iterations = 10, streams = 1;
};

struct Timings {
  std::vector<double> milliseconds;  ///< Of each run, stream after stream.
  double seconds = 0;                ///< From the first run's start to the last one's end.
};

/// By the device's clock, with the inputs already there.
Timings time_on_device(const Engine& engine, const Feeds& feeds, const TimingPlan& plan);
/// By the caller's clock, from host memory to host memory.
Timings time_with_transfers(const Engine& engine, const Feeds& feeds, const TimingPlan& plan);
/// The median milliseconds of each layer, when run one at a time.
std::vector<double> time_layers(const Engine& engine, const Feeds& feeds);

/// By nearest rank.
double percentile(std::vector<double> values, double percent);

}  // namespace kiln::cli
