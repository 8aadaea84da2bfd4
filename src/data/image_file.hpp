#pragma once

#include <string>

#include "kiln/tensor.hpp"

namespace kiln {

constexpr int kFineLevels = 257;  ///< Steps of a 16-bit image for each of an 8-bit one: 65535 / 255.

/// As `read_image`, but a 16-bit PNG comes as uint16.
Tensor read_image_levels(const std::string& path);

}  // namespace kiln
