// Zip archives, as much of them as NumPy and Python's zipfile write: stored or deflated members, with Zip64.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"

struct z_stream_s;

namespace kiln {

struct ZipMember {
  std::string name;
  Bytes stored;
  std::uint64_t size = 0;  ///< Once inflated.
  bool deflated = false;
  std::optional<std::uint32_t> crc;
};

std::vector<ZipMember> list_zip(const Bytes& archive);

/// The contents of one member, from front to back. Its checksum is verified when the last byte is read.
class ZipStream {
 public:
  explicit ZipStream(ZipMember member);
  std::uint64_t left() const { return member_.size - position_; }
  void read(void* into, std::size_t count);

 private:
  void inflate_into(unsigned char* into, std::size_t count);

  ZipMember member_;
  std::uint64_t position_ = 0, consumed_ = 0;
  unsigned long crc_ = 0;
  std::shared_ptr<z_stream_s> inflater_;
};

/// Writes an archive of stored members, which appears under `path` at `commit`.
class ZipWriter {
 public:
  explicit ZipWriter(const std::string& path) : file_(path) {}
  /// The member's contents are `parts`, joined.
  void add(std::string_view name, const std::vector<std::string_view>& parts);
  void commit();

 private:
  AtomicFile file_;
  std::string directory_;
  std::uint64_t offset_ = 0, count_ = 0;
};

}  // namespace kiln
