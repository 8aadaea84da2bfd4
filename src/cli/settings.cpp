#include "cli/settings.hpp"

#include <algorithm>
#include <iterator>

#include "cli/console.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

std::string flag_of(std::string_view setting, std::string_view prefix = "--") {
  std::string flag = format("{}{}", prefix, setting);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

void set_shapes(const Arguments& arguments, const std::string& flag, std::optional<Ints> Input::* field,
                Config& config) {
  std::size_t position = 0;
  for (const NamedShape& given : shapes_of(arguments, flag)) {
    std::size_t index = std::ranges::find(config.inputs, given.name, &Input::name) - config.inputs.begin();
    if (given.name.empty()) index = std::min(position++, config.inputs.size());
    if (index == config.inputs.size()) config.inputs.push_back({.name = given.name});
    config.inputs[index].*field = given.shape;
  }
}

}  // namespace

std::vector<NamedShape> shapes_of(const Arguments& arguments, const std::string& flag) {
  std::vector<NamedShape> shapes;
  for (const std::string& text : arguments.all(flag)) {
    std::ranges::move(parse_shapes(text, flag), std::back_inserter(shapes));
  }
  return shapes;
}

std::vector<Option> setting_options(Settings settings) {
  if (settings == Settings::kNone) return {};
  std::vector<Option> options = {{"-v,--verbose", "", "Print every message"},
                                 {"-q,--quiet", "", "Print no progress, and of the messages only warnings"}};
  const auto add = [&](const std::string& flag, std::string_view syntax, std::string_view help, bool shown) {
    options.push_back({flag, std::string(syntax), std::string(help), false, shown ? "Settings" : ""});
  };
  const bool builds = settings == Settings::kBuild;
  if (settings != Settings::kLoad) {
    add("--config", "FILE", "Read settings from a JSON file; flags override them", builds);
    add("--config-from-env", "", "Read settings from the environment; flags override them", builds);
    add("--min-shapes", "NAME:AxB,...", "The smallest shape of each input", builds);
    add("--opt-shapes", "NAME:AxB,...", "The shape of each input to tune for", builds);
    add("--max-shapes", "NAME:AxB,...", "The largest shape of each input", builds);
  }
  for (const Setting& setting : Config::settings()) {
    if (settings == Settings::kLoad && !setting.at_load) continue;
    const std::string singular = setting.name == "plugins" ? "--plugin," : "";
    add(singular + flag_of(setting.name), setting.syntax, setting.help, builds || setting.at_load);
    if (setting.syntax.empty()) add(flag_of(setting.name, "--no-"), "", "", false);
  }
  return options;
}

void apply_settings(const Arguments& arguments, Config& config) {
  for (const Setting& setting : Config::settings()) {
    const std::string flag = flag_of(setting.name);
    try {
      if (arguments.has(flag)) config.set(setting.name, join(arguments.all(flag), ","));
      if (arguments.on(flag_of(setting.name, "--no-"))) config.set(setting.name, "false");
    } catch (const ValueError& error) {
      throw UsageError(format("{}: {}", flag, error.what()));
    }
  }
  set_shapes(arguments, "--min-shapes", &Input::min, config);
  set_shapes(arguments, "--opt-shapes", &Input::opt, config);
  set_shapes(arguments, "--max-shapes", &Input::max, config);
  const LogLevel usual = arguments.on("--quiet") ? LogLevel::kWarning : LogLevel::kInfo;
  report_to_console(config, arguments.on("--verbose") ? LogLevel::kDebug : usual);
}

namespace {

/// A Config or a BuildRequest, from `--config` or `--config-from-env`.
template <class Given>
Given read_given(const Arguments& arguments) {
  const bool from_file = arguments.has("--config"), from_env = arguments.on("--config-from-env");
  if (from_file && from_env) throw UsageError("give --config or --config-from-env, not both");
  return from_file ? Given::from_json_file(arguments.text("--config")) : from_env ? Given::from_env() : Given();
}

}  // namespace

Config config_of(const Arguments& arguments) {
  auto config = read_given<Config>(arguments);
  apply_settings(arguments, config);
  return config;
}

BuildRequest request_of(const Arguments& arguments) {
  auto request = read_given<BuildRequest>(arguments);
  apply_settings(arguments, request.config);
  return request;
}

void set_run_shapes(const Arguments& arguments, bool fixed, Config& config) {
  if (fixed || !arguments.has("--opt-shapes")) {
    set_shapes(arguments, "--shapes", fixed ? &Input::shape : &Input::opt, config);
  }
}

Engine open_engine(const Arguments& arguments) { return open_engine(arguments, config_of(arguments)); }

Engine open_engine(const Arguments& arguments, Config config) {
  const ProgressScope progress;
  const std::string path = arguments.text("ENGINE");
  if (is_engine_file(path)) {
    config.preprocess.reset();  // It is meant for the command's own inputs.
    return load(path, config);
  }
  set_run_shapes(arguments, false, config);
  Engine engine = build(path, config);
  if (engine.calibrating()) refuse("live calibration needs a program's traffic; give --calibration some data");
  return engine;
}

}  // namespace kiln::cli
