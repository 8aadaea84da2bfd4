#include "backends/cuda/jit/disk_cache.hpp"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <vector>

#include "backends/cuda/jit/compiler.hpp"
#include "support/files.hpp"
#include "support/folders.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kHashSize = 32;
constexpr std::uintmax_t kMostCacheBytes = 512 << 20, kMostEntryBytes = 64 << 20, kDiskBlockBytes = 4096;

// Only what begins with a hash is the cache's to delete.
void delete_least_used(const std::string& folder) {
  struct Entry {
    fs::file_time_type used;
    std::uintmax_t bytes;
    std::string path;
  };
  std::vector<Entry> entries;
  std::uintmax_t total = 0;
  for (const std::string& name : list_folder(folder)) {
    if (name.find_first_not_of("0123456789abcdef") != kHashSize) continue;
    const std::string path = format("{}/{}", folder, name);
    std::error_code no_time, no_size;
    const Entry entry{fs::last_write_time(path, no_time), fs::file_size(path, no_size) + kDiskBlockBytes, path};
    if (!no_time && !no_size) total += entries.emplace_back(entry).bytes;
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (auto entry = entries.begin(); total > kMostCacheBytes; total -= entry->bytes, ++entry) {
    std::error_code ignored;
    fs::remove(entry->path, ignored);
  }
}

}  // namespace

DiskCache::DiskCache(const Config& config) : folder_(config.timing_cache.value_or(user_cache_folder())) {
  if (!folder_.empty()) folder_ += "/cuda";
}

// An entry is the hash of its contents, and then the contents.
std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string path = format("{}/{}", folder_, key);
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error || size < kHashSize || size > kMostEntryBytes) return std::nullopt;
  std::string hash(kHashSize, 0), contents(size - kHashSize, 0);
  std::ifstream file(path, std::ios::binary);
  file.read(hash.data(), std::ssize(hash)).read(contents.data(), std::ssize(contents));
  if (!file || hash != hash_text(contents)) return std::nullopt;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return contents;
}

void DiskCache::write(const std::string& key, const std::string& contents) {
  if (folder_.empty()) return;
  try {
    create_folders(folder_);
    write_file(format("{}/{}", folder_, key), hash_text(contents) + contents);
    grew_ = true;
  } catch (const Error&) {
    write_failed_ = true;
  }
}

void DiskCache::finish(const Reporter& reporter) {
  if (grew_.exchange(false)) delete_least_used(folder_);
  if (!write_failed_.exchange(false)) return;
  reporter.warn(format("cannot write to {}, so the next build will compile and tune again; set timing_cache", folder_));
}

}  // namespace kiln::cuda
