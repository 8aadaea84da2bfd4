#include "backends/cuda/jit/nvrtc.hpp"

#include <dlfcn.h>
#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

constexpr int kOldestNvrtc = 12, kNewestNvrtc = 13;

std::vector<std::string> files_matching(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

// Folders that the dynamic loader does not search: NVIDIA's wheels, beside this library's package, and toolkits.
std::vector<std::string> nvrtc_folders() {
  std::vector<std::string> folders;
  if (Dl_info self{}; dladdr(&kOldestNvrtc, &self) && self.dli_fname) {
    for (const char* up : {"/..", "/../.."}) folders.push_back(parent_folder(self.dli_fname) + up + "/nvidia/*/lib");
  }
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const char* root = std::getenv(variable)) {
      folders.push_back(format("{}/lib/python3*/site-packages/nvidia/*/lib", root));
      folders.push_back(format("{}/lib", root));
    }
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* root = std::getenv(variable)) folders.push_back(format("{}/lib64", root));
  }
  folders.emplace_back("/usr/local/cuda*/lib64");
  folders.emplace_back("/opt/cuda/lib64");
  return folders;
}

void* open_nvrtc_at(const std::string& path) {
  // NVRTC opens its builtins by name, which finds them in such a folder only if they are already loaded.
  if (path.find('/') != std::string::npos) {
    for (const std::string& builtins : files_matching(parent_folder(path) + "/libnvrtc-builtins.so.*")) {
      dlopen(builtins.c_str(), RTLD_NOW);
    }
  }
  return dlopen(path.c_str(), RTLD_NOW);
}

/// The newest major versions first.
std::vector<std::string> nvrtc_candidates(int newest) {
  if (const char* path = std::getenv("KILN_NVRTC")) return {path};
  std::vector<std::string> paths;
  for (int major = newest; major >= kOldestNvrtc; --major) {
    const std::string name = paths.emplace_back(format("libnvrtc.so.{}", major));
    for (const std::string& folder : nvrtc_folders()) {
      std::ranges::move(files_matching(format("{}/{}", folder, name)), std::back_inserter(paths));
    }
  }
  return paths;
}

/// Has no `major` if the library is not there.
Nvrtc examine_nvrtc(const std::string& path, int capability, int newest) {
  Nvrtc api;
  void* library = open_nvrtc_at(path);
  const auto find = [&]<class F>(F& function, const char* symbol) {
    return (function = reinterpret_cast<F>(dlsym(library, symbol))) != nullptr;
  };
  int (*version)(int*, int*) = nullptr;
  int (*count_targets)(int*) = nullptr;
  int (*list_targets)(int*) = nullptr;
  if (!(library && find(version, "nvrtcVersion") && find(count_targets, "nvrtcGetNumSupportedArchs") &&
        find(list_targets, "nvrtcGetSupportedArchs") && find(api.create, "nvrtcCreateProgram") &&
        find(api.destroy, "nvrtcDestroyProgram") && find(api.compile, "nvrtcCompileProgram") &&
        find(api.log_size, "nvrtcGetProgramLogSize") && find(api.log, "nvrtcGetProgramLog") &&
        find(api.cubin_size, "nvrtcGetCUBINSize") && find(api.cubin, "nvrtcGetCUBIN"))) {
    return api;
  }
  version(&api.major, &api.minor);
  int count = 0;
  count_targets(&count);
  std::vector<int> targets(static_cast<std::size_t>(count));
  list_targets(targets.data());
  if (api.major > newest && driver().problem.empty()) {
    api.problem = format("NVRTC {} ({}) is too new for the driver", api.version(), path);
  } else if (capability != 0 && std::ranges::count(targets, capability) == 0) {
    api.problem = format("NVRTC {} ({}) cannot compile for sm_{}", api.version(), path, capability);
  }
  return api;
}

Nvrtc choose_nvrtc(int capability) {
  // A driver cannot load the code of a later major version.
  const int newest = driver().problem.empty() ? driver().version / 1000 : kNewestNvrtc;
  std::vector<std::string> problems;
  for (const std::string& path : nvrtc_candidates(newest)) {
    Nvrtc api = examine_nvrtc(path, capability, newest);
    if (api.major == 0) continue;
    if (api.problem.empty()) return api;
    problems.push_back(api.problem);
  }
  if (problems.empty())
    problems = {format("NVRTC (libnvrtc.so.{}), which compiles GPU kernels, was not found", newest)};
  return {
      format("{}; run 'pip install --upgrade nvidia-cuda-nvrtc{}' or install the CUDA toolkit, or set KILN_NVRTC to "
             "its path",
             join(problems, "; "), newest == 12 ? "-cu12" : "")};
}

}  // namespace

std::string Nvrtc::version() const { return format("{}.{}", major, minor); }

const Nvrtc& nvrtc_for(int capability) {
  static std::mutex mutex;
  static std::map<int, Nvrtc> chosen;
  const std::lock_guard lock(mutex);
  if (!chosen.contains(capability)) chosen[capability] = choose_nvrtc(capability);
  return chosen[capability];
}

}  // namespace kiln::cuda
