#include "support/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "support/format.hpp"

namespace kiln {
namespace {

/// Calls no `new` of the library's, which would come back here.
[[noreturn]] void fail_for_memory(std::size_t bytes) {
  char message[64];
  std::snprintf(message, sizeof message, "out of host memory: %s more is needed", format_bytes(bytes).c_str());
  throw Error(message);
}

}  // namespace

std::shared_ptr<void> allocate_host(std::size_t bytes) {
  // Huge pages make a large block several times quicker to touch for the first time, and spare the TLB afterwards.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const bool large = bytes >= kHugePage;
  void* block = nullptr;
  if (::posix_memalign(&block, large ? kHugePage : kBufferAlignment, std::max<std::size_t>(bytes, 1)) != 0) {
    fail_for_memory(bytes);
  }
  if (large) ::madvise(block, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {block, std::free};
}

}  // namespace kiln

// The linker sends the library's own calls of `operator new`, and no one else's, through here: std::bad_alloc is no
// kiln::Error, and does not say how much was needed.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void* __real__Znwm(std::size_t bytes);
extern "C" [[gnu::visibility("hidden")]] void* __wrap__Znwm(std::size_t bytes) {
  try {
    return __real__Znwm(bytes);
  } catch (const std::bad_alloc&) {
    kiln::fail_for_memory(bytes);
  }
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
