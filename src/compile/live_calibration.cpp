#include "compile/live_calibration.hpp"

#include "compile/optimize_model.hpp"
#include "engine_file/engine_file.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// One batch of fewer samples than this, given again and again, is a warm-up.
constexpr std::int64_t kFewestRepeatedSamples = 16;

}  // namespace

LiveCalibration::LiveCalibration(const Model& model)
    : iterations_(model.config.calibration_iters), source_(self_contained(model)), census_(*source_.graph) {
  check_precision_settings(*model.graph, model.config);
  calibration_ =
      std::make_unique<Calibration>(*source_.graph, model.config, pass_context_for(model), precision_host_for(model));
  calibration_->read_sources();
}

void LiveCalibration::observe(const Batch& batch) {
  Feed feed;
  for (const NamedTensor& input : batch) feed.push_back(input.tensor);
  if (census_.note(feed) == SampleCensus::Novelty::kNew) calibration_->observe(batch);
}

std::shared_ptr<const Compiled> LiveCalibration::finish(const Compiled& wide) {
  if (calibration_->batches() == 0) {
    refuse("calibration has seen no input yet, other than constant ones; run the engine on real data first");
  }
  if (calibration_->batches() == 1 && census_.saw_repeat() && census_.distinct() < kFewestRepeatedSamples &&
      !has_enough()) {
    refuse("calibration has seen only one input, repeated as in a warm-up; run the engine on real data first");
  }
  Model model = decided_model(source_, calibration_->finish());
  model.config.device = wide.kernels.device;
  return std::make_shared<const Compiled>(self_contained(model));
}

}  // namespace kiln
