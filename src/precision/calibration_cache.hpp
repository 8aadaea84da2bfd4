// TensorRT's calibration cache: a header line, then "name: hex" with the bits of each tensor's float step.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

namespace kiln {

/// Each tensor's largest magnitude, which is 127 steps.
using CachedRanges = std::map<std::string, double>;

struct CalibrationCache {
  CachedRanges ranges;
  /// Checksums of the weights and activation functions that the ranges were measured with. Empty in a cache from
  /// elsewhere.
  std::set<std::uint32_t> weights;
};

CalibrationCache parse_calibration_cache(std::string_view text);
std::string format_calibration_cache(const CalibrationCache& cache, std::string_view method);
/// Refuses if writing a cache to `path` would destroy a file of another kind.
void require_replaceable_cache(const std::string& path);

}  // namespace kiln
