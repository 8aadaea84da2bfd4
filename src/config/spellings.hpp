// Our settings, and the spellings that Adlik's model compiler has for them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/entries.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The variables that may name a request's model.
inline constexpr std::string_view kModelKeys[] = {"input_model",      "onnx_path",       "frozen_graph_path",
                                                  "saved_model_path", "checkpoint_path", "paddle_paddle_path"};

/// Refuses a key that is neither a setting, in any spelling, nor one of `more_keys`.
Entries json_entries(std::string_view json, const std::vector<std::string>& more_keys);
/// Every setting and each of `more_keys` under KILN_, and where those are silent, Adlik's keys and `more_keys` bare.
Entries environment_entries(const Variables& variables, const std::vector<std::string>& more_keys);

/// Removes these spellings of one key, and gives the one that is set. Refuses two that differ.
std::optional<Entry> take_entry(Entries& entries, const std::vector<std::string_view>& keys);
/// Every entry must be a setting, in some spelling.
Config config_of(Entries entries);

/// The keys that a build request has beside its settings.
std::vector<std::string> request_keys();

}  // namespace kiln
