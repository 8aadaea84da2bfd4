// For models that are several files.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace kiln::dataflow {

/// The files in `folder`, as sorted paths; none if it cannot be listed.
std::vector<std::string> files_in(const std::string& folder);
std::string file_name(const std::string& path);
/// The only one of `paths`, or an empty name if there is none. Refuses several as "it has several `what`: `advice`".
std::string only_one(const std::vector<std::string>& paths, std::string_view what, std::string_view advice);

/// Reads a parameter file from front to back, and refuses one that ends too early.
class ByteCursor {
 public:
  explicit ByteCursor(Bytes bytes) : bytes_(std::move(bytes)) {}

  bool at_end() const { return position_ == bytes_.size(); }
  Bytes take(std::uint64_t count);
  Tensor take_tensor(DType dtype, const Ints& shape);
  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

 private:
  Bytes bytes_;
  std::size_t position_ = 0;
};

}  // namespace kiln::dataflow
