#include "cli/shape_text.hpp"

#include <charconv>

#include "cli/parser.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

Ints parse_sizes(std::string_view text, const std::string& flag) {
  Ints sizes;
  if (text == "scalar") return sizes;
  for (const char *at = text.data(), *end = at + text.size();; ++at) {
    const auto parsed = std::from_chars(at, end, sizes.emplace_back());
    at = parsed.ptr;
    if (parsed.ec != std::errc() || sizes.back() < -1 || (at != end && *at != 'x')) {
      throw UsageError(format("{} is written like x:1x3x224x224, and '{}' is not a shape", flag, printable(text)));
    }
    if (at == end) return sizes;
  }
}

}  // namespace

std::vector<std::string> split_items(std::string_view text) {
  std::vector<std::string> items(1);
  bool quoted = false;
  for (const char letter : text) {
    if (letter == '\'' || letter == '"') {
      quoted = !quoted;
    } else if (letter == ',' && !quoted) {
      items.emplace_back();
    } else if (letter != ' ' || quoted || !items.back().empty()) {
      items.back() += letter;
    }
  }
  return items;
}

std::vector<NamedShape> parse_shapes(std::string_view text, const std::string& flag) {
  std::vector<NamedShape> shapes;
  for (const std::string& item : split_items(text)) {
    const std::size_t colon = item.rfind(':');
    const std::string name = colon == std::string::npos ? "" : item.substr(0, colon), sizes = item.substr(colon + 1);
    shapes.push_back({name, !name.empty() && sizes.empty() ? Ints() : parse_sizes(sizes, flag)});
  }
  return shapes;
}

}  // namespace kiln::cli
