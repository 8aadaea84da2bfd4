#pragma once

#include <fnmatch.h>

#include <string>

namespace kiln {

/// Whether `name` is `pattern`, or matches it as a shell pattern in which `*` also crosses slashes.
inline bool matches_pattern(const std::string& pattern, const std::string& name) {
  return pattern == name || ::fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

}  // namespace kiln
