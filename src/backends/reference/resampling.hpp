// Where resampling ops read. Other back ends may fill their tables from here, so that all agree on every tie.
#pragma once

#include <cstdint>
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

}  // namespace kiln::reference
