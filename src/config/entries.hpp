// The keys and values of a JSON object or of the environment, before they are given a meaning.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

struct Entry {
  std::string spelled;  ///< The key as the user wrote it, for messages.
  std::string text;     ///< A string's contents, or with `is_json` any other value as JSON.
  bool is_json = false;

  bool as_flag() const;
  std::int64_t as_integer() const;
  /// A JSON list, in which null is an empty word, or words between commas.
  std::vector<std::string> as_words() const;
  /// "[[3, 224, 224], [10]]", with or without the outer brackets. -1 stands for null, None and ?.
  std::vector<Ints> as_shapes() const;
};

/// By key, in lower case. Unset values, which are null in JSON and empty in the environment, have an empty `text`.
using Entries = std::map<std::string, Entry, std::less<>>;
using Variables = std::map<std::string, std::string>;

/// Takes a byte order mark, comments and trailing commas. Refuses a key that is given twice.
Entries read_json_entries(std::string_view json);
/// The variables named `prefix` + one of `keys`, in upper or lower case.
Entries read_variables(const Variables& variables, std::string_view prefix, const std::vector<std::string>& keys);
Variables process_variables();

}  // namespace kiln
