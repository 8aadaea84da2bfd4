#include "api/build.hpp"

#include "api/engine_impl.hpp"
#include "compile/pipeline.hpp"
#include "compile/read_model.hpp"
#include "config/settings.hpp"
#include "plan/custom_ops.hpp"

namespace kiln {
namespace {

void start_build(const Config& config) {
  validate(config);
  const bool has_data = !config.calibration.empty() || config.calibrator_object;
  if (has_data && !config.calibration_cache.empty()) JobFiles::will_write(config.calibration_cache);
  // Dumps are written before the data is opened.
  for (const Dataset* data : {&config.calibration, &config.validation}) JobFiles::note_read(data->path);
}

Model read_model_files(const std::string& path, const Config& config) {
  const JobFiles files;
  Model model = read_model(open_model(path), config);
  files.check_consistent();
  return model;
}

Engine engine_of(Model model) {
  Build build = compile(std::move(model));
  return Engine(std::make_shared<Engine::Impl>(std::move(build.compiled), std::move(build.live)));
}

}  // namespace

Engine build(Graph graph, const Config& config) {
  const JobFiles job;
  start_build(config);
  Model model{std::make_shared<const Graph>(std::move(graph)), config, {Bindings()}};
  model.custom_ops = gather_custom_ops(config);
  for (const auto& [name, range] : config.dims) {
    if (range.opt) model.preferred_shapes[0].set(name, *range.opt);
  }
  return engine_of(std::move(model));
}

Engine build(const std::string& model, const Config& config) {
  const JobFiles job;
  start_build(config);
  return engine_of(read_model_files(model, config));
}

Engine build(std::span<const std::byte> model, const Config& config) {
  const JobFiles job;
  start_build(config);
  return engine_of(read_model({{}, Bytes::copy(model)}, config));
}

}  // namespace kiln
