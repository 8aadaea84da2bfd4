#pragma once

#include <vector>

#include "plan/compiled.hpp"

namespace kiln {

/// One of `Engine::layers()`: a step, or else its segment's sizing node.
struct PlannedLayer {
  const PlanSegment* segment;
  const Step* step;
};

inline std::vector<PlannedLayer> planned_layers(const Compiled& compiled) {
  std::vector<PlannedLayer> layers;
  for (const PlanSegment& segment : compiled.plan->segments) {
    if (segment.sizing) layers.push_back({&segment, nullptr});
    for (const Step& step : segment.steps) layers.push_back({&segment, &step});
  }
  return layers;
}

/// Another graph on the same device as `like`.
inline std::shared_ptr<const Compiled> compile_like(const Compiled& like, Graph graph, int optimization_level) {
  const Config& settings = like.model.config;
  Model model{std::make_shared<const Graph>(std::move(graph)), {.device = like.backend().name()}};
  model.config.optimization_level = optimization_level;
  model.config.threads = settings.threads;
  model.custom_ops = like.model.custom_ops;
  model.config.fallback = settings.fallback;
  model.config.timing_cache = settings.timing_cache;
  if (settings.precision == Precision::kTf32) model.config.precision = settings.precision;
  return std::make_shared<const Compiled>(std::move(model));
}

}  // namespace kiln
