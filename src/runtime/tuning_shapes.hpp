#pragma once

#include <vector>

#include "runtime/model.hpp"

namespace kiln {

struct TuningShapes {
  /// `opt` first. Each binds every symbol, those that only a run finds by a guess.
  std::vector<Bindings> shapes;
  /// Whether the model accepts them. If not, there is only the first, and nothing may be run at it.
  bool runnable = true;
};

TuningShapes choose_tuning_shapes(const Model& model);

}  // namespace kiln
