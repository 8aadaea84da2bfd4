// Zip archives, through minizip.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"

namespace kiln {

struct ZipMember {
  std::string name;
  std::uint64_t size = 0;  ///< Once inflated.
  /// Gives the next `count` bytes. The checksum is verified when the last is read.
  std::function<void(void* into, std::size_t count)> read;
};

/// The members can be read in any order, or in turns.
std::vector<ZipMember> list_zip(const InputFile& file);

/// Writes an archive of stored members, which appears under `path` at `commit`.
class ZipWriter {
 public:
  explicit ZipWriter(const std::string& path);
  ~ZipWriter();
  /// The member's contents are `parts`, joined.
  void add(const std::string& name, const std::vector<std::string_view>& parts);
  void commit();

 private:
  struct Archive;
  std::unique_ptr<Archive> archive_;
};

}  // namespace kiln
