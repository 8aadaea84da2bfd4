#pragma once

#include <string>

#include "cli/command.hpp"
#include "kiln/engine.hpp"

namespace kiln::cli {

/// Measures the engine's layers, and gives one self-contained page about them.
std::string html_report(const Engine& engine, const Arguments& arguments);

}  // namespace kiln::cli
