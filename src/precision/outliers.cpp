#include "precision/outliers.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "passes/match.hpp"
#include "precision/feeds.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::size_t kMostOutliers = 4;
/// More than one in this many are a kind of input, and no accident. One outlier needs a few to stand out from.
constexpr std::size_t kPeersForEachOutlier = 16, kFewestPeers = 4;
/// A range that is this many times too wide loses three of its eight bits.
constexpr double kOutlierFactor = 8;

/// The largest peak that is no outlier, given the highest `peaks` of `count`.
double usual_peak(std::vector<double> peaks, std::size_t count) {
  if (count < kFewestPeers) return HUGE_VAL;
  std::ranges::sort(peaks, std::greater());
  std::size_t outliers = std::clamp<std::size_t>(count / kPeersForEachOutlier, 1, kMostOutliers);
  while (outliers > 0 && !(peaks[outliers] > 0 && peaks[outliers - 1] > kOutlierFactor * peaks[outliers])) --outliers;
  return peaks[outliers];
}

std::vector<double> row_peaks(const Feed& feed, std::size_t input) {
  std::vector<double> peaks;
  for (std::int64_t row = 0; row < rows_in(feed); ++row) {
    peaks.push_back(largest_magnitude(rows_of(feed, row, 1)[input]));
  }
  return peaks;
}

/// A usual row takes the place of each outlier, since the graph may need this many. Empty if there is none.
Feed with_usual_rows(const Feed& feed, std::size_t input, double limit) {
  const std::vector<double> peaks = row_peaks(feed, input);
  const std::int64_t quietest = std::ranges::min_element(peaks) - peaks.begin();
  Feed mended;
  for (std::int64_t row = 0; row < std::ssize(peaks) && peaks[quietest] <= limit; ++row) {
    const Feed next = rows_of(feed, peaks[row] <= limit ? row : quietest, 1);
    mended = mended.empty() ? next : joined(std::move(mended), next);
  }
  return mended;
}

}  // namespace

std::vector<Feed> OutlierScreen::offer(const Feed& feed) {
  ++offered_;
  held_.push_back({feed, largest_magnitude(feed[input_])});
  if (held_.size() <= kMostOutliers + 1) return {};
  const auto smallest = std::ranges::min_element(held_, {}, &Held::peak);
  std::vector<Feed> released;
  released.push_back(std::move(smallest->feed));
  held_.erase(smallest);
  return released;
}

std::vector<Feed> OutlierScreen::finish(const Graph& graph, const Reporter& reporter) {
  // A few large feeds, as a fixed batch makes, are too few to compare, but their rows are not.
  const bool by_rows = offered_ < kFewestPeers && has_batch_axis(graph) && !rows_interact(graph) &&
                       graph.inputs()[input_].value.rank() > 1;
  std::vector<double> peaks;
  for (const Held& held : held_) {
    std::ranges::copy(by_rows ? row_peaks(held.feed, input_) : std::vector{held.peak}, std::back_inserter(peaks));
  }
  const double limit = usual_peak(peaks, by_rows ? peaks.size() : offered_);
  if (const auto outliers = std::ranges::count_if(peaks, [&](double peak) { return peak > limit; }); outliers > 0) {
    reporter.warn(
        format("calibration leaves out {} {} in which the input '{}' reaches {:.4g}, since the others stay "
               "within {:.4g}",
               outliers, by_rows ? "sample(s)" : "small batch(es)", printable(graph.inputs()[input_].name),
               std::ranges::max(peaks), limit));
  }
  std::vector<Feed> usual;
  for (Held& held : std::exchange(held_, {})) {
    if (held.peak > limit) held.feed = by_rows ? with_usual_rows(held.feed, input_, limit) : Feed();
    if (!held.feed.empty()) usual.push_back(std::move(held.feed));
  }
  offered_ = 0;
  return usual;
}

}  // namespace kiln
