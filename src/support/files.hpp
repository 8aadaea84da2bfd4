#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kiln/tensor.hpp"

namespace kiln {

/// Read-only bytes that keep their owner, a mapped file or a heap block, alive.
class Bytes {
 public:
  Bytes() = default;
  /// Maps a file. Refuses a missing or unreadable one by name.
  static Bytes map(const std::string& path);
  static Bytes copy(std::span<const std::byte> bytes);

  const std::byte* data() const { return data_.get(); }
  std::size_t size() const { return size_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data()), size_}; }
  /// Refuses a range that outruns these bytes.
  Bytes slice(std::size_t offset, std::size_t size) const;
  /// The bytes under `part`, which must lie inside `text()`.
  Bytes slice(std::string_view part) const;
  /// These bytes as a tensor, in place if they are aligned for it. Refuses a size that does not match.
  Tensor as_tensor(DType dtype, Ints shape) const;
  /// Gives a mapped file's pages back to the system; they are read again when touched.
  void release_pages() const;

 private:
  std::shared_ptr<const std::byte> data_;
  std::size_t size_ = 0;
  bool mapped_ = false;
};

/// A file that appears under its name only once it is whole.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  /// Without `commit`, leaves whatever was there before.
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit();

 private:
  std::string path_, temporary_;
  int descriptor_ = -1;
};

void write_file(const std::string& path, std::string_view contents);
bool is_file(const std::string& path);
bool is_folder(const std::string& path);
void create_folders(const std::string& path);
std::string parent_folder(const std::string& path);
/// `relative` below `folder`. Refuses one that leaves the folder by "..", an absolute path or a symbolic link.
std::string path_inside(const std::string& folder, const std::string& relative);
/// Where this user's tuning results and compiled kernels are kept; empty if the user has no home.
std::string user_cache_folder();

}  // namespace kiln
