// Files that are often taken for a model that we read, and are not one.
#pragma once

#include <optional>
#include <string>

#include "readers/reader.hpp"

namespace kiln {

/// What the file is and how to get one that we read, worded to follow "'path' is ". Empty if that cannot be told.
std::optional<std::string> describe_foreign_file(const ModelSource& source);

}  // namespace kiln
