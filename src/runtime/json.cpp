#include "runtime/json.hpp"

#include "support/format.hpp"

namespace kiln {
namespace {

constexpr int kMostJsonDepth = 256;

class BoundedParser : public nlohmann::detail::json_sax_dom_parser<Json> {
 public:
  using json_sax_dom_parser::json_sax_dom_parser;

  bool start_object(std::size_t size) { return ++depth_ <= kMostJsonDepth && json_sax_dom_parser::start_object(size); }
  bool start_array(std::size_t size) { return ++depth_ <= kMostJsonDepth && json_sax_dom_parser::start_array(size); }
  bool end_object() { return --depth_ >= 0 && json_sax_dom_parser::end_object(); }
  bool end_array() { return --depth_ >= 0 && json_sax_dom_parser::end_array(); }

 private:
  int depth_ = 0;
};

Json parse_bounded(std::string_view bytes, Json::input_format_t kind, std::string_view what) {
  Json json;
  BoundedParser parser(json);
  try {
    if (!Json::sax_parse(bytes.begin(), bytes.end(), &parser, kind, true, true)) {
      refuse("{} is nested more than {} deep", what, kMostJsonDepth);
    }
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse("{} is malformed: {}", what, printable(message.substr(message.find("] ") + 2)));
  }
  return json;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  return parse_bounded(text, Json::input_format_t::json, what);
}
Json parse_cbor(std::string_view bytes, std::string_view what) {
  return parse_bounded(bytes, Json::input_format_t::cbor, what);
}

}  // namespace kiln
