#pragma once

#include <cstddef>
#include <memory>

namespace kiln {

/// Every buffer that the library makes is aligned to this, on every device.
constexpr std::size_t kBufferAlignment = 256;

/// Not initialised, and never null. Says how much was needed if it fails.
std::shared_ptr<void> allocate_host(std::size_t bytes);

}  // namespace kiln
