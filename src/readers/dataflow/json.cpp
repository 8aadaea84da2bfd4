#include "readers/dataflow/json.hpp"

#include <nlohmann/json.hpp>

#include "readers/dataflow/network.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln::dataflow {
namespace {

/// Takes the parser's events.
class JsonTreeBuilder {
 public:
  Json root;

  bool null() { return add({}); }
  bool boolean(bool value) { return number_integer(value); }
  bool number_integer(std::int64_t value) { return add({Json::Kind::kNumber, static_cast<double>(value), value}); }
  bool number_unsigned(std::uint64_t value) {
    return add(
        {Json::Kind::kNumber, static_cast<double>(value), std::int64_t(std::min<std::uint64_t>(value, INT64_MAX))});
  }
  bool number_float(double value, const std::string&) { return add({Json::Kind::kNumber, value, truncated(value)}); }
  bool string(std::string& value) { return add({.kind = Json::Kind::kText, .text = std::move(value)}); }
  bool binary(nlohmann::json::binary_t&) { return false; }
  bool start_object(std::size_t) { return open(Json::Kind::kObject); }
  bool start_array(std::size_t) { return open(Json::Kind::kArray); }
  bool end_object() { return end_array(); }
  bool end_array() {
    Json finished = std::move(open_.back());
    open_.pop_back();
    return add(std::move(finished));
  }
  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }
  bool parse_error(std::size_t position, const std::string&, const std::exception&) {
    refuse("its JSON is damaged or cut short at byte {}", position);
  }

 private:
  bool add(Json value) {
    (open_.empty() ? root : open_.back().items.emplace_back()) = std::move(value);
    return true;
  }
  bool open(Json::Kind kind) {
    constexpr std::size_t kDeepest = 256;
    if (open_.size() == kDeepest) refuse("its JSON nests more than {} deep", kDeepest);
    open_.push_back({kind});
    return true;
  }

  std::vector<Json> open_;
};

const Json& of_kind(const Json& json, Json::Kind kind, std::string_view what) {
  if (json.kind != kind) refuse("its JSON has something else where {} belongs", what);
  return json;
}

}  // namespace

Json Json::parse(std::string_view source) {
  JsonTreeBuilder builder;
  nlohmann::json::sax_parse(source, &builder);
  return std::move(builder.root);
}

const Json* Json::find(std::string_view key) const {
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (keys[i] == key) return &items[i];
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* member = find(key);
  if (!member) refuse("its JSON lacks the member \"{}\"", key);
  return *member;
}

const Json& Json::at(std::size_t index) const {
  if (index >= array().size()) refuse("its JSON has a list of {} where entry {} is needed", items.size(), index);
  return items[index];
}

const std::vector<Json>& Json::array() const { return of_kind(*this, Kind::kArray, "a list").items; }
const std::string& Json::string() const { return of_kind(*this, Kind::kText, "text").text; }
std::int64_t Json::whole() const { return of_kind(*this, Kind::kNumber, "a number").integer; }

std::string attributes_as_json(const Operation& operation) {
  nlohmann::json object = nlohmann::json::object();
  for (const auto& [name, attribute] : operation.attributes) {
    nlohmann::json numbers = nlohmann::json::array();
    for (std::size_t i = 0; i < attribute.reals.size(); ++i) {
      const bool is_whole = attribute.reals[i] == static_cast<double>(attribute.integers[i]);
      is_whole ? numbers.push_back(attribute.integers[i]) : numbers.push_back(attribute.reals[i]);
    }
    object[name] = numbers.empty() ? nlohmann::json(attribute.text) : numbers.size() == 1 ? numbers[0] : numbers;
  }
  return object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

bool starts_as_json_object(std::string_view bytes) {
  bytes = without_byte_order_mark(bytes);
  const std::size_t first = bytes.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && bytes[first] == '{';
}

}  // namespace kiln::dataflow
