#pragma once

#include "kiln/config.hpp"

namespace kiln::cli {

/// Sends messages from level `least` up to standard error, and with them progress: a bar on a terminal, else lines.
void report_to_console(Config& config, LogLevel least);
/// Removes the bar, before anything else is printed.
void erase_progress();

/// Removes the bar when a job ends, however it ends.
struct ProgressScope {
  ~ProgressScope() { erase_progress(); }
};

}  // namespace kiln::cli
