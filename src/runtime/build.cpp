#include "runtime/build.hpp"

#include <algorithm>

#include "runtime/custom_ops.hpp"
#include "runtime/describe.hpp"
#include "runtime/engine_file.hpp"
#include "runtime/engine_impl.hpp"
#include "runtime/optimize_model.hpp"
#include "runtime/partition.hpp"
#include "runtime/read_model.hpp"
#include "runtime/settings.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

void report_segments(const Compiled& compiled) {
  const std::vector<PlanSegment>& segments = compiled.plan->segments;
  const Reporter reporter = reporter_of(compiled.model.config);
  const bool uses_framework = std::ranges::any_of(segments, &PlanSegment::in_framework);
  if (compiled.devices->has_fallback() || uses_framework) {
    reporter.warn(format("part of the model runs on the fallback:\n{}", segment_table(compiled)));
  } else if (segments.size() > 1) {
    reporter.info(format("the model runs in {} segments:\n{}", segments.size(), segment_table(compiled)));
  }
}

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

Engine compile(Model model) {
  check_device_works(model.config.device);
  check_exclusions(*model.graph, model.config, reporter_of(model.config));
  std::unique_ptr<LiveCalibration> live;
  if (is_live(model.config)) {
    live = std::make_unique<LiveCalibration>(model);
    model.graph = live->fp32_graph();
  } else {
    model = optimize_model(std::move(model));
  }
  model = self_contained(model);
  auto compiled = std::make_shared<const Compiled>(std::move(model));
  report_segments(*compiled);
  return Engine(std::make_shared<Engine::Impl>(std::move(compiled), std::move(live)));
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
  return compile(std::move(model));
}

Engine build(const std::string& model, const Config& config) {
  const JobFiles job;
  start_build(config);
  return compile(read_model_files(model, config));
}

Engine build(std::span<const std::byte> model, const Config& config) {
  const JobFiles job;
  start_build(config);
  return compile(read_model({{}, Bytes::copy(model)}, config));
}

}  // namespace kiln
