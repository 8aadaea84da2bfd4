// Walks the attributes that KILN_ATTRIBUTES lists.
#pragma once

#include <type_traits>
#include <utility>

#include "ir/attributes.hpp"

namespace kiln {

template <class T>
concept HasAttributes = requires { T::kAttributeNames; };

template <class T>
concept NamedEnum = requires(T value) { enumerator_names(value); };

/// Calls `visitor(name, attribute)` for each attribute of `object`, which it may change unless `object` is const.
template <class T, class Visitor>
void for_each_attribute(T& object, Visitor&& visitor) {
  using Plain = std::remove_const_t<T>;
  const_cast<Plain&>(object).visit_attributes([&](auto&... attributes) {
    [[maybe_unused]] std::size_t index = 0;
    if constexpr (std::is_const_v<T>) {
      (visitor(nth_name(Plain::kAttributeNames, index++), std::as_const(attributes)), ...);
    } else {
      (visitor(nth_name(Plain::kAttributeNames, index++), attributes), ...);
    }
  });
}

}  // namespace kiln
