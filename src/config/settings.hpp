#pragma once

#include "kiln/config.hpp"

namespace kiln {

/// Refuses a value that no build could use.
void validate(const Config& config);

/// Without the arrays, streams and objects that only a build reads.
Config without_data(Config config);
/// Also without what belongs to the machine of the build. This is what an engine file keeps.
Config portable_settings(const Config& config);
/// Reads them back. In an engine file the steps of `preprocess` may stand in any order.
Config saved_settings(std::string_view json);

/// Refuses a setting that a load cannot honour.
void check_load_settings(const Config& given);
void take_load_settings(const Config& given, Config& saved);

}  // namespace kiln
