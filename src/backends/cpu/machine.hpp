// What this processor and this process's limits allow.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cpu/simd/routines.hpp"

namespace kiln::cpu {

struct InstructionSet {
  std::string_view name;
  const Routines* routines = nullptr;
  bool vnni = false, amx = false;
  /// Whether float additions run beside multiply-adds, on units of their own.
  bool spare_adders = false;
  /// Whether such units take a 512-bit vector whole, rather than in two turns.
  bool wide_units = false;
  /// Arm's dot products of signed bytes.
  bool sdot = false;
  /// AVX-512's dot products of BF16.
  bool bfloat_dots = false;

  bool has_byte_dots() const { return vnni || sdot; }
};

/// What KILN_MAX_ISA takes, the best last.
std::vector<std::string> instruction_set_names();
/// Those that this processor runs, the best last.
std::vector<InstructionSet> available_instruction_sets();
/// The best one that KILN_MAX_ISA and the system allow. Refuses an unknown name there.
InstructionSet chosen_instruction_set();
std::string processor_name();

/// The cores that this process may use, by its affinity and its control groups' quotas.
int usable_cores();
/// The tightest quota, in cores, of the control group that `membership` (as in /proc/self/cgroup) names below
/// `mount`, and of its ancestors.
std::optional<int> quota_cores(const std::string& mount, const std::string& membership);

}  // namespace kiln::cpu
