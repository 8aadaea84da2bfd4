// TensorRT's calibration cache: a header line, then "name: hex" with the bits of each tensor's float step.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace kiln {

/// Each tensor's largest magnitude, which is 127 steps.
using CachedRanges = std::map<std::string, double>;

CachedRanges parse_calibration_cache(std::string_view text);
std::string format_calibration_cache(const CachedRanges& ranges, std::string_view method);

}  // namespace kiln
