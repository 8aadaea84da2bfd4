// From flags to a Config, and on to an engine.
#pragma once

#include <string>
#include <vector>

#include "cli/command.hpp"
#include "cli/shape_text.hpp"
#include "kiln/engine.hpp"
#include "kiln/repository.hpp"

namespace kiln::cli {

/// Every use of a flag that takes shapes.
std::vector<NamedShape> shapes_of(const Arguments& arguments, const std::string& flag);

/// A flag for each row of the library's table of settings, and those for shapes and messages.
std::vector<Option> setting_options(Settings settings);
/// Overrides `config` with the flags that were given, and sends its messages to the console.
void apply_settings(const Arguments& arguments, Config& config);
/// The same, on top of `--config` or `--config-from-env`.
Config config_of(const Arguments& arguments);
/// The same, where those may also name a model and a repository.
BuildRequest request_of(const Arguments& arguments);

/// Makes `--shapes` the inputs' only shapes, or else the ones to tune for.
void set_run_shapes(const Arguments& arguments, bool fixed, Config& config);

/// Loads the engine that the argument ENGINE names, or builds it if it is a model.
Engine open_engine(const Arguments& arguments);
/// The same, with `config` in place of the one that the flags give.
Engine open_engine(const Arguments& arguments, Config config);

}  // namespace kiln::cli
