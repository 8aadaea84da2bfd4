// The commands of `kiln`. Each lives in a file of its name, and has a row in main.cpp.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "cli/parser.hpp"

namespace kiln::cli {

using Json = nlohmann::ordered_json;

/// What a command found, in both forms; `--json` picks one.
struct Result {
  std::string text;
  Json json = Json::object();
  int status = 0;
};

/// Which settings a command takes as flags.
enum class Settings {
  kNone,
  kLoad,         ///< It opens an engine.
  kLoadOrBuild,  ///< It opens an engine, or builds a model.
  kBuild,
};

struct Command {
  std::string name, summary, example;
  Settings settings = Settings::kNone;
  std::vector<Option> options;
  std::function<Result(const Arguments&)> run;
  /// Takes the place of `options` and `run`, for a command line in another tool's syntax.
  std::function<Result(const std::vector<std::string>& words)> run_words = {};
};

Command bench_command();
Command build_command();
Command check_command();
Command doctor_command();
Command export_command();
Command inspect_command();
Command ops_command();
Command passes_command();
Command refit_command();
Command run_command();
Command trtexec_command();

/// Parses the words that follow a command's name, and runs it.
Result execute(const Command& command, const std::vector<std::string>& words);

/// All in ASCII, so that no name steers a terminal. Names need not be UTF-8: stray bytes become U+FFFD.
std::string to_text(const Json& json, int indent = 2);

}  // namespace kiln::cli
