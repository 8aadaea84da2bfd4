#include "precision/search.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "precision/candidates.hpp"
#include "precision/explicit_quantization.hpp"
#include "precision/half_range.hpp"
#include "precision/layer_rules.hpp"
#include "precision/probe.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Tighter ranges cost most on the rare inputs that a small sample lacks, so they must lower the error to this share.
constexpr double kClippingGain = 0.95;
/// Ranking layers takes a build for each, and needs few feeds.
constexpr std::size_t kRankingFeeds = 6;
/// Up to this many wide layers are each tried narrow again.
constexpr std::size_t kMostRetriedLayers = 12;

/// Outputs such as a language model's logits are far larger than the inputs, which bound a sample.
constexpr std::size_t kMostExpectedBytes = std::size_t{256} << 20;

/// Runs the feeds, and drops those whose results there is no room for.
RunResults expected_results(const Runner& run, std::vector<Feed>& feeds) {
  RunResults all;
  for (std::size_t bytes = 0; all.size() < feeds.size() && bytes < kMostExpectedBytes;) {
    for (const Tensor& tensor : all.emplace_back(run(feeds[all.size()]))) bytes += tensor.bytes();
  }
  feeds.resize(all.size());
  return all;
}

}  // namespace

PrecisionSearch::PrecisionSearch(Calibration& calibration)
    : known_(calibration),
      config_(calibration.config_),
      reporter_(calibration.context_.reporter),
      quantizer_(calibration.graph_, calibration.context_.evaluator,
                 wants_fp8(config_) ? DType::kFloat8E4M3FN : DType::kInt8),
      packer_(calibration.config_, calibration.context_.evaluator),
      seen_(!known_.deferred_.feeds().empty() ? known_.deferred_.feeds()
            : !known_.earliest_.empty()       ? known_.earliest_
                                              : known_.held_out_.feeds()),
      judged_(known_.held_out_.feeds().empty() ? seen_ : known_.held_out_.feeds()),
      calibrated_(known_.calibrated_.feeds()) {
  best_ = {
      config_.calibrator.empty() ? "minmax" : config_.calibrator, {Equalization::kNone, true}, known_.candidates_, {}};
}

QuantizationPlan PrecisionSearch::plan(const Choice& choice) {
  if (!ranges_.contains(choice.method)) ranges_[choice.method] = known_.ranges(choice.method);
  const TensorRanges& ranges = ranges_[choice.method];
  return plan_quantization(known_.graph_, config_, choice.quantized_layers,
                           [&](Value value) { return ranges.contains(value); });
}

Graph PrecisionSearch::build(const Choice& choice, bool narrow, const PassContext& context) {
  const QuantizationPlan stored = plan(choice);
  Graph graph = quantizer_.run(stored, ranges_[choice.method], choice.options);
  if (weight_bits(config_) != 0) graph = packer_.run(graph, context.reporter, choice.wider_weights);
  graph = fuse(graph, context);
  return narrow ? narrow_floats(graph, config_, context, choice.kept) : std::move(graph);
}

RunResults PrecisionSearch::results(Graph graph, const std::vector<Feed>& feeds) const {
  const Runner run = known_.host_.compile(std::move(graph));
  RunResults all;
  for (const Feed& feed : feeds) all.push_back(run(feed));
  return all;
}

double PrecisionSearch::seen_error(const Choice& choice, bool narrow, std::size_t count) {
  const auto end = static_cast<std::ptrdiff_t>(std::min(count, seen_.size()));
  return known_.meter_.worst_l2({seen_expected_.begin(), seen_expected_.begin() + end},
                                results(build(choice, narrow, known_.quiet_), {seen_.begin(), seen_.begin() + end}));
}

bool PrecisionSearch::meets_limits(const Choice& choice) {
  const Runner run = known_.host_.compile(build(choice, true, known_.quiet_));
  RunResults all;
  for (const Feed& feed : judged_) all.push_back(run(feed));
  if (!known_.meter_.tolerates(judged_expected_, all)) return false;
  for (const Feed& feed : calibrated_) all.push_back(run(feed));
  return calibrated_.empty() || known_.meter_.tolerates(pooled_expected_, all);
}

void PrecisionSearch::keep_beyond_half_range_wide() {
  if (!narrows_to_fp16(config_)) return;
  const Graph fused = fuse(known_.graph_, known_.quiet_);
  Peaks peaks = seen_.empty() ? probe_peaks(fused, config_, known_.context_, known_.host_) : Peaks();
  // The observer sees only the outermost graph.
  if (std::ranges::any_of(fused.nodes(), [](const Node* node) { return !subgraphs_of(node->op).empty(); })) {
    const PeakMeter meter(fused, known_.quiet_.evaluator, known_.host_);
    for (const Feed& feed : judged_) meter.measure(feed, peaks);
  }
  for (const auto& [name, peak] : known_.peaks()) peaks[name] = std::max(peaks[name], peak);
  best_.kept = beyond_half_range(fused, peaks, reporter_);
}

void PrecisionSearch::drop_layers_without_range() {
  const std::vector<const Node*> served = plan(best_).layers;
  std::vector<std::string> names;
  for (const Node* layer : best_.quantized_layers) {
    if (std::find(served.begin(), served.end(), layer) == served.end()) names.push_back(layer_name(*layer));
  }
  best_.quantized_layers = served;
  if (known_.batches_ == 0 || !wants_quantization(config_)) return;
  if (!names.empty()) {
    reporter_.warn(
        format("calibration saw only zeros or NaN, or too few samples that are neither constant nor repeated, at the "
               "input of these layers, which stay wide: {}",
               listed(names)));
  }
  if (!known_.candidates_.empty()) return;
  if (has_quantized_products(known_.graph_)) {
    return reporter_.warn(format("the model's own scales cover every {} layer, so none comes from the calibration data",
                                 quantization_name(config_)));
  }
  reporter_.warn(
      format("no layer of this model has an {} form, which takes a Conv or MatMul; all its tensors stay wide",
             quantization_name(config_)));
  for (const auto& [name, peak] : known_.peaks()) {
    if (peak == 0 && !is_made_up_name(name)) names.push_back(name);
  }
  if (!names.empty()) reporter_.warn(format("calibration saw only zeros or NaN in these tensors: {}", listed(names)));
}

void PrecisionSearch::warn_of_wide_layers() const {
  const LeftWide wide = layers_left_wide(known_.graph_, config_, known_.candidates_);
  if (!wide.too_deep.empty()) {
    reporter_.warn(
        format("INT8 sums could overflow in these layers, which stay wide. A dynamic depth needs a `max`: {}",
               listed(wide.too_deep)));
  }
  if (!wide.requested.empty()) {
    reporter_.warn(format("layer_precisions asks for {}, but these layers have no such form: {}",
                          quantization_name(config_), listed(wide.requested)));
  }
}

void PrecisionSearch::choose_method() {
  const std::string task = format("Choosing {} ranges", quantization_name(config_));
  double lowest = HUGE_VAL, tried = 0;
  const auto consider = [&](const Choice& choice, double gain) {
    reporter_.progress(task, tried++ / (kCalibrationMethods.size() + 4));
    const double error = seen_error(choice, false, seen_.size());
    reporter_.debug(format("{}, equalisation {}, bias correction {}: error {:.4g}", choice.method,
                           static_cast<int>(choice.options.equalization), choice.options.bias_correction, error));
    if (!(error < lowest * gain)) return;
    lowest = error;
    best_ = choice;
  };
  consider(best_, 1);
  // Equalising and clipping both buy finer steps, and FP8's steps follow the size of each value anyway.
  if (!wants_fp8(config_)) {
    for (const Equalization mode : {Equalization::kCautious, Equalization::kHalfway, Equalization::kBold}) {
      Choice choice = best_;
      choice.options.equalization = mode;
      consider(choice, kClippingGain);
    }
    for (const std::string_view method : kCalibrationMethods) {
      Choice choice = best_;
      choice.method = method;
      if (config_.calibrator.empty() && method != "minmax")
        consider(choice, best_.method == "minmax" ? kClippingGain : 1);
    }
  }
  Choice uncorrected = best_;
  uncorrected.options.bias_correction = false;
  consider(uncorrected, 1);
  reporter_.progress(task, 1);
}

PrecisionSearch::Layers PrecisionSearch::quantized_layers() {
  std::vector<const Node*> free, forced;
  Layers layers{.narrow = lowercase(quantization_name(config_)),
                .wide = default_float_type(config_) == DType::kFloat16 ? "fp16" : "fp32"};
  for (const Node* layer : best_.quantized_layers)
    (assigned_precision(*layer, config_) ? forced : free).push_back(layer);
  for (const Node* layer : free) layers.names.push_back(layer_name(*layer));
  layers.with_wide = [free, forced, base = best_](const std::vector<bool>& wide) {
    Choice choice = base;
    choice.quantized_layers = forced;
    for (std::size_t i = 0; i < free.size(); ++i) {
      if (!wide[i]) choice.quantized_layers.push_back(free[i]);
    }
    return choice;
  };
  return layers;
}

PrecisionSearch::Layers PrecisionSearch::half_layers() {
  const std::optional<DType> type = default_float_type(config_);
  Layers layers{.narrow = type == DType::kBFloat16 ? "bf16" : "fp16", .wide = "fp32", .narrow_floats = true};

  for (const Graph graph = build(best_, false, known_.quiet_); const Node* node : graph.nodes()) {
    if (!type || !is_half(*type) || node->inputs.empty() || node->results.empty() || is_view(node->op)) continue;
    if (node->output().dtype() != DType::kFloat32 || assigned_precision(*node, config_)) continue;
    const std::string name = layer_name(*node);
    if (std::count(layers.names.begin(), layers.names.end(), name) == 0) layers.names.push_back(name);
  }
  layers.with_wide = [keys = layers.names, base = best_](const std::vector<bool>& wide) {
    Choice choice = base;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (wide[i]) choice.kept.layers.insert(keys[i]);
    }
    return choice;
  };
  return layers;
}

PrecisionSearch::Layers PrecisionSearch::packed_layers(int bits) {
  Layers layers{.narrow = format("int{} weights", bits), .wide = bits == 4 ? "int8 weights" : "float weights"};
  for (const std::string& name : packer_.layers(known_.graph_)) {
    const auto wider = best_.wider_weights.find(name);
    if ((wider == best_.wider_weights.end() ? weight_bits(config_) : wider->second) == bits)
      layers.names.push_back(name);
  }
  layers.with_wide = [keys = layers.names, base = best_, bits](const std::vector<bool>& wide) {
    Choice choice = base;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (wide[i]) choice.wider_weights[keys[i]] = bits == 4 ? 8 : 0;
    }
    return choice;
  };
  return layers;
}

bool PrecisionSearch::widen_fewest(const Layers& layers) {
  const std::size_t count = layers.names.size();
  const auto passes = [&](const std::vector<bool>& wide) {
    reporter_.progress("Limiting the error", 0.5);
    return meets_limits(layers.with_wide(wide));
  };
  if (const std::vector<bool> all(count, true); !passes(all)) {
    best_ = layers.with_wide(all);
    return false;
  }
  std::vector<double> effects;
  for (std::size_t i = 0; i < count; ++i) {
    reporter_.progress("Measuring each layer's error", static_cast<double>(i) / static_cast<double>(count));
    std::vector<bool> others(count, true);
    others[i] = false;
    effects.push_back(seen_error(layers.with_wide(others), layers.narrow_floats, kRankingFeeds));
  }
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return effects[a] > effects[b]; });
  const auto worst = [&](std::size_t n) {
    std::vector<bool> wide(count);
    for (std::size_t i = 0; i < n; ++i) wide[order[i]] = true;
    return wide;
  };
  // `enough` is always a count that was seen to pass.
  std::size_t enough = count;
  for (std::size_t low = 0, next = 0; low < enough; next = (low + enough) / 2) {
    if (passes(worst(next))) {
      enough = next;
    } else {
      low = next + 1;
    }
  }
  std::vector<bool> wide = worst(enough);
  for (std::size_t i = enough; i-- > 1 && enough <= kMostRetriedLayers;) {
    wide[order[i - 1]] = false;
    wide[order[i - 1]] = !passes(wide);
  }
  best_ = layers.with_wide(wide);
  std::vector<std::string> widened;
  const std::ptrdiff_t listed_before = std::ssize(report_.layers);
  for (const std::size_t i : order) {
    const PrecisionReport::LayerEffect effect{layers.names[i], wide[i] ? layers.wide : layers.narrow, effects[i]};
    const auto end = report_.layers.begin() + listed_before;
    const auto known = std::find_if(report_.layers.begin(), end, [&](const auto& e) { return e.name == effect.name; });
    if (known != end && wide[i] && known->precision == "fp32") continue;
    (known == end ? report_.layers.emplace_back() : *known) = effect;
    if (wide[i]) widened.push_back(layers.names[i]);
  }
  if (!widened.empty()) {
    reporter_.warn(format("to meet {}, {} of {} layers are {} instead of {}: {}",
                          config_.tolerance.empty() ? "the usual limit on the error" : "the tolerance", widened.size(),
                          count, layers.wide, layers.narrow, listed(widened)));
  }
  return true;
}

void PrecisionSearch::widen_layers() {
  for (const int bits : {4, 8}) {
    const Layers packed = packed_layers(bits);
    if (!packed.names.empty() && widen_fewest(packed)) return reporter_.progress("Limiting the error", 1);
  }
  if (!best_.wider_weights.empty()) reporter_.warn("to limit the error, no weights are left packed");
  const Layers quantized = quantized_layers();
  const std::vector<const Node*> all_quantized = best_.quantized_layers;
  bool met = !quantized.names.empty() && widen_fewest(quantized);
  if (!met && (met = widen_fewest(half_layers())) && !quantized.names.empty()) {
    // What FP16 spoiled is mended, so the other layers may be quantised after all.
    best_.quantized_layers = all_quantized;
    widen_fewest(quantized_layers());
  }
  reporter_.progress("Limiting the error", 1);
  if (!met) {
    const RunResults widest = results(build(best_, true, known_.quiet_), judged_);
    refuse("{} cannot be met: with every layer that layer_precisions leaves free in FP32, the error is {}",
           config_.tolerance.empty() ? "the usual limit on the error, which a `tolerance` would replace,"
                                     : "the tolerance",
           known_.meter_.describe(judged_expected_, widest));
  }
  if (!quantized.names.empty() && best_.quantized_layers.empty())
    reporter_.warn(format("no layer is left in {}", quantization_name(config_)));
}

void PrecisionSearch::meet_limits() {
  const auto judge = [&] { return results(build(best_, true, known_.quiet_), judged_); };
  // A tolerance also asks for each layer's effect.
  RunResults actual = config_.tolerance.empty() ? judge() : RunResults();
  if (actual.empty() || !known_.meter_.tolerates(judged_expected_, actual)) {
    widen_layers();
    actual = judge();
  }
  const std::vector<double> errors = known_.meter_.errors(judged_expected_, actual);
  for (std::size_t i = 0; i < known_.own_outputs_; ++i) {
    double& reported = report_.errors[known_.graph_.outputs()[i].name];
    reported = std::max(reported, errors[i]);
  }
}

void PrecisionSearch::compute_expected_results() {
  if (!judged_.empty()) {
    const auto compile = [&] { return known_.host_.compile(fuse(known_.graph_, known_.quiet_)); };
    Runner run = compile();
    seen_expected_ = expected_results(run, seen_);
    const bool same = known_.held_out_.feeds().empty() || known_.earliest_.empty();
    if (same) judged_ = seen_;
    if (!same) run = compile();  // As each candidate will, it then draws the first random numbers for these feeds.
    pooled_expected_ = judged_expected_ = same ? seen_expected_ : expected_results(run, judged_);
    std::ranges::move(expected_results(run, calibrated_), std::back_inserter(pooled_expected_));
    report_.metric = config_.metric_function ? "custom" : config_.metric;
    report_.held_out = !known_.held_out_.feeds().empty() || !known_.deferred_.feeds().empty();
    for (const Feed& feed : judged_) report_.samples += has_batch_axis(known_.graph_) ? feed[0].shape()[0] : 1;
  }
  if (config_.tolerance.empty()) return;
  SampleCensus held_out(known_.graph_);
  for (const Feed& feed : judged_) held_out.note(feed);
  known_.meter_.require_enough_samples(known_.held_out_.feeds().empty() ? 0 : held_out.distinct(), pooled_expected_);
}

DecidedGraph PrecisionSearch::run() {
  compute_expected_results();
  const bool chooses_ranges = known_.batches_ > 0 && !seen_.empty() && !best_.quantized_layers.empty();
  if (chooses_ranges) choose_method();
  known_.observe_deferred();
  keep_beyond_half_range_wide();
  if (!known_.deferred_.feeds().empty()) {
    // With no other samples held out, the deferred ones judge the ranges before these take them in, and again after.
    if (chooses_ranges && known_.held_out_.feeds().empty()) meet_limits();
    ranges_.clear();
    quantizer_.forget();
  }
  drop_layers_without_range();
  warn_of_wide_layers();
  packer_.warn_if_idle(known_.graph_, reporter_);
  if (!judged_.empty()) {
    meet_limits();
    std::vector<std::string> errors;
    for (const auto& [name, error] : report_.errors) errors.push_back(format("'{}' {:.3g}", printable(name), error));
    reporter_.info(format("{} error against FP32 on {} {} samples: {}", report_.metric, report_.samples,
                          report_.held_out ? "held-out" : "calibration", join(errors)));
  }
  if (!best_.quantized_layers.empty()) {
    if (known_.batches_ > 0 && !report_.held_out) {
      reporter_.warn("there is too little calibration data to hold any out, so the error on fresh data is not known");
    }
    report_.method = known_.batches_ == 0 ? "cache" : best_.method;
    if (best_.options.equalization != Equalization::kNone) report_.method += ", equalisation";
    if (best_.options.bias_correction && known_.batches_ > 0) report_.method += ", bias correction";
  }
  return {build(best_, true, known_.context_), report_};
}

}  // namespace kiln
