#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/backend.hpp"
#include "kiln/custom_op.hpp"
#include "precision/faint_limits.hpp"
#include "support/files.hpp"

namespace kiln {

class LoadedFile;

/// What an engine is on every device.
struct Model {
  std::shared_ptr<const Graph> graph;  ///< Optimised, with its precisions decided.
  Config config;
  /// Sizes to tune for: `opt` first, then those of the samples. A symbol may be missing.
  std::vector<Bindings> preferred_shapes = {};
  bool inputs_by_name_only = false;
  std::vector<std::string> stored_weights = {};  ///< See ReadContext.
  std::map<std::string, std::string> metadata = {};
  /// The weights that a refit cannot change, each with a checksum, and those that have no effect, sorted.
  std::map<std::string, std::uint64_t> fixed_weights = {};
  std::vector<std::string> unused_weights = {};
  /// What `signature_of` gave for the graph as it was read. Empty in an engine of release 0.1.
  std::vector<std::uint64_t> source_signature = {};
  /// That graph without its weights, if a refit may have to calibrate it again.
  std::shared_ptr<const Graph> source = {};
  /// After a refit without data: the `RangeFit` of the weights that were calibrated.
  std::vector<double> fitting_inputs = {}, calibrated_losses = {};
  PrecisionReport report = {};
  std::vector<FaintLimit> faint_limits = {};
  std::vector<CustomOp> custom_ops = {};          ///< Those of `config`, with those of its plugins.
  std::shared_ptr<LoadedFile> file = {};          ///< Where the constants lie, if the model was loaded from a file.
  std::map<std::string, Shape> absent_axes = {};  ///< See ReadContext.
  /// How many sessions there have been, refits included, so that each draws random numbers of its own.
  std::shared_ptr<std::atomic<std::uint64_t>> sessions = std::make_shared<std::atomic<std::uint64_t>>();
};

/// The kernels that were chosen for one device.
struct SavedKernels {
  std::string device, fingerprint;
  KernelCache cache;
};

}  // namespace kiln
