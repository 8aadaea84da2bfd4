// Where resampling ops read. Other back ends may fill their tables from here, so that all agree on every tie.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "ir/ops.hpp"

namespace kiln::reference {

struct Tap {
  std::int64_t position;
  double weight;
};
using Taps = std::vector<Tap>;

/// The weight of a pixel at `distance`, for linear interpolation or for Keys' cubic with parameter `a`.
double filter_weight(Interpolation interpolation, double distance, double a);

/// Whether a Resize leaves an axis as it is.
bool keeps_axis(const op::Resize& op, int axis, std::int64_t in, std::int64_t out);

/// For each of the `out` positions on one axis, the input positions that it blends: one for Nearest, and none where
/// the result is the extrapolation value.
std::vector<Taps> resize_taps(const op::Resize& op, int axis, std::int64_t in, std::int64_t out);

struct GridTaps {
  std::array<Tap, 4> taps;
  std::size_t count = 0;

  std::span<const Tap> all() const { return {taps.data(), count}; }
};

/// The pixels of one axis that a grid coordinate blends. Padding with zeros, and a coordinate that is NaN, add none.
GridTaps grid_taps(const op::GridSample& op, double coordinate, std::int64_t pixels);

/// One side of a RoiAlign's box, cut into bins.
class BoxSide {
 public:
  /// Refuses a box that is absurdly large.
  BoxSide(const op::RoiAlign& op, double from, double to, std::int64_t bins, std::int64_t pixels);

  /// In each bin.
  std::int64_t samples() const { return samples_; }
  /// A sample off the image weighs nothing.
  std::array<Tap, 2> taps(std::int64_t bin, std::int64_t sample) const;

 private:
  double start_, bin_size_;
  std::int64_t samples_, pixels_;
};

}  // namespace kiln::reference
