#include "precision/calibration.hpp"

#include <algorithm>
#include <cmath>

#include "ir/named_constants.hpp"
#include "precision/calibration_cache.hpp"
#include "precision/candidates.hpp"
#include "precision/explicit_quantization.hpp"
#include "precision/layer_rules.hpp"
#include "precision/search.hpp"
#include "precision/selections.hpp"
#include "support/files.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// One feed in this many is deferred, and with a tolerance and no validation data one in as many is held out.
constexpr std::int64_t kHeldOutPeriod = 4, kFirstDeferred = 2;
/// A tensor with fewer rows than this, and than the model's others, is a pooled one. It is never clipped.
constexpr std::int64_t kFewestTrustedRows = 512;
/// Data that gives no tensor as many rows as the first says nothing of the ranges. Fresh data often exceeds what fewer
/// than the second show.
constexpr double kFewestRowsForRange = 4, kFewestRowsForTightRange = 32;

double headroom_for(double rows) { return rows < kFewestRowsForRange ? 2 : rows < kFewestRowsForTightRange ? 1.5 : 1; }

Config as_fp32() {
  Config config;
  config.precision = Precision::kFp32;
  return config;
}

/// A model is measured in float32, so one that is narrow itself must be told to become so again.
Config with_own_precision(const Graph& model, Config config) {
  for (const Node* node : model.nodes()) {
    if (config.precision || !is_product(node->op) || !is_half(node->inputs[0].dtype())) continue;
    config.precision = node->inputs[0].dtype() == DType::kFloat16 ? Precision::kFp16 : Precision::kBf16;
  }
  return config;
}

Graph prepared(const Graph& model, const Config& config, const PassContext& context) {
  Graph graph = simplify(narrow_floats(model, as_fp32(), context), context);
  if (is_quantized(graph)) graph = lower_explicit_quantization(graph, config, context);
  return with_selection_operands(with_every_value_named(graph, context.evaluator), context.evaluator);
}

/// A top-1 error is a count of rare events, which takes hundreds of samples.
FeedSample judging_sample(const Config& config) {
  return FeedSample(1024, FeedSample::kUsualBytes * (config.metric == "top1" && !config.tolerance.empty() ? 8 : 1));
}

std::uint32_t short_checksum(std::string_view name, std::uint64_t seed) {
  return static_cast<std::uint32_t>(checksum(name, seed));
}

bool is_usable(const Interval& range) { return std::isnormal(static_cast<float>(range.peak())); }

}  // namespace

bool is_live(const Config& config) { return config.calibration.path == "live"; }

Calibration::Calibration(const Graph& model, const Config& config, const PassContext& context,
                         const PrecisionHost& host)
    : config_(with_own_precision(model, config)),
      context_(context),
      quiet_{context.evaluator, {}, context.disabled, {}, context.stored_elements},
      host_(host),
      own_outputs_(model.outputs().size()),
      graph_(prepared(model, config, context)),
      meter_(graph_, config_),
      candidates_(quantization_candidates(graph_, config)),
      calibration_feeds_(graph_, [this](const Feed& feed) { screen(feed); }),
      validation_feeds_(graph_, [this](const Feed& feed) { take(feed, false); }),
      census_(graph_),
      held_out_(judging_sample(config)),
      calibrated_(judging_sample(config)) {
  for (const Node* node : model.nodes()) {
    for (const Node::Result& result : node->results) source_tensors_.insert(result.name);
  }
  for (std::size_t i = 0; i < graph_.inputs().size() && wants_quantization(config); ++i) {
    if (is_float(graph_.inputs()[i].value.dtype())) screens_.emplace_back(i);
  }
  if (config.calibration_cache.empty() && !config.calibrator_object) return;
  for (const auto& [name, weight] : named_constants(model, ConstantKinds::kAll)) {
    weights_[short_checksum(name, fingerprint_of(weight))] = name;
  }
  for (const Node* node : model.nodes()) {
    if (!is_elementwise(node->op) || node->sources.size() != 1 || !is_float(node->output().dtype())) continue;
    if (!node->output().name().empty()) activations_[node->output().name()] = node->sources[0].op;
  }
}

Graph Calibration::with_own_outputs(const Graph& graph) const {
  return with_outputs(graph, context_.evaluator, [&](Rewriter& rewriter) { rewriter.keep_outputs(own_outputs_); });
}

Observer& Calibration::observer() {
  if (observer_) return *observer_;
  std::vector<Value> wanted;
  for (const TensorGroup& group : plan_quantization(graph_, config_, candidates_, [](Value) { return true; }).groups) {
    wanted.insert(wanted.end(), group.members.begin(), group.members.end());
  }
  return observer_.emplace(graph_, wanted, quiet_, host_);
}

void Calibration::screen(const Feed& feed, std::size_t first) {
  if (first == screens_.size()) return take(feed, true);
  for (const Feed& passed : screens_[first].offer(feed)) screen(passed, first + 1);
}

void Calibration::take(const Feed& feed, bool calibrates) {
  // Only new samples can stand for fresh data, and a repeat must not bring a held-out one into the ranges.
  if (const auto novelty = calibrates ? census_.note(feed) : SampleCensus::Novelty::kNew;
      novelty != SampleCensus::Novelty::kNew) {
    if (novelty == SampleCensus::Novelty::kVariant) calibrate_on(feed);
    return;
  }
  if (calibrates && !config_.tolerance.empty() && config_.validation.empty())
    calibrates = feeds_++ % kHeldOutPeriod != 1;
  if (!calibrates) {
    observer().observe(feed, false);
    held_out_.offer(feed);
    return;
  }
  const std::int64_t index = calibrating_feeds_++;
  if (index < kFirstDeferred) earliest_.push_back(feed);
  if (!config_.tolerance.empty()) calibrated_.offer(feed);
  for (const Feed& now :
       index % kHeldOutPeriod == kFirstDeferred ? deferred_.offer(feed) : std::vector<Feed>(1, feed)) {
    calibrate_on(now);
  }
}

void Calibration::calibrate_on(const Feed& feed) {
  observer().observe(feed, wants_quantization(config_));
  observed_samples_ += census_.samples_in(feed);
}

void Calibration::observe_deferred() {
  for (double done = 0; const Feed& feed : deferred_.feeds()) {
    context_.reporter.progress("Observing the last samples", ++done / static_cast<double>(deferred_.feeds().size()));
    calibrate_on(feed);
  }
}

void Calibration::observe(const Batch& batch) {
  calibration_feeds_.push(batch);
  ++batches_;
}

void Calibration::read(const DataStream& stream, bool calibrates) {
  const char* const setting = calibrates ? "calibration" : "validation";
  const std::int64_t limit = calibrates ? config_.calibration_iters.value_or(Dim::kUnbounded) : Dim::kUnbounded;
  std::int64_t count = 0;
  for (; count < limit; ++count) {
    // A stream of unknown length shows a bar that nears its end and never reaches it.
    context_.reporter.progress(format("Reading {} data", setting),
                               stream.fraction ? stream.fraction() : 1 - 32 / (32 + static_cast<double>(count)));
    const std::optional<Batch> batch = stream.next();
    if (!batch) break;
    with_context([&] { return format("{} batch {}", setting, count + 1); },
                 [&] { calibrates ? observe(*batch) : validation_feeds_.push(*batch); });
  }
  validation_feeds_.flush();
  if (count == 0) refuse("the {} data is empty. A generator or a calibrator object serves only one build", setting);
  context_.reporter.progress(format("Reading {} data", setting), 1);
}

void Calibration::read_sources() {
  if (!config_.calibration.empty() || config_.calibrator_object) require_replaceable_cache(config_.calibration_cache);
  if (Calibrator* calibrator = config_.calibrator_object.get()) {
    const std::optional<std::string> cache = calibrator->read_calibration_cache();
    bool has_ranges = cache && !cache->empty();
    std::string stale;
    try {
      if (has_ranges) read_cache(*cache, "the calibrator's cache");
    } catch (const ValueError& error) {
      stale = format("the calibrator is asked for batches, since its cache is of no use: {}", error.what());
      context_.reporter.warn(stale);
      cached_.clear();
      has_ranges = false;
    }
    const auto read_batches = [&] { read(open_calibrator(*calibrator, graph_, host_), true); };
    if (!has_ranges) stale.empty() ? read_batches() : with_context([&] { return stale; }, read_batches);
  } else if (config_.calibration.empty() && !config_.calibration_cache.empty()) {
    const std::string& path = config_.calibration_cache;
    read_cache(Bytes::read(path).text(), format("the calibration cache '{}'", printable(path)));
  } else if (!config_.calibration.empty() && !is_live(config_)) {
    read(open_dataset(config_.calibration, graph_, config_, context_.reporter), true);
  }
  if (!config_.validation.empty()) read(open_dataset(config_.validation, graph_, config_, context_.reporter), false);
}

void Calibration::read_cache(std::string_view text, const std::string& origin) {
  const CalibrationCache cache = with_context([&] { return origin; }, [&] { return parse_calibration_cache(text); });
  for (const auto& [checksum, name] : weights_) {
    if (cache.weights.empty() || cache.weights.contains(checksum)) continue;
    refuse(
        "{} was measured with other weights than this model's, such as '{}'. Give `calibration` data, with which it "
        "is measured again",
        origin, printable(name));
  }
  for (const auto& [name, op] : activations_) {
    if (!cache.weights.contains(short_checksum(name, 0)) || cache.weights.contains(short_checksum(name, checksum(op))))
      continue;
    refuse(
        "{} was measured on another model, in which no {} makes '{}'. Give `calibration` data, with which it is "
        "measured again",
        origin, printable(op), printable(name));
  }
  const CachedRanges& entries = cache.ranges;
  const std::vector<bool> non_negative = non_negative_values(graph_);
  for (const Node* node : graph_.nodes()) {
    for (const Value value : node->outputs()) {
      const auto entry = entries.find(source_name(value));
      if (entry == entries.end() || !(entry->second > 0) || !is_usable({0, entry->second})) continue;
      cached_[value] = {{non_negative[value.id()] ? 0 : -entry->second, entry->second}};
    }
  }
  const auto unmatched = std::count_if(entries.begin(), entries.end(),
                                       [&](const auto& entry) { return !source_tensors_.contains(entry.first); });
  const std::size_t served =
      plan_quantization(graph_, config_, candidates_, [&](Value v) { return cached_.contains(v); }).layers.size();
  if (served == 0 && !candidates_.empty()) {
    refuse("{} has a range for the input of no layer: {} of its {} names match no tensor. Was it made for this model?",
           origin, unmatched, entries.size());
  }
  if (unmatched > 0 || served < candidates_.size()) {
    context_.reporter.warn(
        format("{}: {} of its {} names match no tensor, and it is missing the input of {} of {} layers, "
               "which stay wide",
               origin, unmatched, entries.size(), candidates_.size() - served, candidates_.size()));
  }
  context_.reporter.warn(
      wants_fp8(config_)
          ? "FP8 ranges come from a cache alone, so bias correction, which needs data, is skipped"
          : "INT8 ranges come from a cache alone, so bias correction and equalisation, which need data, are skipped");
}

TensorRanges Calibration::ranges(std::string_view method) const {
  if (batches_ == 0 || !observer_) return cached_;
  TensorRanges result;
  std::int64_t most_rows = 0;
  for (const Observer::Record& record : observer_->records()) most_rows = std::max(most_rows, record.statistics.rows());
  // Rows count as those of all different samples, observed by now or not.
  const auto distinct_rows = [&](std::int64_t rows) {
    return static_cast<double>(rows) * static_cast<double>(census_.distinct()) / static_cast<double>(observed_samples_);
  };
  if (!(distinct_rows(most_rows) >= kFewestRowsForRange)) return result;
  for (const Observer::Record& record : observer_->records()) {
    const Statistics& seen = record.statistics;
    if (!is_usable(seen.extremes())) continue;
    const double rows = distinct_rows(seen.rows());
    const bool pooled = rows < kFewestRowsForTightRange || seen.rows() < std::min(kFewestTrustedRows, most_rows / 8);
    TensorRange& known =
        result[record.value] = {pooled ? seen.extremes() : seen.range(method), seen.channels(), pooled};
    const double room = std::max(config_.tolerance.empty() ? 1 : record.headroom.factor(),
                                 config_.calibrator.empty() ? headroom_for(rows) : 1);
    known.range.scale(room);
    for (ChannelStatistics& channel : known.channels) channel.extremes.scale(room);
  }
  return result;
}

Peaks Calibration::peaks() const {
  Peaks peaks;
  const auto note = [&](Value value, double peak) {
    peaks[source_name(value)] = std::max(peaks[source_name(value)], peak);
  };
  for (const auto& [value, known] : cached_) note(value, known.range.peak());
  if (!observer_) return peaks;
  for (const Observer::Record& record : observer_->records()) note(record.value, record.peak);
  return peaks;
}

void Calibration::write_cache(std::string_view method) const {
  if (config_.calibration_cache.empty() && !config_.calibrator_object) return;
  CalibrationCache cache;
  for (const auto& [checksum, name] : weights_) cache.weights.insert(checksum);
  for (const auto& [name, op] : activations_) {
    cache.weights.insert({short_checksum(name, 0), short_checksum(name, checksum(op))});
  }
  for (const auto& [value, known] : ranges(method)) {
    if (is_made_up_name(source_name(value))) continue;
    double& entry = cache.ranges[source_name(value)];
    entry = std::max(entry, known.range.peak());
  }
  const std::string text = format_calibration_cache(cache, method);
  try {
    require_replaceable_cache(config_.calibration_cache);
    if (!config_.calibration_cache.empty()) write_file(config_.calibration_cache, text);
  } catch (const Error& error) {
    context_.reporter.warn(format("the calibration cache is not saved: {}", error.what()));
  }
  if (config_.calibrator_object) config_.calibrator_object->write_calibration_cache(text);
}

DecidedGraph Calibration::finish() {
  calibration_feeds_.flush();
  for (std::size_t i = 0; i < screens_.size(); ++i) {
    const std::vector<Feed> held = screens_[i].finish(graph_, context_.reporter);
    with_context([] { return "the calibration data"; },
                 [&] { std::ranges::for_each(held, [&](const Feed& feed) { screen(feed, i + 1); }); });
  }
  if (batches_ > 0 && !observer_) refuse("the calibration data has no samples");
  PrecisionSearch search(*this);
  DecidedGraph decided = search.run();
  decided.graph = with_own_outputs(decided.graph);
  if (batches_ > 0 && wants_quantization(config_)) write_cache(search.method());
  return decided;
}

}  // namespace kiln
