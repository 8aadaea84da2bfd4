// A refit keeps the addresses of a GPU's weights, so that CUDA graphs stay valid, those that the caller captured too.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/compiled.hpp"

namespace kiln {

/// All that an engine has copied to its GPU, which this keeps alive.
struct DeviceWeights {
  /// Empty on the host.
  static std::optional<DeviceWeights> of(const Compiled& compiled);

  /// Whether the same kernels have packed both in the same way.
  bool has_layout_of(const DeviceWeights& other) const;
  bool has_memory_of(const DeviceWeights& other) const;

  std::vector<WeightBlock> blocks;
  std::vector<std::string> kernels;
};

/// Whether runs read no weight on the host, so that overwriting those on the GPU is a whole refit.
bool reads_only_device_weights(const Plan& plan);

/// Copies the weights of `fresh` over each of `targets`, once the device is idle. No run may start meanwhile.
void overwrite_weights(std::span<const DeviceWeights> targets, const DeviceWeights& fresh, const Backend& backend);

}  // namespace kiln
