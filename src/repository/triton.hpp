// The files through which Triton's Python backend serves an engine.
#pragma once

#include <string>
#include <string_view>

#include "kiln/repository.hpp"
#include "support/reporter.hpp"

namespace kiln {

/// config.pbtxt
std::string triton_config(const Engine& engine, const Destination& destination, const Reporter& reporter);
/// names.json: what clients call the engine's tensors. Each version has its own, since they share the config. Empty if
/// no name differs.
std::string triton_names(const Engine& engine, const Destination& destination);
/// model.py, which loads the "model.kiln" beside it.
std::string_view triton_model_script();

}  // namespace kiln
