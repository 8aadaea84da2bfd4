// Keeps the rare calibration sample that is far larger than all others, such as one with a missing-value code of 9999,
// from setting the ranges.
#pragma once

#include <vector>

#include "precision/precision.hpp"

namespace kiln {

/// Watches one float input. It holds the largest few feeds back until the end of the data shows what is usual.
class OutlierScreen {
 public:
  explicit OutlierScreen(std::size_t input) : input_(input) {}

  /// Returns the feeds that may go on: this one, one that was held, or none.
  std::vector<Feed> offer(const Feed& feed);
  /// The held feeds but for the outliers, of which it warns.
  std::vector<Feed> finish(const Graph& graph, const Reporter& reporter);

 private:
  struct Held {
    Feed feed;
    double peak;
  };

  std::size_t input_;
  std::vector<Held> held_;
  std::size_t offered_ = 0;
};

}  // namespace kiln
