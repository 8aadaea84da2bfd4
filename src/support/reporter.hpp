#pragma once

#include <string_view>

#include "kiln/log.hpp"

namespace kiln {

/// Where a job's messages and progress go.
struct Reporter {
  LogCallback log;
  ProgressCallback on_progress;

  void debug(std::string_view message) const;
  void info(std::string_view message) const;
  void warn(std::string_view message) const;
  /// Throws whatever the callback throws, which is how a job is cancelled: call it at least once a second.
  void progress(std::string_view step, double fraction) const;
};

}  // namespace kiln
