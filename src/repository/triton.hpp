// The two files through which Triton's Python backend serves an engine.
#pragma once

#include <string>
#include <string_view>

#include "kiln/repository.hpp"
#include "support/reporter.hpp"

namespace kiln {

/// config.pbtxt
std::string triton_config(const Engine& engine, const Destination& destination, const Reporter& reporter);
/// model.py, which loads the "model.kiln" beside it.
std::string_view triton_model_script();

}  // namespace kiln
