#include "readers/dataflow/json.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace kiln::dataflow {

Network read_json_network(std::string_view text, const std::function<Network(const Json&)>& read) {
  try {
    return read(parse_json(text, "its JSON"));
  } catch (const Json::exception& error) {
    refuse_json("its JSON", error);
  }
}

std::int64_t as_whole(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return truncated(json.get<double>());
  if (json.is_number_unsigned())
    return static_cast<std::int64_t>(std::min<std::uint64_t>(json.get<std::uint64_t>(), INT64_MAX));
  return json.get<std::int64_t>();
}

std::string attributes_as_json(const Operation& operation) {
  Json object = Json::object();
  for (const auto& [name, attribute] : operation.attributes) {
    Json numbers = Json::array();
    for (std::size_t i = 0; i < attribute.reals.size(); ++i) {
      const bool is_whole = attribute.reals[i] == static_cast<double>(attribute.integers[i]);
      is_whole ? numbers.push_back(attribute.integers[i]) : numbers.push_back(attribute.reals[i]);
    }
    object[name] = numbers.empty() ? Json(attribute.text) : numbers.size() == 1 ? numbers[0] : numbers;
  }
  return one_line(object);
}

std::string source_as_json(const Operation& operation, const Network& network, const std::vector<bool>& is_needed,
                           std::string_view framework) {
  const auto describe = [&](const std::vector<int>& variables) {
    Json list = Json::array();
    for (const int index : variables) {
      const Variable& variable = network.variables[index];
      list.push_back({{"name", variable.name},
                      {"dtype", to_string(variable.dtype)},
                      {"shape", variable.shape ? Json(*variable.shape) : Json()},
                      {"needed", is_needed[index]}});
    }
    return list;
  };
  Json operands = Json::array();
  for (const std::vector<int>& operand : operation.operands) operands.push_back(describe(operand));
  return one_line({{"framework", framework},
                   {"node", Json::parse(operation.source)},
                   {"operands", operands},
                   {"results", describe(operation.results)}});
}

bool starts_as_json_object(std::string_view bytes) {
  bytes = without_byte_order_mark(bytes);
  const std::size_t first = bytes.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && bytes[first] == '{';
}

}  // namespace kiln::dataflow
