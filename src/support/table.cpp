#include "support/table.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln {

std::string format_table(const TableRows& rows) {
  constexpr std::size_t kWidest = 64;  // One long name should not push every other row across the screen.
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], std::min(printable(row[i]).size(), kWidest));
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (widths[i] > 0) line += format("{:<{}}  ", printable(row[i]), widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace kiln
