#pragma once

#include <string>
#include <utility>
#include <vector>

namespace kiln::cli {

/// Text in columns. Cells may hold names from a model, so their control characters are escaped.
class Table {
 public:
  Table() = default;
  /// A heading that starts with '>' aligns its column to the right.
  explicit Table(std::vector<std::string> headings);
  void add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }
  std::string text() const;

 private:
  std::vector<std::vector<std::string>> rows_;
  std::vector<bool> right_;
};

}  // namespace kiln::cli
