// A JSON tree behind a light header.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::dataflow {

struct Json {
  enum class Kind { kNull, kNumber, kText, kArray, kObject };

  Kind kind = Kind::kNull;
  double real = 0;  ///< A bool is the number 0 or 1.
  std::int64_t integer = 0;
  std::string text;
  std::vector<Json> items;        ///< An array's elements, or an object's values.
  std::vector<std::string> keys;  ///< An object's.

  /// Refuses text that is not JSON, saying where.
  static Json parse(std::string_view source);

  /// Null if there is no such member.
  const Json* find(std::string_view key) const;
  // These refuse what is missing or of another kind.
  const Json& operator[](std::string_view key) const;
  const Json& at(std::size_t index) const;
  const std::vector<Json>& array() const;
  const std::string& string() const;
  std::int64_t whole() const;
};

struct Operation;
/// As a custom op is given them.
std::string attributes_as_json(const Operation& operation);

/// Whether `bytes` start as a JSON object does.
bool starts_as_json_object(std::string_view bytes);

}  // namespace kiln::dataflow
