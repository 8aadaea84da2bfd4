// libFuzzer's entry points. KILN_FUZZ names the target.
#include <cstdint>
#include <cstdlib>
#include <new>

#include "fuzz/driver/mutation.hpp"
#include "fuzz/targets.hpp"

using namespace kiln::fuzz;

// An allocation past 64 MB fails, as on a small machine, and must then become an error.
extern "C" const char* __asan_default_options() {  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
  return "allocator_may_return_null=1 max_allocation_size_mb=64 alloc_dealloc_mismatch=0";
}

// AddressSanitizer's own ends the process when memory runs out, where the real one throws.
void* operator new(std::size_t bytes) {  // NOLINT(misc-new-delete-overloads)
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const char* name = std::getenv("KILN_FUZZ");
  feed(find_target(name != nullptr ? name : ""), {data, size});
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t capacity, unsigned seed) {
  std::minstd_rand random(seed);
  Parts parts = split_parts({data, size});
  mutate(parts[random() % 2 == 0 ? 0 : random() % parts.size()], random);
  std::string input = parts[0];
  for (const std::string& part : std::span(parts).subspan(1)) input.append(kNextPart).append(part);
  return input.copy(data, capacity);
}
