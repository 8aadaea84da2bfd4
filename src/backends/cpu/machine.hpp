// What this processor and this process's limits allow.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cpu/simd/routines.hpp"

namespace kiln::cpu {

struct InstructionSet {
  std::string_view name;
  const Routines* routines = nullptr;
  bool vnni = false;
  /// Whether float additions run beside multiply-adds, on units of their own.
  bool spare_adders = false;
};

/// Those that this processor runs, the best last.
std::vector<InstructionSet> available_instruction_sets();
/// The best one that KILN_MAX_ISA allows. Refuses an unknown name there.
InstructionSet chosen_instruction_set();
std::string processor_name();

/// The cores that this process may use, by its affinity and its control groups' quotas.
int usable_cores();
/// The tightest quota, in cores, of the control group that `membership` (as in /proc/self/cgroup) names below
/// `mount`, and of its ancestors.
std::optional<int> quota_cores(const std::string& mount, const std::string& membership);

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
