#include "precision/sample_census.hpp"

#include <algorithm>

#include "precision/feeds.hpp"
#include "support/hash.hpp"

namespace kiln {
namespace {

constexpr std::size_t kMostRememberedChecksums = 1 << 17;
/// Beside a far larger input, one with up to this many elements a sample is a timestep, a size or the like.
constexpr std::int64_t kMostSideElements = 8;
constexpr std::size_t kMostColours = 4, kFewestPixels = 4;

bool has_period(std::string_view bytes, std::size_t period) { return bytes.starts_with(bytes.substr(period)); }

/// Whether it is one number, or one for each channel, with the channels first or last.
bool is_solid(std::string_view bytes, std::size_t element) {
  const std::size_t size = bytes.size() / element;
  if (size > 1 && has_period(bytes, element)) return true;
  for (std::size_t channels = 2; channels <= std::min(kMostColours, size / kFewestPixels); ++channels) {
    if (size % channels != 0) continue;
    const std::size_t plane = bytes.size() / channels;
    std::size_t solid = 0;
    while (solid < channels && has_period(bytes.substr(solid * plane, plane), element)) ++solid;
    if (solid == channels || has_period(bytes, channels * element)) return true;
  }
  return false;
}

}  // namespace

SampleCensus::SampleCensus(const Graph& graph) : has_batch_axis_(has_batch_axis(graph)) {}

SampleCensus::Novelty SampleCensus::note(const Feed& feed) {
  Novelty most = Novelty::kRepeat;
  for (std::int64_t row = 0; row < samples_in(feed); ++row) most = std::max(most, note_sample(feed, row));
  return most;
}

SampleCensus::Novelty SampleCensus::note_sample(const Feed& feed, std::int64_t row) {
  const std::int64_t rows = samples_in(feed);
  std::int64_t largest = 0;
  for (const Tensor& input : feed) largest = std::max(largest, input.size());
  bool has_content = feed.empty(), is_new = feed.empty();
  std::uint64_t whole = 1;
  for (std::uint64_t index = 0; const Tensor& input : feed) {
    const std::size_t size = input.bytes() / rows;
    const std::string_view bytes(input.as<char>() + row * size, size);
    const std::uint64_t sum = checksum(bytes, index++);
    whole = mix_hash(whole, sum);
    const bool is_main = input.size() > kMostSideElements * rows || 2 * input.size() > largest;
    if (!is_main || is_solid(bytes, size_of(input.dtype()))) continue;
    has_content = true;
    is_new = is_first(sum) || is_new;
  }
  distinct_ += is_new;
  saw_repeat_ = saw_repeat_ || (has_content && !is_new);
  const bool differs = is_first(whole);
  return is_new ? Novelty::kNew : differs ? Novelty::kVariant : Novelty::kRepeat;
}

bool SampleCensus::is_first(std::uint64_t sum) {
  return seen_.size() < kMostRememberedChecksums ? seen_.insert(sum).second : !seen_.contains(sum);
}

}  // namespace kiln
