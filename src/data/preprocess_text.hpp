#pragma once

#include <string_view>

#include "kiln/data.hpp"

namespace kiln {

/// As `Preprocess::parse`, for a JSON object whose keys have been sorted.
Preprocess preprocess_in_any_order(std::string_view text);

}  // namespace kiln
