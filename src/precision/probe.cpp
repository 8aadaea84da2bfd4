#include "precision/probe.hpp"

#include <algorithm>
#include <utility>

#include "passes/match.hpp"
#include "precision/half_range.hpp"
#include "precision/made_up_inputs.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

// Work is counted in multiplications rather than timed, so that every machine builds the same engine.
/// All probes together may take this much, or else the first alone may take the second.
constexpr double kProbeWork = 1e10, kMostWorkOfOneProbe = 2e11;
/// Small models are probed with several draws of each kind, as long as these take no more than this.
constexpr double kRepeatedWork = 2e8;
constexpr std::int64_t kMostRounds = 8;

/// Normalised data; and data that is never negative, for a model that takes its root or logarithm.
constexpr ValueRange kUsualRanges[] = {{-3, 3}, {0, 1}};
/// Pixels and raw features. Most models never see such inputs, so these may not cost them much.
constexpr ValueRange kLargeRanges[] = {{0, 255}, {-32, 32}};
constexpr double kAffordableShare = 0.1, kNegligibleWork = 5e7;

/// Real data finds extremes that random data misses.
constexpr double kRealDataMargin = 2;

/// Of the products that would stay FP32 because of these peaks.
double widened_work(const Graph& graph, const Peaks& peaks, const Bindings& sizes) {
  const auto overflows = [&](Value value) {
    while (is_view(value.node().op)) value = value.input(0);
    const auto found = peaks.find(source_name(value));
    return found != peaks.end() && found->second * kRealDataMargin > kLargestForHalf;
  };
  double work = 0;
  for (const Node* node : graph.nodes()) {
    for (const auto& inner : subgraphs_of(node->op)) work += widened_work(*inner, peaks, sizes);
    const bool multiplies = is_product(node->op) || node->op.is<op::Attention>();
    if (multiplies && (overflows(node->inputs[0]) || overflows(node->inputs[1]))) work += work_of(*node, sizes);
  }
  return work;
}

class Probe {
 public:
  Probe(const Graph& graph, const Config& config, const PassContext& context, const PrecisionHost& host, Bindings sizes)
      : graph_(graph),
        reporter_(context.reporter),
        sizes_(std::move(sizes)),
        work_(std::max(work_of(graph, sizes_), 1.0)),
        inputs_(graph, config),
        meter_(graph, context.evaluator, host) {}

  Peaks run() && {
    Peaks usual = measure(kUsualRanges[0]);
    if (inputs_.has_free_floats()) {
      Peaks large = measure_affordable(usual);
      if (has_time()) include(usual, measure(kUsualRanges[1]));
      // What is faint at the usual magnitudes stays so, whatever large inputs make of it.
      std::erase_if(large, [](const auto& entry) { return entry.second * kRealDataMargin <= kLargestForHalf; });
      include(usual, large);
    }
    for (auto& [name, peak] : usual) peak *= peak > 1 ? kRealDataMargin : 1;
    return usual;
  }

 private:
  static void include(Peaks& peaks, const Peaks& more) {
    for (const auto& [name, peak] : more) peaks[name] = std::max(peaks[name], peak);
  }

  bool has_time() const { return (runs_ + 1) * work_ <= kProbeWork; }

  /// At the largest magnitude that widens little more than the usual one does.
  Peaks measure_affordable(const Peaks& usual) {
    const double allowed = widened_work(graph_, usual, sizes_) + std::max(kAffordableShare * work_, kNegligibleWork);
    for (const ValueRange& range : kLargeRanges) {
      if (!has_time()) break;
      if (Peaks peaks = measure(range); widened_work(graph_, peaks, sizes_) <= allowed) return peaks;
    }
    return {};
  }

  Peaks measure(const ValueRange& range) {
    Peaks peaks;
    // A model of tokens has no magnitudes to try, and spends its time on more tokens instead.
    const double share = (inputs_.has_free_floats() ? kRepeatedWork : kProbeWork / 2) / work_;
    const auto rounds = static_cast<std::int64_t>(std::clamp<double>(share, 1, kMostRounds));
    for (std::int64_t round = 0; round < rounds; ++round, ++runs_) {
      reporter_.progress("Probing the range of each tensor", runs_ / (runs_ + 4));
      try {
        meter_.measure(inputs_.feed(sizes_, {round, range, ids_}), peaks);
      } catch (const ValueError& error) {
        reporter_.debug(format("a made-up input does not suit the model: {}", error.what()));
        if (std::exchange(ids_, Draw::Ids::kSmallest) == Draw::Ids::kSmallest) break;
        --round;
      }
    }
    return peaks;
  }

  const Graph& graph_;
  const Reporter& reporter_;
  Bindings sizes_;
  double work_, runs_ = 0;
  MadeUpInputs inputs_;
  PeakMeter meter_;
  Draw::Ids ids_ = Draw::Ids::kAsInText;
};

}  // namespace

Peaks probe_peaks(const Graph& graph, const Config& config, const PassContext& context, const PrecisionHost& host) {
  const std::optional<Bindings> sizes = host.small_sizes(graph);
  Peaks peaks;
  if (sizes && work_of(graph, *sizes) <= kMostWorkOfOneProbe) {
    peaks = Probe(graph, config, context, host, *sizes).run();
    context.reporter.progress("Probing the range of each tensor", 1);
  }
  if (peaks.empty()) {
    context.reporter.info(
        "the build did not run the model, so a tensor that overflows FP16 will be an error at run time. "
        "With `validation` data it keeps such tensors in FP32");
  }
  return peaks;
}

}  // namespace kiln
