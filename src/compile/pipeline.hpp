#pragma once

#include <memory>

#include "compile/live_calibration.hpp"
#include "plan/compiled.hpp"

namespace kiln {

struct Build {
  std::shared_ptr<const Compiled> compiled;
  std::unique_ptr<LiveCalibration> live;  ///< If set, `compiled` answers in FP32 until this has finished.
};

/// Takes a model, as `read_model` gives it, through every stage of a build.
Build compile(Model model);

}  // namespace kiln
