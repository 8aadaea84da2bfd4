#include "config/setting_values.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "data/preprocess_text.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln::setting {
namespace {

[[noreturn]] void reject(const Json& json, std::string_view wanted) {
  refuse("{} is not {}", printable(json.dump(-1, ' ', false, Json::error_handler_t::replace).substr(0, 80)), wanted);
}

std::string_view text_of(const Json& json) {
  return json.is_string() ? trimmed(json.get_ref<const std::string&>()) : "";
}

/// At the separators outside brackets.
std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts(1);
  int depth = 0;
  for (const char letter : text) {
    depth += letter == '[' ? 1 : letter == ']' ? -1 : 0;
    depth == 0 && separators.find(letter) != std::string_view::npos ? void(parts.emplace_back())
                                                                    : parts.back().push_back(letter);
  }
  for (std::string& part : parts) part = std::string(trimmed(part));
  std::erase(parts, "");
  return parts;
}

/// The value itself, unless it is a string that holds a JSON list or object.
Json unquoted(const Json& json) {
  const std::string_view text = text_of(json);
  return text.starts_with('{') || text.starts_with('[') ? parse_json(text, "the value") : json;
}

template <class T>
std::optional<T> number_in(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

Ints sizes_of(const Json& given) {
  Json json = unquoted(given);
  if (json.is_string()) json = split(text_of(json), "x,:");
  if (!json.is_array()) reject(given, "a list of sizes");
  Ints sizes;
  for (const Json& size : json) size.is_null() ? sizes.push_back(-1) : read(size, sizes.emplace_back());
  return sizes;
}

Input input_of(const Json& json) {
  Input input;
  if (json.is_string()) {
    // A name may hold colons, as in "x:0", so a shape is known by its own x.
    const std::string_view text = text_of(json);
    const std::size_t colon = text.rfind(':');
    const std::string_view tail = colon == std::string_view::npos ? "" : text.substr(colon + 1);
    const bool has_shape =
        tail.find('x') != std::string_view::npos && tail.find_first_not_of("0123456789x-") == std::string_view::npos;
    input.name = has_shape ? text.substr(0, colon) : text;
    if (has_shape) input.shape = sizes_of(tail);
    return input;
  }
  if (!json.is_object()) reject(json, "an input");
  const std::map<std::string, std::optional<Ints>*> shapes{
      {"shape", &input.shape}, {"min", &input.min}, {"opt", &input.opt}, {"max", &input.max}};
  for (const auto& [key, value] : json.items()) {
    if (value.is_null()) continue;
    if (shapes.contains(key)) {
      *shapes.at(key) = sizes_of(value);
    } else if (key == "name" || key == "format") {
      read(value, key == "name" ? input.name : input.format);
    } else if (key == "dtype") {
      input.dtype = parse_dtype(text_of(value));
      if (!input.dtype) reject(value, "an element type");
    } else if (key == "value_range") {
      if (!value.is_array() || value.size() != 2) reject(value, "a pair of numbers");
      read(value[0], input.value_range.emplace().first);
      read(value[1], input.value_range->second);
    } else {
      refuse("an input has no '{}'; it has name, shape, min, opt, max, dtype, format and value_range", printable(key));
    }
  }
  return input;
}

void flatten(const Json& json, std::span<const std::int64_t> shape, std::vector<const Json*>& elements) {
  if (json.is_array() == shape.empty() || (!shape.empty() && std::ssize(json) != shape[0]))
    refuse("its rows differ in length");
  if (shape.empty()) return elements.push_back(&json);
  for (const Json& row : json) flatten(row, shape.subspan(1), elements);
}

Json nested(std::span<const std::int64_t> shape, Json::const_iterator& next) {
  if (shape.empty()) return *next++;
  Json rows = Json::array();
  for (std::int64_t i = 0; i < shape[0]; ++i) rows.push_back(nested(shape.subspan(1), next));
  return rows;
}

}  // namespace

void read(const Json& json, bool& value) {
  const std::string text = json.is_string() ? lowercase(text_of(json)) : json.is_primitive() ? json.dump() : "";
  value = text == "1" || text == "true" || text == "yes" || text == "on";
  if (!value && text != "0" && text != "false" && text != "no" && text != "off") reject(json, "true or false");
}

void read(const Json& json, std::int64_t& value) {
  const bool is_whole = json.is_number_float() && std::fabs(json.get<double>()) < 0x1p53 &&
                        std::trunc(json.get<double>()) == json.get<double>();
  const auto number =
      is_whole ? json.get<std::int64_t>() : number_in<std::int64_t>(json.is_number() ? json.dump() : text_of(json));
  if (!number) reject(json, "a whole number from -2^63 to 2^63 - 1");
  value = *number;
}

void read(const Json& json, int& value) {
  std::int64_t wide = 0;
  read(json, wide);
  if (!std::in_range<int>(wide)) reject(json, "a small enough number");
  value = static_cast<int>(wide);
}

void read(const Json& json, double& value) {
  const auto number = json.is_number() ? json.get<double>() : number_in<double>(text_of(json));
  if (!number) reject(json, "a number");
  value = *number;
}

void read(const Json& json, std::string& value) {
  if (!json.is_string()) reject(json, "a string");
  json.get_to(value);
}

void read(const Json& json, Precision& value) {
  if (!json.is_string()) reject(json, "a precision");
  value = parse_precision(text_of(json));
}

void read(const Json& json, Dataset& value) {
  value = {};
  read(json, value.path);
}

void read(const Json& json, Preprocess& value) {
  value = json.is_string() ? Preprocess::parse(text_of(json))
                           : preprocess_in_any_order(json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

void read(const Json& json, DimRange& value) {
  const Json range = unquoted(json);
  if (range.is_object())
    return read(Json::array({range.value("min", Json(1)), range.value("opt", Json()), range.value("max", Json())}),
                value);
  const Ints sizes = range.is_number() ? sizes_of(Json::array({range})) : sizes_of(range);
  if (sizes.empty() || sizes.size() > 3 || sizes.front() < 0 || sizes.back() < 0) reject(json, "(min, opt, max)");
  value = {sizes.front(), sizes.size() == 3 && sizes[1] >= 0 ? std::optional(sizes[1]) : std::nullopt, sizes.back()};
}

void read(const Json& given, Tensor& value) {
  const Json json = unquoted(given);
  Ints shape;
  for (const Json* row = &json; row && row->is_array(); row = row->empty() ? nullptr : &row->front())
    shape.push_back(std::ssize(*row));
  std::vector<const Json*> elements;
  flatten(json, shape, elements);
  std::vector<double> reals;
  Ints integers;
  for (const Json* element : elements) {
    const std::string text = element->is_string()      ? lowercase(text_of(*element))
                             : element->is_primitive() ? element->dump()
                                                       : "";
    const auto integer = text == "true" ? 1 : text == "false" ? 0 : number_in<std::int64_t>(text);
    if (integer) integers.push_back(*integer);
    integer ? reals.push_back(static_cast<double>(*integer)) : read(*element, reals.emplace_back());
  }
  value = integers.size() == reals.size() ? Tensor::from_ints(DType::kInt64, shape, integers)
                                          : Tensor::from_doubles(DType::kFloat64, shape, reals);
}

void read(const Json& given, std::vector<std::string>& values) {
  const Json json = text_of(given).starts_with("[\"") ? unquoted(given) : given;
  values = split(text_of(json), ",");
  if (json.is_string()) return;
  if (!json.is_array()) reject(json, "a list of names");
  for (const Json& name : json) read(name, values.emplace_back());
}

void read(const Json& given, std::vector<Input>& values) {
  Json json = unquoted(given);
  if (json.is_string()) json = split(text_of(json), ",");
  values.clear();
  for (const Json& input : json.is_array() ? json : Json::array({json})) values.push_back(input_of(input));
}

Json as_object(const Json& given) {
  Json json = text_of(given).starts_with('{') ? unquoted(given) : given;
  if (json.is_object()) return json;
  Json object = Json::object();
  if (!json.is_string()) object[""] = json;
  for (const std::string& item : split(text_of(json), ",")) {
    const std::size_t equals = item.rfind('=');
    object[equals == std::string::npos ? "" : std::string(trimmed(item.substr(0, equals)))] = item.substr(equals + 1);
  }
  return object;
}

Json write(const Precision& value) { return to_string(value); }
Json write(const Dataset& value) { return value.path; }
Json write(const Preprocess& value) { return parse_json(value.to_json(), "preprocess"); }
Json write(const DimRange& value) { return Json::array({value.min, write(value.opt), value.max}); }

Json write(const Tensor& value) {
  Json elements = is_float(value.dtype()) ? Json::array() : Json(value.to_ints());
  if (is_float(value.dtype())) {
    for (const double real : value.to_doubles())
      elements.push_back(std::isfinite(real) ? Json(real) : Json(format("{}", real)));
  }
  auto next = elements.cbegin();
  return nested(value.shape(), next);
}

Json write(const std::vector<Input>& values) {
  Json inputs = Json::array();
  for (const Input& input : values) {
    Json& fields = inputs.emplace_back(Json::object());
    if (!input.name.empty()) fields["name"] = input.name;
    if (input.shape) fields["shape"] = *input.shape;
    if (input.min) fields["min"] = *input.min;
    if (input.opt) fields["opt"] = *input.opt;
    if (input.max) fields["max"] = *input.max;
    if (input.dtype) fields["dtype"] = to_string(*input.dtype);
    if (!input.format.empty()) fields["format"] = input.format;
    if (input.value_range) fields["value_range"] = *input.value_range;
  }
  return inputs;
}

}  // namespace kiln::setting
