// Parsers that refuse, by name, what is malformed or nested deeply enough to exhaust the stack.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace kiln {

using Json = nlohmann::json;

/// Takes comments and a byte-order mark.
Json parse_json(std::string_view text, std::string_view what);
Json parse_cbor(std::string_view bytes, std::string_view what);

}  // namespace kiln
