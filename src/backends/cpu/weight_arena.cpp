#include "backends/cpu/weight_arena.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cpu {

std::shared_ptr<std::byte> map_pages(std::size_t bytes) {
  const std::size_t size = bytes + kHugePage;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("out of host memory: {} more is needed", format_bytes(bytes));
  std::byte* aligned = static_cast<std::byte*>(start) + -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
  madvise(aligned, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {aligned, [start, size](std::byte*) { munmap(start, size); }};
}

std::shared_ptr<std::byte> WeightArena::take(std::size_t bytes) {
  bytes = padded(bytes);
  if (!block_ || used_ + bytes > size_) {
    size_ = std::max(bytes, expected_);
    block_ = map_pages(size_);
    used_ = 0;
  }
  used_ += bytes;
  expected_ -= std::min(expected_, bytes);
  return {block_, block_.get() + used_ - bytes};
}

}  // namespace kiln::cpu
