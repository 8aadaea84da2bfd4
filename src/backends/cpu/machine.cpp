#include "backends/cpu/machine.hpp"

#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "support/format.hpp"
#include "support/numeric.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace kiln::cpu {
namespace {

/// Empty if it cannot be read. Files in /proc and /sys have no size, so they are read as streams.
std::string read_small_file(const std::string& path) {
  std::string text(4096, '\0');
  std::FILE* file = std::fopen(path.c_str(), "re");
  text.resize(file != nullptr ? std::fread(text.data(), 1, text.size(), file) : 0);
  if (file != nullptr) std::fclose(file);
  return text;
}

/// Reads version 2's one file or version 1's two. No limit shows as "max" or as -1.
std::optional<int> folder_quota(const std::string& folder) {
  const std::string text = read_small_file(folder + "/cpu.max") + read_small_file(folder + "/cpu.cfs_quota_us") + " " +
                           read_small_file(folder + "/cpu.cfs_period_us");
  long long quota = 0, period = 0;
  if (std::sscanf(text.c_str(), "%lld %lld", &quota, &period) != 2 || quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(quota, period), CPU_SETSIZE));
}

#ifdef __x86_64__
constexpr unsigned kZen3 = 0x19, kZen5 = 0x1a;

/// 0 for another maker's processor.
unsigned amd_family() {
  unsigned signature = 0, unused = 0;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  return __builtin_cpu_is("amd") ? (signature >> 8 & 0xf) + (signature >> 20 & 0xff) : 0;
}

bool has_tiles() {
  constexpr unsigned kTilesBytesAndBFloats = 3U << 24 | 1U << 22;
  unsigned unused = 0, features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesBytesAndBFloats) == kTilesBytesAndBFloats;
}

/// Linux faults a use of the tiles unless the process has asked for them, since they make signal frames larger.
bool is_granted_tiles() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
bool is_granted_tiles() { return false; }
#endif

}  // namespace

std::vector<std::string> instruction_set_names() {
#ifdef __aarch64__
  return {"portable", "neon", "neon_dot"};
#else
  return {"portable", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "avx512_amx"};
#endif
}

std::vector<InstructionSet> available_instruction_sets() {
  std::vector<InstructionSet> sets = {{"portable", &portable_routines}};
#if defined(__aarch64__)
  sets[0].name = "neon";
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) {
    sets.push_back({.name = "neon_dot", .routines = &portable_routines, .sdot = true});
  }
#elif defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &avx2_routines});
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & 1U << 4) != 0) {
    sets.push_back({"avx2_vnni", &avx2_routines, true});
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512_routines});
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back({"avx512_vnni", &avx512_routines, true});
    if (sets.back().vnni && __builtin_cpu_supports("avx512bf16")) {
      sets.push_back({.name = "avx512_bf16", .routines = &avx512_routines, .vnni = true, .bfloat_dots = true});
    }
    if (sets.back().bfloat_dots && has_tiles()) {
      sets.push_back(
          {.name = "avx512_amx", .routines = &avx512_routines, .vnni = true, .amx = true, .bfloat_dots = true});
    }
  }
  const unsigned family = amd_family();
  for (InstructionSet& set : sets) {
    set.spare_adders = set.routines != &portable_routines && family >= kZen3;
    set.wide_units = set.routines == &avx512_routines && family >= kZen5;
  }
#endif
  return sets;
}

InstructionSet chosen_instruction_set() {
  std::vector<InstructionSet> sets = available_instruction_sets();
  const char* cap = std::getenv("KILN_MAX_ISA");
  const std::vector<std::string> names = instruction_set_names();
  const bool is_capped = cap != nullptr && *cap != '\0';
  const auto limit = std::find(names.begin(), names.end(), is_capped ? lowercase(cap) : names.back());
  if (limit == names.end()) refuse("KILN_MAX_ISA is '{}', but must be one of {}", printable(cap), join(names));
  while (sets.size() > 1 && std::find(names.begin(), names.end(), sets.back().name) > limit) sets.pop_back();
  if (sets.back().amx && !is_granted_tiles()) sets.pop_back();
  return sets.back();
}

std::string processor_name() {
#if defined(__aarch64__)
  // Arm's cores have no name to read, only their maker's and their design's numbers.
  const std::string text = read_small_file("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1");
  if (const unsigned long long id = std::strtoull(text.c_str(), nullptr, 16); id != 0) {
    return format("Arm CPU (implementer {:#x}, part {:#x})", id >> 24 & 0xff, id >> 4 & 0xfff);
  }
#elif defined(__x86_64__)
  unsigned words[13] = {};
  for (unsigned* part = words; part < words + 12; part += 4) {
    __get_cpuid(0x80000002 + static_cast<unsigned>(part - words) / 4, part, part + 1, part + 2, part + 3);
  }
  std::string name = reinterpret_cast<const char*>(words);
  name.erase(name.find_last_not_of(' ') + 1);
  if (!name.empty()) return name.substr(name.find_first_not_of(' '));
#endif
  return "CPU";
}

std::optional<int> quota_cores(const std::string& mount, const std::string& membership) {
  std::optional<int> tightest;
  for (std::size_t start = 0, end = 0; start < membership.size(); start = end + 1) {
    end = std::min(membership.find('\n', start), membership.size());
    // "id:controllers:path"; version 2 has no controllers.
    const std::string line = membership.substr(start, end - start);
    const std::size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    for (std::string path = line.substr(second + 1) + "/"; path.find('/') != std::string::npos;) {
      path.erase(path.rfind('/'));
      const std::optional<int> cores = folder_quota(format("{}/{}{}", mount, controllers, path));
      if (cores) tightest = std::min(*cores, tightest.value_or(*cores));
    }
  }
  return tightest;
}

int usable_cores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  const std::optional<int> quota = quota_cores("/sys/fs/cgroup", read_small_file("/proc/self/cgroup"));
  return std::max(1, std::min(cores, quota.value_or(cores)));
}

}  // namespace kiln::cpu
