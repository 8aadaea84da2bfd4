#include "kiln/info.hpp"

#include <unistd.h>

#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda.hpp"
#include "passes/device_passes.hpp"
#include "passes/passes.hpp"
#include "passes/reading_choices.hpp"
#include "readers/reader.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

Finding check_cache() {
  const std::string folder = user_cache_folder();
  if (folder.empty()) return {"cache", false, "no home folder, so every build tunes again; name one in `timing_cache`"};
  if (is_folder(folder) && ::access(folder.c_str(), W_OK) != 0) {
    return {"cache", false,
            format("{} is read-only, so new results are not kept; name another in `timing_cache`", folder)};
  }
  return {"cache", true, folder};
}

}  // namespace

std::string_view version() { return KILN_VERSION; }

std::vector<PassInfo> passes() {
  std::vector<PassInfo> infos;
  const auto add = [&](const auto& pass) { infos.push_back({std::string(pass.name), std::string(pass.description)}); };
  add(kCacheAppending);
  std::ranges::for_each(all_passes(), add);
  std::ranges::for_each(device_passes(), add);
  return infos;
}

std::vector<Finding> doctor() {
  const cuda::Availability cuda = cuda::probe(cuda::current_device());
  const bool runs = cuda.run_problem.empty();
  const bool compiles = cuda.compile_problem.empty();
  return {
      {"cpu", true, cpu::describe_machine()},
      {"gpu", runs, runs ? format("{}, driver {}", cuda.device, cuda.driver) : cuda.run_problem},
      {"nvrtc", compiles, compiles ? cuda.nvrtc : cuda.compile_problem},
      check_cache(),
  };
}

std::vector<SupportedOp> supported_ops() {
  std::vector<SupportedOp> ops;
  for (const Reader& reader : all_readers()) {
    for (std::string& op : reader.supported_ops()) ops.push_back({reader.format, std::move(op)});
  }
  return ops;
}

}  // namespace kiln
