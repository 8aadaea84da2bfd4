#include "precision/outliers.hpp"

#include <algorithm>
#include <utility>

#include "passes/match.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::size_t kMostOutliers = 4;
/// More than one feed in this many are a kind of input, and no accident. One outlier needs a few to stand out from.
constexpr std::size_t kFeedsForEachOutlier = 16, kFewestFeeds = 4;
/// A range that is this many times too wide loses three of its eight bits.
constexpr double kOutlierFactor = 8;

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
  std::vector<double> peaks;
  for (const Held& held : held_) peaks.push_back(held.peak);
  std::ranges::sort(peaks, std::greater());
  std::size_t outliers =
      offered_ < kFewestFeeds ? 0 : std::clamp<std::size_t>(offered_ / kFeedsForEachOutlier, 1, kMostOutliers);
  while (outliers > 0 && !(peaks[outliers] > 0 && peaks[outliers - 1] > kOutlierFactor * peaks[outliers])) --outliers;
  if (outliers > 0) {
    reporter.warn(
        format("calibration leaves out {} small batch(es) in which the input '{}' reaches {:.4g}, since the other "
               "{} stay within {:.4g}",
               outliers, printable(graph.inputs()[input_].name), peaks[0], offered_ - outliers, peaks[outliers]));
  }
  std::vector<Feed> usual;
  for (Held& held : std::exchange(held_, {})) {
    if (held.peak <= peaks[outliers]) usual.push_back(std::move(held.feed));
  }
  offered_ = 0;
  return usual;
}

}  // namespace kiln
