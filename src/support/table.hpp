#pragma once

#include <string>
#include <vector>

namespace kiln {

using TableRows = std::vector<std::vector<std::string>>;

/// Lines of aligned columns, with every cell made printable. A heading that starts with '>' aligns to the right.
std::string format_table(TableRows rows);

}  // namespace kiln
