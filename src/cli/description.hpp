// What an engine says of itself, for the commands that print it.
#pragma once

#include <string>

#include "cli/command.hpp"
#include "kiln/engine.hpp"
#include "kiln/repository.hpp"

namespace kiln::cli {

Json engine_json(const Engine& engine);
Json layer_json(const Layer& layer);
/// A line for each output whose error the build measured.
std::string measured_errors_text(const Engine& engine);
Result published_result(const Published& published);

}  // namespace kiln::cli
