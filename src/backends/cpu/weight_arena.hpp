#pragma once

#include <cstddef>
#include <memory>

namespace kiln::cpu {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

/// Memory straight from the system, in huge pages where it offers them: far fewer page faults and TLB misses.
std::shared_ptr<std::byte> map_pages(std::size_t bytes);

/// Hands out packed weights' memory from one block, of huge pages but for its end.
class WeightArena {
 public:
  /// Announces a `take`, so that the block is no larger than it needs to be. Any more takes get blocks of their own.
  void expect(std::size_t bytes) { expected_ += padded(bytes); }
  std::shared_ptr<std::byte> take(std::size_t bytes);

 private:
  static std::size_t padded(std::size_t bytes) { return (bytes + 255) / 256 * 256; }

  std::shared_ptr<std::byte> block_;
  std::size_t used_ = 0, size_ = 0, expected_ = 0;
};

}  // namespace kiln::cpu
