#include "precision/range_fit.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "passes/match.hpp"
#include "precision/hazards.hpp"
#include "precision/layer_rules.hpp"
#include "precision/made_up_inputs.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// The relative L2 error that new weights may add in one layer, and in all together.
constexpr double kMostAddedError = 0.05;
/// The many layers of a deep network add up to a loss that any fine-tuning moves by a share of itself.
constexpr double kMostAddedShare = 0.5;
/// A small model runs on several draws, up to this many multiplications in all.
constexpr double kRangeFitWork = 5e7, kMostDraws = 32;

/// Measures, for each rounding to 8 bits, the variance of its error over that of the values.
class QuantizationLoss {
 public:
  QuantizationLoss(const Graph& graph, Evaluator evaluator, const PrecisionHost& host) {
    run_ = host.compile_unrounded(with_outputs(graph, evaluator, [&](Rewriter& rewriter) {
      for (const Node* node : graph.nodes()) {
        if (is_elementwise(node->op) || is_product(node->op)) watch(rewriter, *node);
      }
    }));
  }

  std::vector<double> measure(const std::vector<Feed>& feeds) const {
    std::vector<double> means(3 * layers.size()), losses;
    for (const Feed& feed : feeds) {
      for (std::size_t i = 0; const Tensor& mean : run_(feed)) {
        const double value = mean.to_doubles()[0];
        means[i++] += std::isnan(value) ? 0 : value / static_cast<double>(feeds.size());
      }
    }
    for (std::size_t i = 0; i < means.size(); i += 3) {
      constexpr double kRoundingVariance = 1.0 / 12;
      losses.push_back((means[i + 2] + kRoundingVariance) /
                       (std::max(means[i + 1] - means[i] * means[i], 0.0) + 1e-12));
    }
    return losses;
  }

  std::vector<std::string> layers;

 private:
  /// Gives the means of a rounding's operand, of its square, and of the square of what is clipped.
  void watch(Rewriter& rewriter, const Node& node) {
    Builder& b = rewriter.builder();
    for (const Program program = program_of(node); const Instruction& step : program.code) {
      if (!is_quantizing(step)) continue;
      const Program before{{program.code.begin(), program.code.begin() + step.a + 1}};
      Value steps =
          b.add(is_product(node.op) ? with_epilogue(node.op, before) : op::Map{before}, rewriter.operands(node));
      // FP8 loses the same over many magnitudes, which would not show which inputs fill its range. So it counts as
      // INT8.
      const DType grid = is_fp8(step.type) ? DType::kInt8 : step.type;
      if (grid != step.type) steps = mul(b, cast(b, steps, DType::kFloat32), highest_of(grid) / highest_of(step.type));
      const Value excess = sub(b, steps, clip(b, steps, lowest_of(grid), highest_of(grid)));
      for (const Value term : {steps, mul(b, steps, steps), mul(b, excess, excess)}) {
        b.output(format("(mean {})", outputs_++), reduce(b, ReduceFn::kMean, term, axis_range(0, term.rank()), false));
      }
      const auto readers = rewriter.graph().users(node.output());
      layers.push_back(layer_name(node.sources.empty() && !readers.empty() ? *readers[0] : node));
    }
  }

  Runner run_;
  int outputs_ = 0;
};

std::vector<Feed> feeds_within(const ValueRange& range, const Graph& graph, const Config& config,
                               const Bindings& sizes) {
  const MadeUpInputs inputs(graph, config);
  const double draws = std::clamp(kRangeFitWork / work_of(graph, sizes), 1.0, kMostDraws);
  std::vector<Feed> feeds;
  while (static_cast<double>(feeds.size()) < draws) {
    feeds.push_back(inputs.feed(sizes, {std::ssize(feeds), range, Draw::Ids::kAsInText}));
  }
  return feeds;
}

class MagnitudeSearch {
 public:
  MagnitudeSearch(const Graph& graph, const Config& config, QuantizationLoss loss, Bindings sizes)
      : graph_(graph), config_(config), loss_(std::move(loss)), sizes_(std::move(sizes)) {}

  /// At the inputs on which the graph loses least.
  RangeFit run() && {
    consider({-1, 1});
    if (!MadeUpInputs(graph_, config_).has_free_floats()) return best_;
    for (const double factor : {1024.0, 32.0, 6.0, 2.4}) {
      rescale(factor);
    }
    consider({0, 2 * best_.inputs[1]});
    for (const double factor : {1.5, 1.2}) rescale(factor);
    return best_;
  }

 private:
  void rescale(double factor) {
    const double low = best_.inputs[0], high = best_.inputs[1];
    if (!consider({low * factor, high * factor})) consider({low / factor, high / factor});
  }

  bool consider(const ValueRange& range) {
    const std::vector<double> losses = loss_.measure(feeds_within(range, graph_, config_, sizes_));
    const double total =
        std::transform_reduce(losses.begin(), losses.end(), 0.0, std::plus(), [](double x) { return std::log(x); });
    if (!best_.inputs.empty() && !(total < least_)) return false;
    least_ = total;
    best_ = {{range.low, range.high}, losses};
    return true;
  }

  const Graph& graph_;
  const Config& config_;
  QuantizationLoss loss_;
  Bindings sizes_;
  double least_ = HUGE_VAL;
  RangeFit best_;
};

}  // namespace

RangeFit require_ranges_to_fit(const Graph& current, const Graph& refitted, RangeFit calibrated, const Config& config,
                               Evaluator evaluator, const PrecisionHost& host) {
  constexpr std::string_view kRemedy = "Give the refit `calibration` data, on which the ranges are measured again";
  const QuantizationLoss loss(refitted, evaluator, host);
  std::vector<double> after;
  try {
    const std::optional<Bindings> sizes = host.small_sizes(current);
    if (!sizes) refuse("no usual input shape suits the model");
    if (calibrated.inputs.size() != 2 || calibrated.losses.size() != loss.layers.size()) {
      calibrated = MagnitudeSearch(current, config, {current, evaluator, host}, *sizes).run();
    }
    after = loss.measure(feeds_within({calibrated.inputs[0], calibrated.inputs[1]}, current, config, *sizes));
  } catch (const ValueError& error) {
    refuse("made-up inputs cannot show whether the {} ranges fit the new weights ({}). {}", quantization_name(config),
           error.what(), kRemedy);
  }
  const std::vector<double>& before = calibrated.losses;
  std::vector<double> added;
  double old_total = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    // A tensor cannot lose more than all that it has.
    added.push_back(std::min(after[i], 1.0) - std::min(before[i], 1.0));
    old_total += before[i] < 1 ? before[i] : 0;
  }
  if (added.empty()) return calibrated;
  const auto worst = std::ranges::max_element(added);
  const double least_allowed = kMostAddedError * kMostAddedError;
  const double allowed = std::max(least_allowed, kMostAddedShare * old_total);
  if (*worst <= least_allowed + before[worst - added.begin()] && std::reduce(added.begin(), added.end()) <= allowed)
    return calibrated;
  refuse(
      "the engine's {} ranges do not fit the new weights: the error of rounding and clipping at '{}' would grow from "
      "{:.2g} to {:.2g}. {}",
      quantization_name(config), printable(loss.layers[worst - added.begin()]),
      std::sqrt(before[worst - added.begin()]), std::sqrt(std::min(after[worst - added.begin()], 1.0)), kRemedy);
}

}  // namespace kiln
