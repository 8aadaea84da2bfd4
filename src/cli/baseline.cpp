#include "cli/baseline.hpp"

#include <cmath>

#include "cli/settings.hpp"
#include "kiln/info.hpp"

namespace kiln::cli {

std::vector<Option> with_baseline_options(std::vector<Option> options) {
  options.push_back({"--against-device", "DEVICE", "Where that model runs (default: reference; cpu is quicker)"});
  options.push_back({"--against-params", "FILE", "That model's parameters, if they are not beside it"});
  return options;
}

Engine build_baseline(const std::string& model, const Engine& engine, const Arguments& arguments) {
  const Config built = engine.config(), given = config_of(arguments);
  Config config{.device = arguments.text("--against-device", "reference"), .precision = Precision::kFp32};
  config.inputs = built.inputs;
  config.dims = built.dims;
  config.max_batch_size = built.max_batch_size;
  config.outputs = built.outputs;
  config.constants = built.constants;
  config.params = arguments.text("--against-params", given.params);
  config.signature = built.signature;
  config.tags = built.tags;
  config.seed = built.seed;
  config.plugins = given.plugins;
  config.log = given.log;
  config.progress = given.progress;
  for (const PassInfo& pass : passes()) config.disable_passes.push_back(pass.name);
  return build(model, config);
}

Json error_json(std::optional<double> error) {
  return !error ? Json() : std::isfinite(*error) ? Json(*error) : Json("inf");
}

}  // namespace kiln::cli
