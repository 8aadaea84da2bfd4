#include "backends/cpu/excess.hpp"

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

ExcessWeights::ExcessWeights(const PanelLayout& layout, Index matrices, std::byte* packed) : starts_{0} {
  const Index size = 4 * layout.routines->lanes, panels = layout.panels(), words = layout.words();
  std::vector<std::int32_t> found(static_cast<std::size_t>(words));
  for (Index half = 0; half < 2 * panels * matrices; ++half) {
    auto* first = reinterpret_cast<std::int8_t*>(packed + half / 2 / panels * layout.matrix_bytes() +
                                                 half / 2 % panels * layout.panel_bytes() + half % 2 * size);
    const Index count = layout.routines->find_large_pairs(first, words, found.data());
    for (const std::int32_t word : std::span(found).first(static_cast<std::size_t>(count))) {
      std::int8_t* kept = first + 2 * size * word;
      std::int8_t* taken = &*vectors_.insert(vectors_.end(), static_cast<std::size_t>(size), 0);
      for (Index i = 0; i < size; i += 2) {
        if (can_saturate(kept[i], kept[i + 1])) std::swap(kept[i + 1], taken[i + 1]);
      }
      words_.push_back(word);
    }
    starts_.push_back(static_cast<std::int32_t>(words_.size()));
  }
}

}  // namespace kiln::cpu
