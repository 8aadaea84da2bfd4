#include "runtime/json.hpp"

#include <algorithm>

#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln {
namespace {

constexpr int kMostJsonDepth = 256;

using OnKey = std::function<void(const std::string&)>;

class BoundedParser : public nlohmann::detail::json_sax_dom_parser<Json> {
 public:
  BoundedParser(Json& json, const OnKey& on_key) : json_sax_dom_parser(json), on_key_(on_key) {}

  bool start_object(std::size_t size) { return ++depth_ <= kMostJsonDepth && json_sax_dom_parser::start_object(size); }
  bool start_array(std::size_t size) { return ++depth_ <= kMostJsonDepth && json_sax_dom_parser::start_array(size); }
  bool end_object() { return --depth_ >= 0 && json_sax_dom_parser::end_object(); }
  bool end_array() { return --depth_ >= 0 && json_sax_dom_parser::end_array(); }
  bool key(std::string& name) {
    if (depth_ == 1 && on_key_) on_key_(name);
    return json_sax_dom_parser::key(name);
  }

 private:
  const OnKey& on_key_;
  int depth_ = 0;
};

/// Blanks out comments and trailing commas, so that a syntax error is still reported at its line and column.
std::string strict_json(std::string_view json) {
  std::string text(json);
  std::size_t comma = std::string::npos;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const bool block = text.compare(at, 2, "/*") == 0;
    if (block || text[at] == '#' || text.compare(at, 2, "//") == 0) {
      const std::size_t end = block ? text.find("*/", at + 2) : std::min(text.find_first_of("\r\n", at), text.size());
      if (end == std::string::npos) break;
      for (; at < end + (block ? 2 : 0); ++at) text[at] = text[at] == '\n' ? '\n' : ' ';
      --at;
    } else if (!trimmed({&text[at], 1}).empty()) {
      if (comma != std::string::npos && (text[at] == '}' || text[at] == ']')) text[comma] = ' ';
      comma = text[at] == ',' ? at : std::string::npos;
      if (text[at] != '"') continue;
      for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
    }
  }
  return text;
}

Json parse_bounded(std::string_view bytes, Json::input_format_t kind, std::string_view what, const OnKey& on_key) {
  Json json;
  BoundedParser parser(json, on_key);
  try {
    if (!Json::sax_parse(bytes.begin(), bytes.end(), &parser, kind)) {
      refuse("{} is nested more than {} deep", what, kMostJsonDepth);
    }
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse("{} is malformed: {}", what, printable(message.substr(message.find("] ") + 2)));
  }
  return json;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what, const OnKey& on_key) {
  refuse_utf16(text);
  return parse_bounded(strict_json(text), Json::input_format_t::json, what, on_key);
}

Json parse_cbor(std::string_view bytes, std::string_view what) {
  return parse_bounded(bytes, Json::input_format_t::cbor, what, {});
}

}  // namespace kiln
