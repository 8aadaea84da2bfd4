#include "runtime/live_calibration.hpp"

#include "runtime/engine_file.hpp"
#include "runtime/optimize_model.hpp"
#include "support/format.hpp"

namespace kiln {

LiveCalibration::LiveCalibration(const Model& model)
    : iterations_(model.config.calibration_iters), source_(self_contained(model)) {
  check_precision_settings(*model.graph, model.config);
  calibration_ =
      std::make_unique<Calibration>(*source_.graph, model.config, pass_context_for(model), precision_host_for(model));
  calibration_->read_sources();
}

std::shared_ptr<const Compiled> LiveCalibration::finish(const Compiled& wide) {
  if (calibration_->batches() == 0) refuse("calibration has seen no input yet; run the engine first");
  Model model = decided_model(source_, calibration_->finish());
  model.config.device = wide.kernels.device;
  return std::make_shared<const Compiled>(self_contained(model));
}

}  // namespace kiln
