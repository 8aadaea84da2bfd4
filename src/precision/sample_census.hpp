// Tells samples that say something new about a model's inputs from repeats and from warm-up calls.
#pragma once

#include <cstdint>
#include <unordered_set>

#include "precision/precision.hpp"

namespace kiln {

class SampleCensus {
 public:
  /// Of a feed, by its most novel sample.
  enum class Novelty {
    kRepeat,
    /// Constant, a solid colour, or an earlier sample but for a small input such as a counter.
    kVariant,
    kNew,
  };

  explicit SampleCensus(const Graph& graph);

  Novelty note(const Feed& feed);
  std::int64_t samples_in(const Feed& feed) const { return has_batch_axis_ ? feed[0].shape()[0] : 1; }
  /// How many samples were new.
  std::int64_t distinct() const { return distinct_; }
  /// Whether one of those has come again.
  bool saw_repeat() const { return saw_repeat_; }

 private:
  Novelty note_sample(const Feed& feed, std::int64_t row);
  bool is_first(std::uint64_t sum);

  bool has_batch_axis_, saw_repeat_ = false;
  std::int64_t distinct_ = 0;
  std::unordered_set<std::uint64_t> seen_;  ///< Checksums of samples, and of each of their main inputs.
};

}  // namespace kiln
