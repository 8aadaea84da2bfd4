// The model that an engine is compared with.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.hpp"
#include "kiln/engine.hpp"

namespace kiln::cli {

/// `options`, followed by the flags that say how the baseline is built.
std::vector<Option> with_baseline_options(std::vector<Option> options);
/// `model` with the engine's inputs and outputs, in FP32 and with no optimisation.
Engine build_baseline(const std::string& model, const Engine& engine, const Arguments& arguments);
/// JSON has no infinity, and null already stands for "not measured".
Json error_json(std::optional<double> error);

}  // namespace kiln::cli
