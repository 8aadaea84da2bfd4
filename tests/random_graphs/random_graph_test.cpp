// The optimiser never changes an answer: random graphs, on every device and in every precision, against the
// unoptimised reference. KILN_RANDOM_GRAPHS=FIRST:COUNT chooses the seeds, for a long run or to repeat a failure.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <tuple>

#include "passes/device_passes.hpp"
#include "passes/passes.hpp"
#include "random_graphs/generator.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::harness {
namespace {

constexpr int kQuickSeeds = 60, kQuickGpuSeeds = 6, kMostSteps = 12, kMostReports = 5;
/// A run whose values grow beyond this root mean square proves little, and is left out.
constexpr double kLargestScale = 8;

using Feed = std::vector<Tensor>;

struct Trial {
  std::string device;
  Precision precision;
  std::uint64_t seed;
  int steps;

  bool is_calibrated() const { return precision == Precision::kInt8 || precision == Precision::kFp8; }
  Generator grow(Model& model) const {
    // A third of the narrow graphs are narrow in the model itself.
    const DType narrow = precision == Precision::kFp16 ? kF16 : precision == Precision::kBf16 ? kBF16 : kF32;
    Generator generator(model, seed % 3 == 0 ? narrow : kF32, seed, !is_calibrated());
    generator.grow(steps);
    return generator;
  }
};

/// The largest error of one element, relative to its size plus that of the graph's largest value.
double error_limit(Precision precision) {
  switch (precision) {
    case Precision::kFp32:
      return 1e-4;
    case Precision::kBf16:
      return 1e-1;
    case Precision::kInt8:
    case Precision::kFp8:
      return 4e-1;
    default:
      return 1.5e-2;
  }
}

/// Hopper adds FP8 products with a 13-bit mantissa, also where Q/DQ nodes put them in an FP32 model.
double error_of_sums(const Engine& engine) {
  const auto has_short_sums = [](const Layer& layer) {
    return layer.precision == "fp8" && layer.kernel.find("wgmma") != std::string::npos;
  };
  return std::ranges::any_of(engine.layers(), has_short_sums) ? 0x1p-8 : 0;
}

/// Multiples of 1/16, which every precision holds and which often tie. Some graphs also get a NaN.
std::vector<Feed> coarse_feeds(const Model& model, const Trial& trial) {
  // The oracle would spread a NaN from padding, which an engine skips.
  const bool takes_nan =
      trial.seed % 7 == 0 && trial.precision != Precision::kInt8 && model.config.padding_mask.empty();
  std::vector<Feed> feeds = model.feeds();
  for (Feed& feed : feeds) {
    for (Tensor& input : feed) {
      if (!is_float(input.dtype())) continue;
      std::vector<double> elements = input.to_doubles();
      for (double& element : elements) element = std::round(element * 16) / 16;
      if (takes_nan && &input == feed.data() && !elements.empty()) elements[trial.seed % elements.size()] = NAN;
      input = Tensor::from_doubles(input.dtype(), input.shape(), elements);
    }
  }
  return feeds;
}

Engine build_for(const Trial& trial, const std::vector<Feed>& feeds) {
  return build_on(trial.device, [&](Model& m) {
    Generator g = trial.grow(m);
    m.config.precision = trial.precision;
    m.config.strict_types = g.chance(0.2);
    m.config.threads = g.one_of({1, 1, 3});
    // On a CPU, level 1 picks the cleverer kernels without timing them, so a seed still repeats.
    m.config.optimization_level = trial.device != "cuda" && g.chance(0.7);
    m.config.log = [](auto&&...) {};
    // Most of a GPU's time goes to compiling kernels, which graphs often share.
    if (trial.device == "cuda") m.config.timing_cache = user_cache_folder() + "/random_graphs";
    if (g.chance(0.15))
      m.config.disable_passes.emplace_back(all_passes()[g.between(0, std::ssize(all_passes()) - 1)].name);
    if (g.chance(0.15))
      m.config.disable_passes.emplace_back(device_passes()[g.between(0, std::ssize(device_passes()) - 1)].name);
    if (!trial.is_calibrated()) return;
    std::vector<Batch> batches;
    for (const Feed& feed : feeds) {
      batches.emplace_back();
      for (const Tensor& input : feed) batches.back().push_back({"", input});
    }
    m.config.calibration = Dataset::from_batches(batches);
    m.config.calibrator = "minmax";
  });
}

/// How an engine may treat a NaN in its input otherwise than the oracle.
struct NanReach {
  bool further = false;  ///< As in Winograd's transforms.
  bool shorter = false;  ///< A GPU skips the keys that a mask hides, where the oracle multiplies their NaN by zero.
};

bool skips_hidden_keys(const Engine& engine) {
  return engine.device().starts_with("cuda") && std::ranges::count(engine.layers(), "Attention", &Layer::op) > 0;
}

std::string difference(const Tensor& actual, const Tensor& expected, double limit, double scale, NanReach nans) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return format("it is {}{}, not {}{}", to_string(actual.dtype()), to_string(actual.shape()),
                  to_string(expected.dtype()), to_string(expected.shape()));
  }
  if (!is_float(expected.dtype())) return actual.to_ints() == expected.to_ints() ? "" : "its integers differ";
  const std::vector<double> got = actual.to_doubles(), wanted = expected.to_doubles();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && (nans.further || std::isnan(wanted[i])))) continue;
    if (nans.shorter && std::isnan(wanted[i]) && std::isfinite(got[i])) continue;
    if (std::isfinite(wanted[i]) && std::fabs(got[i] - wanted[i]) <= limit * (std::fabs(wanted[i]) + scale)) continue;
    return format("element {} of {} is {}, not {}", i, to_string(actual.shape()), got[i], wanted[i]);
  }
  return "";
}

bool holds_nan(const Tensor& tensor) {
  const std::vector<double> elements = tensor.to_doubles();
  return std::any_of(elements.begin(), elements.end(), [](double element) { return std::isnan(element); });
}

/// The oracle's results for each feed, into which it first puts the state that the run before left.
std::vector<Outputs> run_oracle(const Engine& oracle, const Config& config, std::vector<Feed>& feeds) {
  std::vector<Outputs> runs;
  for (Feed& feed : feeds) {
    std::vector<TensorView> views;
    for (const TensorSpec& spec : oracle.inputs()) {
      Tensor& input = feed[views.size()];
      if (const auto pair = config.state.find(spec.name); pair != config.state.end()) {
        input = runs.empty() ? Tensor::from_doubles(input.dtype(), input.shape(), std::vector<double>(input.size()))
                             : runs.back()[pair->second];
      }
      views.push_back(input.view());
    }
    runs.push_back(oracle.run(views));
  }
  return runs;
}

/// The results of one feed: with the state as inputs and outputs, and then from `state` if the model has any.
std::vector<Outputs> run_both_ways(const Engine& engine, const Feed& feed, const std::optional<State>& state) {
  InputViews views;
  for (const TensorSpec& spec : engine.inputs()) views.emplace(spec.name, feed[views.size()].view());
  std::vector<Outputs> results = {engine.run(views)};
  for (const auto& [input, output] : engine.state_pairs()) views.erase(input);
  if (state) results.push_back(engine.run(views, *state));
  return results;
}

/// What went wrong, or nothing. Counts the runs that it compared.
std::string find_fault(const Trial& trial, int& compared) {
  Model model;
  const Generator grown = trial.grow(model);
  std::vector<Feed> feeds = coarse_feeds(model, trial);
  // The oracle also shows its inner values, whose size says how large a rounding error may be.
  const Engine oracle = build_oracle([&](Model& m) {
    const Generator g = trial.grow(m);
    for (const Item& item : g.items()) m.output(item.value);
  });
  const std::vector<Outputs> expected = run_oracle(oracle, model.config, feeds);
  try {
    const Engine built = build_for(trial, feeds), engine = trial.seed % 5 == 0 ? save_and_load(built) : built;
    const double limit = std::max({error_limit(trial.precision), grown.allowed_error, error_of_sums(engine)});
    std::optional<State> state;
    if (!model.config.state.empty()) state = engine.state(trial.seed % 2 == 0 ? std::optional(300) : std::nullopt);
    double scale = 1;
    for (std::size_t run = 0; run < feeds.size(); ++run) {
      if (state && trial.seed % 4 == run) state = state->copy();
      const bool spreads_nan = grown.spreads_nan && holds_nan(feeds[run][0]);
      const NanReach nans{spreads_nan, spreads_nan && skips_hidden_keys(engine)};
      std::vector<Outputs> ways;
      try {
        ways = run_both_ways(engine, feeds[run], state);
      } catch (const Error& error) {
        // A GPU kernel with padded weights refuses the NaN that it would spread, and a state then lacks this run.
        if (!spreads_nan || !std::strstr(error.what(), "would spread further")) throw;
        if (state) break;
        continue;
      }
      if (!state) scale = 1;
      for (const Tensor& value : expected[run].tensors) {
        if (is_float(value.dtype())) scale = std::max(scale, finite_root_mean_square(value.to_doubles()));
      }
      if (scale > kLargestScale) continue;
      ++compared;
      for (const Outputs& actual : ways) {
        for (const std::string& name : actual.names) {
          const std::string what = difference(actual[name], expected[run][name], limit, scale, nans);
          if (what.empty()) continue;
          return format("in run {}, with x0 {}{}, output {}: {}\n{}", run, to_string(feeds[run][0].shape()),
                        &actual == ways.data() ? "" : " and a state", name, what, engine.summary());
        }
      }
    }
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

/// The same fault, in the fewest steps that show it.
std::string shortest_report(Trial trial) {
  int compared = 0;
  const int most = trial.steps;
  std::string fault;
  for (trial.steps = 0; trial.steps < most && fault.empty(); fault = find_fault(trial, compared)) ++trial.steps;
  Model model;
  trial.grow(model);
  return format("seed {}, after {} steps: {}\n{}", trial.seed, trial.steps, fault,
                to_string(std::move(model).finish_pruned()));
}

class RandomGraphs : public ::testing::TestWithParam<std::tuple<const char*, const char*>> {};

TEST_P(RandomGraphs, GiveTheReferencesAnswers) {
  const auto [device, precision] = GetParam();
  SKIP_WITHOUT(device);
  // Each precision has graphs of its own, so that the quick run sees more of them.
  unsigned long first = kQuickSeeds * static_cast<unsigned long>(parse_precision(precision)), count = kQuickSeeds;
  // Compiling its kernels takes a GPU seconds for each graph.
  if (std::string(device) == "cuda") count = kQuickGpuSeeds;
  if (const char* chosen = std::getenv("KILN_RANDOM_GRAPHS")) {
    ASSERT_EQ(std::sscanf(chosen, "%lu:%lu", &first, &count), 2) << "KILN_RANDOM_GRAPHS is not FIRST:COUNT";
  }
  int compared = 0, faults = 0;
  for (std::uint64_t seed = first; seed < first + count && faults < kMostReports; ++seed) {
    const Trial trial{device, parse_precision(precision), seed, 2 + static_cast<int>(seed % (kMostSteps - 1))};
    const std::string fault =
        with_context([&] { return format("seed {}", seed); }, [&] { return find_fault(trial, compared); });
    if (!fault.empty()) ++faults, ADD_FAILURE() << shortest_report(trial);
  }
  if (faults == 0) {
    EXPECT_GE(compared, count / 2) << "too few runs were compared";
  }
}

INSTANTIATE_TEST_SUITE_P(All, RandomGraphs,
                         ::testing::Combine(::testing::Values("reference", "cpu", "cuda"),
                                            ::testing::Values("fp32", "tf32", "fp16", "bf16", "int8", "fp8")),
                         [](const auto& info) {
                           return format("{}_{}", std::get<0>(info.param), std::get<1>(info.param));
                         });

}  // namespace
}  // namespace kiln::harness
