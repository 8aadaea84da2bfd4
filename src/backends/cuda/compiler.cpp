#include "backends/cuda/compiler.hpp"

#include <dlfcn.h>
#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <vector>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "backends/cuda/driver.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

struct EmbeddedFile {
  std::string_view path, text;
};

constexpr EmbeddedFile kEmbeddedFiles[] = {
#include "embedded_kernels.inc"
};

void collect_includes(std::string_view text, std::vector<const EmbeddedFile*>& found) {
  constexpr std::string_view kDirective = "#include \"";
  for (auto at = text.find(kDirective); at != text.npos; at = text.find(kDirective, at)) {
    at += kDirective.size();
    const std::string_view path = text.substr(at, text.find('"', at) - at);
    for (const EmbeddedFile& file : kEmbeddedFiles) {
      if (file.path != path || std::find(found.begin(), found.end(), &file) != found.end()) continue;
      found.push_back(&file);
      collect_includes(file.text, found);
    }
  }
}

struct Nvrtc {
  CompilerInfo info;
  bool has_minimal_mode;
  int (*version)(int*, int*);
  int (*create)(Handle*, const char*, const char*, int, const char* const*, const char* const*);
  int (*destroy)(Handle*);
  int (*compile)(Handle, int, const char* const*);
  int (*log_size)(Handle, std::size_t*);
  int (*log)(Handle, char*);
  int (*cubin_size)(Handle, std::size_t*);
  int (*cubin)(Handle, char*);
};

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
  if (Dl_info self{}; dladdr(&kEmbeddedFiles, &self) && self.dli_fname) {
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
  for (const std::string& builtins : files_matching(parent_folder(path) + "/libnvrtc-builtins.so.*")) {
    dlopen(builtins.c_str(), RTLD_NOW);
  }
  return dlopen(path.c_str(), RTLD_NOW);
}

void* find_nvrtc(int newest) {
  if (const char* path = std::getenv("KILN_NVRTC")) return open_nvrtc_at(path);
  for (int major = newest; major >= 12; --major) {
    const std::string name = format("libnvrtc.so.{}", major);
    if (void* library = dlopen(name.c_str(), RTLD_NOW)) return library;
    for (const std::string& folder : nvrtc_folders()) {
      for (const std::string& path : files_matching(format("{}/{}", folder, name))) {
        if (void* library = open_nvrtc_at(path)) return library;
      }
    }
  }
  return nullptr;
}

Nvrtc open_nvrtc() {
  Nvrtc api{};
  // A driver cannot load the code of a later major version.
  const int newest = driver().problem.empty() ? driver().version / 1000 : 13;
  void* library = find_nvrtc(newest);
  const auto find = [&]<class F>(F& function, const char* symbol) {
    return (function = reinterpret_cast<F>(dlsym(library, symbol))) != nullptr;
  };
  if (library && find(api.version, "nvrtcVersion") && find(api.create, "nvrtcCreateProgram") &&
      find(api.destroy, "nvrtcDestroyProgram") && find(api.compile, "nvrtcCompileProgram") &&
      find(api.log_size, "nvrtcGetProgramLogSize") && find(api.log, "nvrtcGetProgramLog") &&
      find(api.cubin_size, "nvrtcGetCUBINSize") && find(api.cubin, "nvrtcGetCUBIN")) {
    int major = 0, minor = 0;
    api.version(&major, &minor);
    api.info.version = format("{}.{}", major, minor);
    api.has_minimal_mode = major * 100 + minor >= 1204;
  } else {
    api.info.problem = format(
        "NVRTC (libnvrtc.so.{}), which compiles GPU kernels, was not found; run 'pip install nvidia-cuda-nvrtc{}' or "
        "install the CUDA toolkit, or set KILN_NVRTC to its path",
        newest, newest == 12 ? "-cu12" : "");
  }
  return api;
}

const Nvrtc& nvrtc() {
  static const Nvrtc api = open_nvrtc();
  return api;
}

}  // namespace

const CompilerInfo& compiler_info() { return nvrtc().info; }

std::string compile(const KernelSource& source, const std::string& architecture) {
  const Nvrtc& api = nvrtc();
  if (!api.info.problem.empty()) fail("{}", api.info.problem);
  std::vector<const EmbeddedFile*> files;
  collect_includes(source.text, files);
  std::vector<const char*> texts, paths;
  for (const EmbeddedFile* file : files) {
    texts.push_back(file->text.data());
    paths.push_back(file->path.data());
  }
  Handle program = nullptr;
  if (api.create(&program, source.text.c_str(), "kernel.cu", static_cast<int>(files.size()), texts.data(),
                 paths.data())) {
    fail("NVRTC could not start on the kernel {}", source.entry);
  }
  const std::string target = "--gpu-architecture=" + architecture;
  std::vector<const char*> options = {target.c_str(), "-std=c++17", "-default-device"};
  // It shortens NVRTC's front end, which only one thread at a time can be in.
  if (api.has_minimal_mode) options.push_back("-minimal");
  const bool failed = api.compile(program, static_cast<int>(options.size()), options.data()) != 0;
  std::size_t size = 0;
  (failed ? api.log_size : api.cubin_size)(program, &size);
  std::string result(size, '\0');
  (failed ? api.log : api.cubin)(program, result.data());
  api.destroy(&program);
  if (failed) {
    fail("NVRTC {} could not compile the kernel {} for {}:\n{}\n{}", api.info.version, source.entry, architecture,
         result.c_str(), source.text);
  }
  return result;
}

std::string source_key(const KernelSource& source, const std::string& architecture) {
  std::vector<const EmbeddedFile*> files;
  collect_includes(source.text, files);
  std::string all = format("{} {}\n{}", architecture, source.entry, source.text);
  for (const EmbeddedFile* file : files) all += file->text;
  return hash_text(all);
}

std::string embedded_sources_key() {
  std::string all;
  for (const EmbeddedFile& file : kEmbeddedFiles) all += file.text;
  return hash_text(all);
}

std::string hash_text(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace kiln::cuda
