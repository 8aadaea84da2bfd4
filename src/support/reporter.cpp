#include "support/reporter.hpp"

#include <cstdio>

#include "support/text.hpp"

namespace kiln {

void Reporter::debug(std::string_view message) const {
  if (log) log(LogLevel::kDebug, printable_lines(message));
}

void Reporter::info(std::string_view message) const {
  if (log) log(LogLevel::kInfo, printable_lines(message));
}

void Reporter::warn(std::string_view message) const {
  if (log) {
    log(LogLevel::kWarning, printable_lines(message));
  } else {
    std::fprintf(stderr, "tensorkiln: warning: %s\n", printable_lines(message).c_str());
  }
}

void Reporter::progress(std::string_view step, double fraction) const {
  if (on_progress) on_progress(printable_lines(step), fraction);
}

}  // namespace kiln
