#include "backends/cpu/excess.hpp"

#include <algorithm>
#include <utility>

namespace kiln::cpu {
namespace {

bool can_saturate(std::int8_t first, std::int8_t second) { return first + second > 128 || first + second < -128; }

}  // namespace

bool has_few_large_pairs(const TensorView& weights) {
  constexpr Index kSamples = 4096;
  const Index cols = weights.shape.end()[-2], pairs = weights.shape.back() / 2, step = weights.strides.back();
  if (weights.size() == 0 || pairs == 0) return false;
  Index large = 0;
  for (Index i = 0; i < kSamples; ++i) {
    const std::int8_t* pair =
        weights.as<std::int8_t>() + i * cols / kSamples * weights.strides.end()[-2] + 2 * (i % pairs) * step;
    large += can_saturate(pair[0], pair[step]) ? 1 : 0;
  }
  // One such pair costs a whole vector's multiply-add, and widening costs a third more throughout.
  return 40 * large < kSamples;
}

ExcessWeights::ExcessWeights(const PanelLayout& layout, Index matrices, std::byte* packed)
    : lanes_(layout.routines->lanes),
      // By instruction count, a shuffle saves little with fewer lanes.
      window_(lanes_ == kMaxLanes && layout.tap_words() >= lanes_ ? lanes_ : 1),
      starts_{0} {
  const Index panels = layout.panels(), words = layout.words();
  std::vector<std::int32_t> found(static_cast<std::size_t>(words));
  for (Index half = 0; half < 2 * panels * matrices; ++half) {
    auto* columns = reinterpret_cast<std::int8_t*>(packed + half / 2 / panels * layout.matrix_bytes() +
                                                   half / 2 % panels * layout.panel_bytes() + half % 2 * 4 * lanes_);
    const Index count = layout.routines->find_large_pairs(columns, words, found.data());
    take_out(columns, std::span(found).first(static_cast<std::size_t>(count)), layout.tap_words());
    starts_.push_back(static_cast<std::int32_t>(words_.size()));
  }
}

void ExcessWeights::take_out(std::int8_t* columns, std::span<const std::int32_t> words, Index tap_words) {
  // Entries from `open` on have windows that reach the word in hand; each lane fills them in order.
  Index open = std::ssize(words_), next_free[kMaxLanes] = {};
  for (const Index word : words) {
    while (open < std::ssize(words_) && words_[open] + window_ <= word) ++open;
    for (Index lane = 0; lane < lanes_; ++lane) {
      std::int8_t* kept = columns + 4 * (2 * lanes_ * word + lane);
      if (!can_saturate(kept[0], kept[1]) && !can_saturate(kept[2], kept[3])) continue;
      const Index entry = std::max(open, next_free[lane]);
      next_free[lane] = entry + 1;
      if (entry == std::ssize(words_)) {
        // A window keeps within its tap, since the next tap may lie anywhere.
        words_.push_back(static_cast<std::int32_t>(std::min(word, (word / tap_words + 1) * tap_words - window_)));
        vectors_.resize(vectors_.size() + static_cast<std::size_t>(4 * lanes_));
      }
      std::int8_t* taken = vectors_.data() + 4 * (lanes_ * entry + lane);
      taken[0] = static_cast<std::int8_t>(word - words_[entry]);
      for (const int pair : {0, 2}) {
        if (can_saturate(kept[pair], kept[pair + 1])) std::swap(kept[pair + 1], taken[pair + 1]);
      }
    }
  }
}

}  // namespace kiln::cpu
