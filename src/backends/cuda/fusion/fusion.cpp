#include "backends/cuda/fusion/fusion.hpp"

namespace kiln::cuda {

std::vector<FusionPass> fusion_passes(const Device& device) {
  using enum DevicePass;
  const auto pass = [&device](DevicePass name, void (*run)(Fuser&, const Device&)) {
    return FusionPass{name, [&device, run](Fuser& fuser) { run(fuser, device); }};
  };
  return {
      pass(kConcatOutputFusion, fuse_concat_output),
      pass(kFollowerFusion, fuse_follower),
      pass(kExcitationFusion, fuse_excitation),
      pass(kResidualFusion, fuse_residual),
      pass(kAppendFusion, fuse_appends),
      pass(kBiasFusion, fuse_bias),
      pass(kNormFusion, fuse_matvec_norm),
      pass(kNormOutputFusion, fuse_norm_output),
      pass(kPoolFusion, fuse_pool),
      pass(kChainFusion, fuse_chain),
      pass(kConcatInputFusion, fuse_concat_input),
      pass(kDepthwiseFusion, fuse_depthwise),
      pass(kPrologueFusion, fuse_repack_prologue),
      pass(kShortcutFusion, fuse_shortcut),
      pass(kGateFusion, fuse_gate),
      pass(kProducerFusion, fuse_producers),
  };
}

}  // namespace kiln::cuda
