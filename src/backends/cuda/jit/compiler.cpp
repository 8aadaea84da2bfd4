#include "backends/cuda/jit/compiler.hpp"

#include <algorithm>
#include <vector>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "backends/cuda/jit/nvrtc.hpp"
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

}  // namespace

std::string compile(const KernelSource& source, const DeviceProperties& device) {
  const Nvrtc& api = nvrtc_for(device.compile_target());
  if (!api.problem.empty()) fail("{}", api.problem);
  const std::string architecture = device.architecture();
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
  if (api.major * 100 + api.minor >= 1204) options.push_back("-minimal");
  const bool failed = api.compile(program, static_cast<int>(options.size()), options.data()) != 0;
  std::size_t size = 0;
  (failed ? api.log_size : api.cubin_size)(program, &size);
  std::string result(size, '\0');
  (failed ? api.log : api.cubin)(program, result.data());
  api.destroy(&program);
  if (failed) {
    fail("NVRTC {} could not compile the kernel {} for {}:\n{}\n{}", api.version(), source.entry, architecture,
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
