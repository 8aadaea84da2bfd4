#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <span>
#include <string>

namespace kiln {

/// Whether `name` is `pattern`, or matches it as a shell pattern in which `*` also crosses slashes.
inline bool matches_pattern(const std::string& pattern, const std::string& name) {
  return pattern == name || ::fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

/// Whether one of `patterns` matches a node's name, or is its op's type.
inline bool names_node(std::span<const std::string> patterns, const std::string& name, const std::string& op) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& each) { return matches_pattern(each, name) || each == op; });
}

}  // namespace kiln
