#pragma once

#include <memory>

#include "plan/compiled.hpp"
#include "precision/calibration.hpp"

namespace kiln {

/// Calibration on the inputs of an engine's first runs. Not thread-safe.
class LiveCalibration {
 public:
  explicit LiveCalibration(const Model& model);

  std::shared_ptr<const Graph> fp32_graph() const { return std::make_shared<const Graph>(calibration_->fp32_graph()); }
  /// Passes over a warm-up call: a batch with no new sample.
  void observe(const Batch& batch);
  bool has_enough() const { return iterations_ && calibration_->batches() >= *iterations_; }
  /// The INT8 engine that takes the place of `wide`.
  std::shared_ptr<const Compiled> finish(const Compiled& wide);

 private:
  std::optional<std::int64_t> iterations_;
  Model source_;
  std::unique_ptr<Calibration> calibration_;
  SampleCensus census_;
};

}  // namespace kiln
