// Text from outside: files as people save them, and names from models.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

std::string_view trimmed(std::string_view text);
std::string_view without_byte_order_mark(std::string_view text);
/// Ended by LF, CRLF or CR, and without a byte order mark.
std::vector<std::string_view> lines_of(std::string_view text);
/// Valid UTF-8, with no null character.
bool is_utf8_text(std::string_view text);
/// As `printable`, for a message that may have several lines.
std::string printable_lines(std::string_view text);

}  // namespace kiln
