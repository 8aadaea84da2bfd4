// A transposed convolution as plain ones. Output positions that are a stride apart use the same taps, so a Conv can
// compute each such phase of the stride as channels of its own, which are then interleaved.
#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace kiln::cpu {

class Phases {
 public:
  static bool suit(const Node& transposed);
  explicit Phases(const Node& transposed);

  /// -> [N, position, phase, position, phase..., group, O / groups]
  Value convolve(Builder& b, Value x, Value weights) const;
  /// From that to the ConvTranspose's shape.
  Value interleave(Builder& b, Value phases) const;

 private:
  /// Neighbouring phases on one axis that have as many taps. To fill the shorter ones up with zeros would be simpler,
  /// but would carry a NaN to positions that do not read it.
  struct Run {
    std::int64_t first, count, taps;
  };

  std::int64_t stride(std::size_t axis) const { return op_.window.strides[axis]; }
  /// The phases of these runs on the first axes, and all phases of the others: [N, position..., group, phase..., O].
  Value convolve_runs(Builder& b, Value x, Value split_weights, const std::vector<Run>& runs) const;
  Value filters_of(Builder& b, Value split_weights, const std::vector<Run>& runs) const;

  const op::ConvTranspose& op_;
  Shape result_;
  Ints kernel_;
  Shape skipped_;  ///< By axis, the first positions, which the padding would crop anyway.
};

}  // namespace kiln::cpu
