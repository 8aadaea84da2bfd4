#include "backends/cuda/rewrites/rewrites.hpp"

#include <algorithm>

#include "backends/concat_chaining.hpp"
#include "backends/cuda/ops/lower.hpp"

namespace kiln::cuda {
namespace {

/// Only the wgmma kernel follows a buffer into a larger one. The others read a Concat's parts where they lie.
Objection objection_to_sharing(const Graph& graph, const Node& concat, const Config& config) {
  const auto takes_wgmma = [&](const Node* user) {
    const auto* conv = user->op.as<op::Conv>();
    return conv != nullptr && conv->groups == 1 && uses_tensor_cores(user->inputs[0].dtype(), config);
  };
  const bool joins_channels = concat.op.as<op::Concat>()->axis == concat.output().rank() - 1;
  return joins_channels && std::ranges::all_of(graph.users(concat.output()), takes_wgmma)
             ? ""
             : "a kernel cannot take its result with those strides";
}

}  // namespace

std::optional<Graph> rewrite_layouts(const Graph& graph, const DeviceProperties& gpu, const BackendOptions& options) {
  std::optional<Graph> current;
  const auto apply = [&](DevicePass pass, const auto& run) {
    if (!is_enabled(pass, options.config)) return;
    if (std::optional<Graph> next = run(current ? *current : graph)) current = std::move(next);
  };
  apply(DevicePass::kAttentionPacking, [&](const Graph& g) { return pack_attention(g, options); });
  apply(DevicePass::kViewUntangling, untangle_views);
  apply(DevicePass::kChannelPacking, [&](const Graph& g) { return pack_channels(g, options.reporter); });
  apply(DevicePass::kUpsamplingFolding, [&](const Graph& g) { return fold_upsampling(g, options); });
  if (!gpu.uses_warpgroups()) return current;
  apply(DevicePass::kConcatChaining, [&](const Graph& g) {
    return chain_concats(g, options.reporter,
                         [&](const Node& concat) { return objection_to_sharing(g, concat, options.config); });
  });
  return current;
}

}  // namespace kiln::cuda
