#pragma once

#include <functional>
#include <string_view>

namespace kiln {

enum class LogLevel { kDebug, kInfo, kWarning };

/// Receives the library's messages. Without one, warnings go to standard error.
using LogCallback = std::function<void(LogLevel level, std::string_view message)>;

/// Told of each step of a long job; `fraction` runs from 0 to 1 within a step. Throwing from it cancels the job.
using ProgressCallback = std::function<void(std::string_view step, double fraction)>;

}  // namespace kiln
