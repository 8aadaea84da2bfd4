// Turns the user's batches into inputs that a graph takes.
#pragma once

#include <functional>
#include <vector>

#include "precision/precision.hpp"

namespace kiln {

struct DataStream {
  BatchStream next;
  /// The share that has been read, if that is known.
  std::function<double()> fraction = {};
};

DataStream open_dataset(const Dataset& dataset, const Graph& graph, const Config& config, const Reporter& reporter);
DataStream open_calibrator(Calibrator& calibrator, const Graph& graph, const PrecisionHost& host);

/// Whether the first axis of every input is one batch axis.
bool has_batch_axis(const Graph& graph);
/// Whether one row's results may depend on the others, as when the first axis is time.
bool rows_interact(const Graph& graph);

/// These need a batch axis.
std::int64_t rows_in(const Feed& feed);
Feed rows_of(const Feed& feed, std::int64_t first, std::int64_t count);
Feed joined(Feed feed, const Feed& more);

/// Cuts batches into feeds of a few rows, so that observing every tensor takes little memory, or joins them up to the
/// size that the graph needs. Rows that affect each other stay together.
class Rebatcher {
 public:
  Rebatcher(const Graph& graph, std::function<void(const Feed&)> consume);
  void push(const Batch& batch);
  /// Fills an incomplete last feed by repeating its rows.
  void flush();

 private:
  const Graph& graph_;
  std::function<void(const Feed&)> consume_;
  Feed pending_;
};

/// An evenly spaced part of a stream of feeds, of bounded size.
class FeedSample {
 public:
  static constexpr std::size_t kUsualBytes = std::size_t{64} << 20;

  explicit FeedSample(std::size_t capacity, std::size_t most_bytes = kUsualBytes)
      : capacity_(capacity), most_bytes_(most_bytes) {}
  /// Returns the feeds that it does not keep: this one, or some that it had.
  std::vector<Feed> offer(const Feed& feed);
  const std::vector<Feed>& feeds() const { return feeds_; }

 private:
  std::vector<Feed> feeds_;
  std::size_t capacity_, most_bytes_, offered_ = 0, spacing_ = 1;
};

}  // namespace kiln
