// The names of the passes that run for one device, as it plans a graph. The back ends and src/plan hold their rules.
#pragma once

#include <span>
#include <string_view>

#include "kiln/config.hpp"

namespace kiln {

/// In the order in which they run.
enum class DevicePass {
  kByteFunctionFusion,
  kAttentionPacking,
  kViewUntangling,
  kChannelPacking,
  kUpsamplingFolding,
  kConcatChaining,
  kConcatOutputFusion,
  kFollowerFusion,
  kExcitationFusion,
  kResidualFusion,
  kAppendFusion,
  kBiasFusion,
  kNormFusion,
  kNormOutputFusion,
  kPoolFusion,
  kChainFusion,
  kConcatInputFusion,
  kDepthwiseFusion,
  kPrologueFusion,
  kShortcutFusion,
  kGateFusion,
  kProducerFusion,
  kConcatAliasing,
  kRowSkipping,
};

struct DevicePassInfo {
  DevicePass pass;
  std::string_view name, description;
};

std::span<const DevicePassInfo> device_passes();
std::string_view name_of(DevicePass pass);
/// Whether `disable_passes` leaves it to run.
bool is_enabled(DevicePass pass, const Config& config);

}  // namespace kiln
