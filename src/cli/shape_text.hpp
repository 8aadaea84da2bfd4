// Shapes as a command line writes them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln::cli {

struct NamedShape {
  std::string name;  ///< Empty: by position.
  Ints shape;
};

/// Splits at the commas outside quotes, and drops the quotes.
std::vector<std::string> split_items(std::string_view text);
/// Reads "x:1x3x224x224,'y:0':1x4", which was given to `flag`.
std::vector<NamedShape> parse_shapes(std::string_view text, const std::string& flag);

}  // namespace kiln::cli
