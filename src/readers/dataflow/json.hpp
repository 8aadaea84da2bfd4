// What the readers of JSON models share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "readers/dataflow/network.hpp"
#include "support/json.hpp"

namespace kiln::dataflow {

/// Parses `text` for `read`, and refuses a member that `read` finds missing or of another kind.
Network read_json_network(std::string_view text, const std::function<Network(const Json&)>& read);

inline const Json::array_t& as_list(const Json& json) { return json.get_ref<const Json::array_t&>(); }
inline const std::string& as_text(const Json& json) { return json.get_ref<const std::string&>(); }
/// A bool is 0 or 1, and a number out of range is clamped.
std::int64_t as_whole(const Json& json);

inline std::string one_line(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

/// As a custom op is given them.
std::string attributes_as_json(const Operation& operation);
/// Its `source`, with the names and declared types of its operands and results, and which of those `is_needed`.
std::string source_as_json(const Operation& operation, const Network& network, const std::vector<bool>& is_needed,
                           std::string_view framework);

/// Whether `bytes` start as a JSON object does.
bool starts_as_json_object(std::string_view bytes);

}  // namespace kiln::dataflow
