// Without VNNI, the byte multiply-add adds each pair of products in 16 bits, and saturates. It cannot if the pair's
// weights add up to no more than 128 either way. Few pairs break that rule, so their second weights are taken out of
// the panels and multiplied on their own, which is exact at full range and nearly as quick.
#pragma once

#include "backends/cpu/panels.hpp"

namespace kiln::cpu {

/// Whether so few pairs are too large that this beats widening to 16 bits. `weights` is [..., cols, taps * depth].
bool has_few_large_pairs(const TensorView& weights);

/// What was taken out of packed matrices of bytes.
class ExcessWeights {
 public:
  ExcessWeights() = default;
  ExcessWeights(const PanelLayout& layout, Index matrices, std::byte* packed);

  /// From one panel on, counted over all the matrices.
  Excess from(Index panel, const Index* word_offsets) const {
    return {starts_.data() + 2 * panel, words_.data(), vectors_.data(), word_offsets, window_ > 1};
  }
  std::size_t bytes() const { return vectors_.size(); }

 private:
  /// From one vector of columns, in which these `words` have large pairs.
  void take_out(std::int8_t* columns, std::span<const std::int32_t> words, Index tap_words);

  Index lanes_ = 0;
  Index window_ = 1;  ///< The words among which each lane of an entry picks its own.
  std::vector<std::int32_t> starts_, words_;
  std::vector<std::int8_t> vectors_;
};

}  // namespace kiln::cpu
