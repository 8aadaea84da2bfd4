// How each type of setting is read from JSON and written to it. A string may stand for any value, in the form that
// `Setting::syntax` shows.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kiln/config.hpp"
#include "support/json.hpp"

namespace kiln::setting {

void read(const Json& json, bool& value);
void read(const Json& json, int& value);
void read(const Json& json, std::int64_t& value);
void read(const Json& json, double& value);
void read(const Json& json, std::string& value);
void read(const Json& json, Precision& value);
void read(const Json& json, Dataset& value);
void read(const Json& json, Preprocess& value);
void read(const Json& json, DimRange& value);
void read(const Json& json, Tensor& value);
void read(const Json& json, std::vector<std::string>& values);
void read(const Json& json, std::vector<Input>& values);

/// An object as it is, or one made from "name=value,...". A bare value has the empty name.
Json as_object(const Json& json);

template <class T>
void read(const Json& json, std::optional<T>& value) {
  read(json, value.emplace());
}

template <class T>
void read(const Json& json, std::map<std::string, T>& values) {
  values.clear();
  const Json object = as_object(json);
  for (const auto& [name, value] : object.items()) read(value, values[name]);
}

template <class T>
Json write(const T& value) {
  return value;
}
Json write(const Precision& value);
Json write(const Dataset& value);
Json write(const Preprocess& value);
Json write(const DimRange& value);
Json write(const Tensor& value);
Json write(const std::vector<Input>& values);

template <class T>
Json write(const std::optional<T>& value) {
  return value ? write(*value) : Json();
}

template <class T>
Json write(const std::map<std::string, T>& values) {
  Json object = Json::object();
  for (const auto& [name, value] : values) object[name] = write(value);
  return object;
}

}  // namespace kiln::setting
