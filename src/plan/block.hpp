#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/backend.hpp"
#include "support/memory.hpp"

namespace kiln {

constexpr std::size_t aligned_size(std::size_t bytes) {
  return (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
}

inline bool is_aligned(const void* address, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(address) % alignment == 0;
}

/// Memory that only grows, so that a size seen before allocates nothing. Growing loses its contents.
class Block {
 public:
  /// On the host if `backend` is null.
  std::byte* reserve(std::size_t bytes, const Backend* backend) {
    if (!memory_ || bytes > capacity_) {
      memory_.reset();
      const std::size_t capacity = aligned_size(bytes + 1);
      memory_ = backend ? backend->allocate(capacity) : allocate_host(capacity);
      capacity_ = capacity;
    }
    return data();
  }

  const std::shared_ptr<void>& memory() const { return memory_; }
  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  std::size_t capacity() const { return memory_ ? capacity_ : 0; }

 private:
  std::shared_ptr<void> memory_;
  std::size_t capacity_ = 0;
};

}  // namespace kiln
