#include "backends/cuda/disk_cache.hpp"

#include "backends/cuda/compiler.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

DiskCache::DiskCache(const Config& config) : folder_(config.timing_cache.value_or(user_cache_folder())) {
  if (!folder_.empty()) folder_ += "/cuda";
}

// An entry is the hash of its contents, and then the contents.
std::optional<std::string> DiskCache::read(const std::string& key) const {
  constexpr std::size_t kHashSize = 32;
  const std::string path = format("{}/{}", folder_, key);
  if (folder_.empty() || !is_file(path)) return std::nullopt;
  try {
    const Bytes bytes = Bytes::map(path);
    const std::string_view text = bytes.text();
    if (text.size() < kHashSize || text.substr(0, kHashSize) != hash_text(text.substr(kHashSize))) return std::nullopt;
    return std::string(text.substr(kHashSize));
  } catch (const Error&) {
    return std::nullopt;
  }
}

void DiskCache::write(const std::string& key, const std::string& contents) {
  if (folder_.empty()) return;
  try {
    create_folders(folder_);
    write_file(format("{}/{}", folder_, key), hash_text(contents) + contents);
  } catch (const Error&) {
    write_failed_ = true;
  }
}

void DiskCache::report(const Reporter& reporter) {
  if (!write_failed_.exchange(false)) return;
  reporter.warn(format("cannot write to {}, so the next build will compile and tune again; set timing_cache", folder_));
}

}  // namespace kiln::cuda
