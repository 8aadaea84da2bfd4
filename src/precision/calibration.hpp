// Gathers what is known about a model's tensors, from data or from a cache.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "precision/feeds.hpp"
#include "precision/metrics.hpp"
#include "precision/observer.hpp"
#include "precision/outliers.hpp"
#include "precision/peak_meter.hpp"
#include "precision/quantizer.hpp"
#include "precision/sample_census.hpp"

namespace kiln {

bool is_live(const Config& config);

/// Not thread-safe.
class Calibration {
 public:
  Calibration(const Graph& model, const Config& config, const PassContext& context, const PrecisionHost& host);
  Calibration(const Calibration&) = delete;
  Calibration& operator=(const Calibration&) = delete;

  /// Reads the data and the cache that the settings name.
  void read_sources();
  /// Takes one more batch of calibration data.
  void observe(const Batch& batch);
  std::int64_t batches() const { return batches_; }
  Graph fp32_graph() const { return with_own_outputs(fuse(graph_, quiet_)); }
  /// Decides every precision, and writes the cache if there was data.
  DecidedGraph finish();

 private:
  friend class PrecisionSearch;

  /// Without those that only serve to measure.
  Graph with_own_outputs(const Graph& graph) const;
  /// Passes a calibration feed through the screens from `first` on.
  void screen(const Feed& feed, std::size_t first = 0);
  void take(const Feed& feed, bool calibrates);
  void calibrate_on(const Feed& feed);
  Observer& observer();
  void observe_deferred();
  void read(const DataStream& stream, bool calibrates);
  void read_cache(std::string_view text, const std::string& origin);
  void write_cache(std::string_view method) const;
  TensorRanges ranges(std::string_view method) const;
  /// The largest magnitude of each tensor that data or a cache tells of.
  Peaks peaks() const;

  Config config_;
  /// Trial graphs are built with the quiet one.
  PassContext context_, quiet_;
  PrecisionHost host_;
  std::set<std::string> source_tensors_;
  /// If there is a cache to read or write: the name of each weight, by its checksum.
  std::map<std::uint32_t, std::string> weights_;
  /// Likewise, the source's op that makes each element-wise result, by that result's name.
  std::map<std::string, std::string> activations_;
  std::size_t own_outputs_;
  /// Simplified, in float32, and not fused.
  Graph graph_;
  ErrorMeter meter_;
  std::vector<const Node*> candidates_;

  std::optional<Observer> observer_;
  TensorRanges cached_;
  Rebatcher calibration_feeds_, validation_feeds_;
  std::vector<OutlierScreen> screens_;
  SampleCensus census_;
  /// Methods are compared on calibration data that their ranges have not seen yet, so `deferred_` is observed last.
  /// With too little data for that, they are compared on `earliest_`. The result is judged on `held_out_`, or else on
  /// `deferred_`. Under a tolerance it must also pass on `calibrated_`, where a rare input is likelier to be.
  FeedSample deferred_{16}, held_out_, calibrated_;
  std::vector<Feed> earliest_;
  std::int64_t batches_ = 0, feeds_ = 0, calibrating_feeds_ = 0, observed_samples_ = 0;
};

}  // namespace kiln
