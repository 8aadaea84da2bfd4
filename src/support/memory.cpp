#include "support/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "support/format.hpp"

namespace kiln {

std::shared_ptr<void> allocate_host(std::size_t bytes) {
  // Huge pages make a large block several times quicker to touch for the first time, and spare the TLB afterwards.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const bool large = bytes >= kHugePage;
  void* block = nullptr;
  if (::posix_memalign(&block, large ? kHugePage : kBufferAlignment, std::max<std::size_t>(bytes, 1)) != 0) {
    fail("out of host memory: {} were needed", format_bytes(bytes));
  }
  if (large) ::madvise(block, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {block, std::free};
}

}  // namespace kiln
