#pragma once

#include <cstdint>
#include <string_view>

namespace kiln::tensorflow {

/// CRC-32C, masked as TensorFlow stores it.
std::uint32_t masked_crc32c(std::string_view bytes);

}  // namespace kiln::tensorflow
