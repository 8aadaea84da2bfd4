#include "support/text.hpp"

#include <utf8.h>

#include <algorithm>

#include "support/format.hpp"

namespace kiln {
namespace {

/// Both sets of control characters, and those that reorder or break a line.
bool steers_a_terminal(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escaped(std::string_view text, bool keep_lines) {
  std::string result;
  while (!text.empty()) {
    constexpr std::size_t kLongestCharacter = 4;
    const std::string_view head = text.substr(0, kLongestCharacter);
    auto next = head.begin();
    bool stays = utf8::find_invalid(next, head.end()) != next;
    if (stays) {
      const char32_t code = utf8::next(next, head.end());
      stays = !steers_a_terminal(code) || (keep_lines && code == '\n');
    }
    stays ? result.append(head.begin(), next) : result += format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(stays ? next - head.begin() : 1);
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text) { return escaped(text, false); }
std::string printable_lines(std::string_view text) { return escaped(text, true); }

bool is_utf8_text(std::string_view text) {
  return utf8::is_valid(text.begin(), text.end()) && text.find('\0') == std::string_view::npos;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlanks)));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string_view without_byte_order_mark(std::string_view text) {
  return utf8::starts_with_bom(text.begin(), text.end()) ? text.substr(3) : text;
}

std::vector<std::string_view> lines_of(std::string_view text) {
  text = without_byte_order_mark(text);
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    text.remove_prefix(lines.emplace_back(text.substr(0, text.find_first_of("\r\n"))).size());
    text.remove_prefix(std::min<std::size_t>(text.size(), text.starts_with("\r\n") ? 2 : 1));
  }
  return lines;
}

}  // namespace kiln
