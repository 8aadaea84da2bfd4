#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine_file/model.hpp"
#include "plan/plan.hpp"

namespace kiln {

/// A model planned for a device. It never changes: a refit makes another.
struct Compiled {
  /// Chooses kernels anew, timing them as `model.config` allows; or, given `saved`, takes those without timing.
  explicit Compiled(Model model, std::optional<SavedKernels> saved = {});
  /// Another model with the plan of `planned`, whose weights have been overwritten with its own.
  Compiled(Model model, std::shared_ptr<const Compiled> planned);
  Compiled(const Compiled&) = delete;
  Compiled& operator=(const Compiled&) = delete;

  Model model;
  StateLayout state;
  SavedKernels kernels;
  bool replanned = false;
  Bindings optimal_sizes;
  bool runs_at_optimal_sizes = true;
  std::shared_ptr<const Compiled> plan_owner;  ///< If the plan is another's, whose kernel cache it refers to.
  std::shared_ptr<Devices> devices;
  std::shared_ptr<const Plan> plan;

  const Backend& backend() const { return (*devices)[Place::kDevice]; }
};

inline Reporter reporter_of(const Config& config) { return {config.log, config.progress}; }

}  // namespace kiln
