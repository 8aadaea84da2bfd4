#include "support/text.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln {
namespace {

struct Character {
  char32_t code = 0;
  std::size_t bytes = 0;  ///< 0 where the text is not UTF-8.
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const std::size_t bytes = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc0 || lead >= 0xf8 || text.size() < bytes) return {};
  char32_t code = lead & (0x7f >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3f);
  }
  constexpr char32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code < kLeast[bytes] || code > 0x10ffff || is_surrogate ? Character() : Character{code, bytes};
}

/// Both sets of control characters, and those that reorder or break a line.
bool steers_a_terminal(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escaped(std::string_view text, bool keep_lines) {
  std::string result;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    const bool stays = bytes > 0 && (!steers_a_terminal(code) || (keep_lines && code == '\n'));
    stays ? result.append(text, 0, bytes) : result += format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(stays ? bytes : 1);
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text) { return escaped(text, false); }
std::string printable_lines(std::string_view text) { return escaped(text, true); }

bool is_utf8(std::string_view text) {
  for (std::size_t bytes = 0; !text.empty(); text.remove_prefix(bytes)) {
    bytes = first_character(text).bytes;
    if (bytes == 0) return false;
  }
  return true;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlanks)));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

void refuse_utf16(std::string_view text) {
  const bool is_marked = text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
  if (is_marked || (text.size() > 1 && (text[0] == '\0') != (text[1] == '\0'))) {
    refuse("the text is in UTF-16; save it as UTF-8");
  }
}

std::vector<std::string_view> lines_of(std::string_view text) {
  refuse_utf16(text);
  text = without_byte_order_mark(text);
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    text.remove_prefix(lines.emplace_back(text.substr(0, text.find_first_of("\r\n"))).size());
    text.remove_prefix(std::min<std::size_t>(text.size(), text.starts_with("\r\n") ? 2 : 1));
  }
  return lines;
}

}  // namespace kiln
