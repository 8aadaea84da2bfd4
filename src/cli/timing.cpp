#include "cli/timing.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <future>

namespace kiln::cli {
namespace {

using Clock = std::chrono::steady_clock;
/// Runs once on a stream, and returns the milliseconds.
using TimedRun = std::function<double(std::size_t stream)>;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

Timings repeat(const TimedRun& run, std::size_t streams, double seconds, std::int64_t iterations) {
  const Clock::time_point start = Clock::now();
  const auto loop = [&](std::size_t stream) {
    std::vector<double> times;
    while (std::ssize(times) < iterations || seconds_since(start) < seconds) times.push_back(run(stream));
    return times;
  };
  std::vector<std::future<std::vector<double>>> others;
  for (std::size_t stream = 1; stream < streams; ++stream)
    others.push_back(std::async(std::launch::async, loop, stream));
  Timings timings{loop(0)};
  for (auto& other : others) {
    const std::vector<double> times = other.get();
    timings.milliseconds.insert(timings.milliseconds.end(), times.begin(), times.end());
  }
  timings.seconds = seconds_since(start);
  return timings;
}

Timings measure(const TimedRun& run, const TimingPlan& plan) {
  repeat(run, plan.streams, plan.warmup_ms / 1000, 1);
  return repeat(run, plan.streams, plan.seconds, plan.iterations);
}

}  // namespace

BoundContext::BoundContext(const Engine& engine, const Feeds& feeds) : context_(engine.context()) {
  // A plain run checks the inputs, and tells the size of outputs that depend on the data.
  const Outputs outputs = engine.run(views_of(feeds));
  const auto bind = [&](const std::string& name, const Tensor& tensor) {
    context_.bind(name, buffers_.emplace_back(engine.to_device(tensor)).view());
  };
  for (const TensorSpec& input : engine.inputs()) bind(input.name, feeds.at(input.name).cast(input.dtype));
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    if (!feeds.contains(outputs.names[index])) bind(outputs.names[index], outputs[index]);
  }
}

Timings time_on_device(const Engine& engine, const Feeds& feeds, const TimingPlan& plan) {
  std::vector<BoundContext> contexts;
  for (std::int64_t stream = 0; stream < plan.streams; ++stream) contexts.emplace_back(engine, feeds);
  return measure([&](std::size_t stream) { return contexts[stream]->timed_run(); }, plan);
}

Timings time_with_transfers(const Engine& engine, const Feeds& feeds, const TimingPlan& plan) {
  const InputViews views = views_of(feeds);
  const auto run = [&](std::size_t) {
    const Clock::time_point start = Clock::now();
    engine.run(views);
    return 1000 * seconds_since(start);
  };
  return measure(run, plan);
}

std::vector<double> time_layers(const Engine& engine, const Feeds& feeds) {
  constexpr int kLeastRuns = 3, kMostRuns = 101;
  BoundContext context(engine, feeds);
  std::vector<std::vector<double>> samples(context->profile().size());
  const Clock::time_point start = Clock::now();
  for (int run = 0; run < kLeastRuns || (run < kMostRuns && seconds_since(start) < 1); ++run) {
    const std::vector<double> times = context->profile();
    for (std::size_t layer = 0; layer < samples.size(); ++layer) samples[layer].push_back(times[layer]);
  }
  std::vector<double> medians;
  for (const std::vector<double>& times : samples) medians.push_back(percentile(times, 50));
  return medians;
}

double percentile(std::vector<double> values, double percent) {
  const auto rank = static_cast<std::ptrdiff_t>(std::ceil(percent / 100 * static_cast<double>(values.size())));
  const auto chosen = values.begin() + std::max<std::ptrdiff_t>(rank - 1, 0);
  std::nth_element(values.begin(), chosen, values.end());
  return *chosen;
}

}  // namespace kiln::cli
