#include "support/table.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln {

std::string format_table(TableRows rows) {
  std::vector<bool> right;
  for (std::size_t i = 0; !rows.empty() && i < rows[0].size(); ++i) {
    right.push_back(rows[0][i].starts_with('>'));
    if (right.back()) rows[0][i].erase(0, 1);
  }
  constexpr std::size_t kWidest = 64;  // One long name should not push every other row across the screen.
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(printable(row[i]).size(), kWidest));
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (widths[i] == 0) continue;
      const std::string cell = printable(row[i]);
      line += i < right.size() && right[i] ? format("{:>{}}  ", cell, widths[i]) : format("{:<{}}  ", cell, widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace kiln
