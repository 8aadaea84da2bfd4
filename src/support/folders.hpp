#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

/// The names in a folder, sorted; none if it cannot be read.
std::vector<std::string> list_folder(const std::string& folder);
/// The number that a version's folder is named by, such as 123 for "00000123".
std::optional<std::int64_t> version_number(const std::string& name);

}  // namespace kiln
