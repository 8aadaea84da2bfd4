#pragma once

#include <string>
#include <vector>

namespace kiln {

using TableRows = std::vector<std::vector<std::string>>;

/// Lines of aligned columns, with every cell made printable.
std::string format_table(const TableRows& rows);

}  // namespace kiln
