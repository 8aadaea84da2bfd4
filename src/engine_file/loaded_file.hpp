#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "support/files.hpp"

namespace kiln {

/// A private copy of an engine file, so that nothing that happens to the file can change an answer. Weights that are
/// packed need not stay in it: runs never read them, and `restore` brings them back for whoever does.
class LoadedFile {
 public:
  explicit LoadedFile(const std::string& path);

  const Bytes& bytes() const { return bytes_; }
  /// Gives up the memory of a tensor, if it lies in the file. Only while the engine is being loaded.
  void release(const Tensor& tensor);
  /// Refuses a file that has changed during the load.
  void finish_loading();
  /// Refuses if the file no longer holds what was released. Safe to call from many threads.
  void restore();

 private:
  std::optional<InputFile> file_;  ///< Stays open only if something was released.
  Bytes bytes_;
  std::atomic<bool> is_whole_ = true;
};

}  // namespace kiln
