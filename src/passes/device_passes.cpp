#include "passes/device_passes.hpp"

#include <algorithm>

#include "passes/passes.hpp"

namespace kiln {
namespace {

using enum DevicePass;

constexpr DevicePassInfo kDevicePasses[] = {
    {kByteFunctionFusion, "byte_function_fusion", "CPU: joins element-wise steps from bytes to bytes into one table"},
    {kAttentionPacking, "attention_packing", "GPU: under padding_mask, runs attention on the packed tokens"},
    {kViewUntangling, "view_untangling", "GPU: moves a Reshape that would be a copy past a Slice or a MatMul"},
    {kChannelPacking, "channel_packing", "GPU: folds channel shuffles, splits and odd channel counts into weights"},
    {kUpsamplingFolding, "upsampling_folding", "GPU: runs a 3x3 convolution of doubled pixels on the small image"},
    {kConcatChaining, "concat_chaining",
     "CPU and H100: builds a Concat on an earlier one that joins its leading parts"},
    {kConcatOutputFusion, "concat_output_fusion", "GPU: lets kernels write their parts straight into a Concat"},
    {kFollowerFusion, "follower_fusion", "GPU: ends a norm, softmax, reduction or attention with element-wise work"},
    {kExcitationFusion, "excitation_fusion", "GPU: computes a squeeze-and-excite gate in the kernel that applies it"},
    {kResidualFusion, "residual_fusion", "GPU: computes a residual sum in the norm that reads it first"},
    {kAppendFusion, "append_fusion", "GPU: makes an attention's queries and appends to its caches in one kernel"},
    {kBiasFusion, "bias_fusion", "GPU: computes an attention's bias where it is added to the scores"},
    {kNormFusion, "norm_fusion", "GPU: normalises the rows of a matrix-vector product as it loads them"},
    {kNormOutputFusion, "norm_output_fusion", "H100: normalises a GEMM's rows in its own kernel, where that wins"},
    {kPoolFusion, "pool_fusion", "H100: max-pools a convolution's result in its own kernel, where that wins"},
    {kChainFusion, "chain_fusion", "H100: runs two or three GEMMs back to back in one kernel, where that wins"},
    {kConcatInputFusion, "concat_input_fusion", "H100: lets a convolution read both parts of a Concat in place"},
    {kDepthwiseFusion, "depthwise_fusion", "Runs a depthwise convolution and the pointwise ones around it together"},
    {kPrologueFusion, "prologue_fusion", "CPU and H100: does element-wise work as a convolution copies its input"},
    {kShortcutFusion, "shortcut_fusion", "H100: accumulates a shortcut's GEMM in the GEMM that it is added to"},
    {kGateFusion, "gate_fusion", "H100: computes both halves of a gated layer in one kernel, where that wins"},
    {kProducerFusion, "producer_fusion", "GPU: computes element-wise work, gathers and pools where they are read"},
    {kConcatAliasing, "concat_aliasing", "Places a Concat's parts inside its result, so that none is copied"},
    {kRowSkipping, "row_skipping", "GPU: under padding_mask, lets kernels read the count of tokens, so no run waits"},
};

}  // namespace

std::span<const DevicePassInfo> device_passes() { return kDevicePasses; }

std::string_view name_of(DevicePass pass) {
  return std::ranges::find(kDevicePasses, pass, &DevicePassInfo::pass)->name;
}

bool is_enabled(DevicePass pass, const Config& config) {
  return std::ranges::none_of(config.disable_passes,
                              [&](const std::string& typed) { return plain_pass_name(typed) == name_of(pass); });
}

}  // namespace kiln
