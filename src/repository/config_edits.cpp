#include "repository/config_edits.hpp"

#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln {
namespace {

struct ConfigField {
  std::string_view name;
  bool is_interface;  ///< It must match the engine. The others are a matter of taste.
};

constexpr ConfigField kConfigFields[] = {{"max_batch_size", true},    {"input", true},           {"output", true},
                                         {"dynamic_batching", false}, {"instance_group", false}, {"parameters", false}};

/// The lines of a top-level field, in a config that is laid out as an export lays it out.
std::string lines_of_field(std::string_view config, std::string_view name) {
  std::string lines;
  bool inside = false;
  for (const std::string_view line : lines_of(config)) {
    if (!line.empty() && line[0] != ' ' && line[0] != '}') inside = line.substr(0, line.find_first_of(" :{[")) == name;
    if (inside) lines.append(line).push_back('\n');
  }
  return lines;
}

/// Only at the start of a line, so never in a comment.
std::size_t find_lines(const std::string& text, const std::string& lines) { return ("\n" + text).find("\n" + lines); }

}  // namespace

std::string merge_config_edits(std::string edited, std::string_view earlier, std::string_view later) {
  if (edited == earlier || trimmed(edited).empty()) return std::string(later);
  std::erase(edited, '\r');
  if (!edited.ends_with('\n')) edited += '\n';
  for (const auto& [name, is_interface] : kConfigFields) {
    const std::string before = lines_of_field(earlier, name), after = lines_of_field(later, name);
    if (before == after) continue;
    if (const std::size_t at = before.empty() ? std::string::npos : find_lines(edited, before);
        at != std::string::npos) {
      edited.replace(at, before.size(), after);
    } else if (is_interface && find_lines(edited, after) == std::string::npos) {
      refuse(
          "this version needs another `{}`, and the file's is not the last export's. Move the file away, export again, "
          "and carry your edits over",
          name);
    } else if (!earlier.empty() && before.empty() && lines_of_field(edited, name).empty()) {
      edited += after;
    }
  }
  return edited;
}

}  // namespace kiln
