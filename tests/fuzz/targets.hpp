// What the fuzzers feed, and what replays their findings.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::fuzz {

/// An input holds the contents of several files, such as a graph and its weights, with this between them.
inline constexpr std::string_view kNextPart = "\n--next part--\n";

using Parts = std::vector<std::string>;

Parts split_parts(std::string_view input);

struct Target {
  std::string_view name;
  /// May write files in the empty `folder`. Anything but an answer or a kiln::Error is a fault.
  void (*run)(const Parts& parts, const std::string& folder);
};

std::span<const Target> all_targets();
const Target& find_target(std::string_view name);
/// Gives `input` to a target. Returns the message with which it was refused, or nothing.
std::string feed(const Target& target, std::string_view input);

}  // namespace kiln::fuzz
