#include "support/reporter.hpp"

#include <cstdio>

#include "support/format.hpp"

namespace kiln {

void Reporter::debug(std::string_view message) const {
  if (log) log(LogLevel::kDebug, message);
}

void Reporter::info(std::string_view message) const {
  if (log) log(LogLevel::kInfo, message);
}

void Reporter::warn(std::string_view message) const {
  if (log) {
    log(LogLevel::kWarning, message);
  } else {
    std::fprintf(stderr, "tensorkiln: warning: %s\n", printable(message).c_str());
  }
}

void Reporter::progress(std::string_view step, double fraction) const {
  if (on_progress) on_progress(step, fraction);
}

}  // namespace kiln
