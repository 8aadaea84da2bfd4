#include "support/json.hpp"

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

std::string cause_of(const Json::exception& error) {
  const std::string_view message = error.what();
  return printable(message.substr(message.find("] ") + 2));
}

Json parse_bounded(std::string_view bytes, Json::input_format_t kind, std::string_view what, const OnKey& on_key) {
  Json json;
  BoundedParser parser(json, on_key);
  if (!Json::sax_parse(bytes.begin(), bytes.end(), &parser, kind, /*strict=*/true, /*ignore_comments=*/true)) {
    refuse("{} is nested more than {} deep", what, kMostJsonDepth);
  }
  return json;
}

}  // namespace

void refuse_json(std::string_view what, const Json::exception& error) {
  refuse("{} is malformed: {}", what, cause_of(error));
}

Json parse_json(std::string_view text, std::string_view what, const OnKey& on_key) {
  try {
    return parse_bounded(text, Json::input_format_t::json, what, on_key);
  } catch (const Json::exception& error) {
    if (!is_utf8_text(text)) refuse("{} is not UTF-8 text; save it as UTF-8", what);
    refuse("{} is malformed or cut short: {}. JSON takes no trailing commas, and its comments start with // or /*",
           what, cause_of(error));
  }
}

nlohmann::ordered_json parse_in_order(std::string_view text) {
  return nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

Json parse_cbor(std::string_view bytes, std::string_view what) {
  try {
    return parse_bounded(bytes, Json::input_format_t::cbor, what, {});
  } catch (const Json::exception& error) {
    refuse_json(what, error);
  }
}

}  // namespace kiln
