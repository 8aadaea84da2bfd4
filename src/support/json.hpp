// Parsers that refuse, by name, what is malformed or nested deeply enough to exhaust the stack.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace kiln {

using Json = nlohmann::json;

/// Takes comments and a byte order mark. `on_key` sees each key of the outermost object, repeated ones too.
Json parse_json(std::string_view text, std::string_view what,
                const std::function<void(const std::string&)>& on_key = {});
/// Keeps the order of keys, and is slow where they are many. For text that `parse_json` has accepted.
nlohmann::ordered_json parse_in_order(std::string_view text);
Json parse_cbor(std::string_view bytes, std::string_view what);
[[noreturn]] void refuse_json(std::string_view what, const Json::exception& error);

}  // namespace kiln
