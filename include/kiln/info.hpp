// What this library can do, and what it finds on this machine.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

std::string_view version();

struct PassInfo {
  std::string name, description;
};

/// The names that `disable_passes` takes.
std::vector<PassInfo> passes();

struct Finding {
  std::string topic;
  bool ok = true;
  std::string detail;  ///< What was found; or what is missing, and how to get it.
};

std::vector<Finding> doctor();

struct SupportedOp {
  std::string format, op;
};

std::vector<SupportedOp> supported_ops();

}  // namespace kiln
