#pragma once

#include <string_view>

/// Lists a struct's attributes, once: printing, equality, hashing and saving all derive from this list. The names are
/// part of the engine format, so never rename one, and give a new one a default that keeps the old meaning.
#define KILN_ATTRIBUTES(...)                                        \
  static constexpr std::string_view kAttributeNames = #__VA_ARGS__; \
  template <class Visitor>                                          \
  void visit_attributes(Visitor&& visitor) {                        \
    visitor(__VA_ARGS__);                                           \
  }

/// Declares an enum whose enumerators are printed and saved by name.
#define KILN_NAMED_ENUM(Name, ...) \
  enum class Name { __VA_ARGS__ }; \
  constexpr std::string_view enumerator_names(Name) { return #__VA_ARGS__; }

namespace kiln {

/// Entry `index` of a comma-separated list; empty past its end.
std::string_view nth_name(std::string_view names, std::size_t index);

/// "Relu" for UnaryFn::kRelu.
template <class Enum>
  requires requires(Enum value) { enumerator_names(value); }
std::string_view to_string(Enum value) {
  return nth_name(enumerator_names(value), static_cast<std::size_t>(value)).substr(1);
}

}  // namespace kiln
