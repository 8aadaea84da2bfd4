#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "kiln/config.hpp"
#include "support/reporter.hpp"

namespace kiln::cuda {

/// Compiled code and tuning results, one file each, in the `timing_cache` folder. Safe from many threads and processes.
class DiskCache {
 public:
  explicit DiskCache(const Config& config);

  /// A damaged entry counts as missing.
  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& contents);
  /// After writes, brings the folder back within its limit, and warns if any of them failed.
  void finish(const Reporter& reporter);

 private:
  std::string folder_;
  std::atomic<bool> grew_ = false, write_failed_ = false;
};

}  // namespace kiln::cuda
