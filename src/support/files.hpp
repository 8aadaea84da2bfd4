#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "kiln/tensor.hpp"
#include "support/job_files.hpp"

namespace kiln {

/// A regular file, open for reading. Files are never left mapped: another program may write into one at any time.
class InputFile {
 public:
  /// Refuses a missing or unreadable file by name.
  explicit InputFile(std::string path);

  const std::string& path() const { return path_; }
  int descriptor() const { return *descriptor_; }
  /// When it was opened.
  std::size_t size() const { return version_.size; }
  /// Refuses a range that outruns the file.
  void read(std::size_t offset, void* into, std::size_t count) const;
  /// At most `count` bytes from the start.
  std::string head(std::size_t count) const;
  /// Refuses a file that has been written since it was opened.
  void check_unchanged() const;

 private:
  std::string path_;
  std::shared_ptr<const int> descriptor_;
  FileVersion version_;
};

/// Read-only bytes that keep their owner alive.
class Bytes {
 public:
  Bytes() = default;
  Bytes(std::shared_ptr<const std::byte> data, std::size_t size) : data_(std::move(data)), size_(size) {}
  /// A copy of a whole file, which the running job may then not replace.
  static Bytes read(const std::string& path);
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

 private:
  std::shared_ptr<const std::byte> data_;
  std::size_t size_ = 0;
};

/// A file that appears under its name only once it is whole.
class AtomicFile {
 public:
  /// Refuses a file that the running job reads.
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  /// Without `commit`, leaves whatever was there before.
  ~AtomicFile();

  void write(std::string_view bytes);
  /// Moves to where the next bytes are written.
  void seek(std::size_t offset);
  void commit();

 private:
  std::string path_, temporary_;
  int descriptor_ = -1;
};

[[noreturn]] void refuse_changed_file(const std::string& path);
void write_file(const std::string& path, std::string_view contents);
bool is_file(const std::string& path);
bool is_folder(const std::string& path);
void create_folders(const std::string& path);
std::string parent_folder(const std::string& path);
/// `relative` below `folder`. Refuses one that leaves the folder by "..", an absolute path or a symbolic link.
std::string path_inside(const std::string& folder, const std::string& relative);
/// The same, below the folder of `file`. Hugging Face's cache links each file into one folder, "blobs", so a link may
/// also lead to that folder if `file` does.
std::string path_beside(const std::string& file, const std::string& relative);
/// Where this user's tuning results and compiled kernels are kept; empty if the user has no home.
std::string user_cache_folder();

}  // namespace kiln
