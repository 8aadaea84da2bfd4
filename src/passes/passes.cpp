#include <algorithm>

#include "passes/device_passes.hpp"
#include "passes/match.hpp"
#include "passes/reading_choices.hpp"
#include "passes/rules.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr Pass kDeadCode{"dead_code_elimination", "Drops nodes that lead to no output", eliminate_dead_code};
constexpr Pass kFolding{"constant_folding", "Computes what depends on constants alone", fold_constants};
constexpr Pass kEarlyFolding{kFolding.name, kFolding.description, fold_constants_but_quantized};
constexpr Pass kSubexpressions{"common_subexpression_elimination", "Computes equal nodes once",
                               eliminate_common_subexpressions};
constexpr Pass kAlgebra{"algebraic_simplification", "Drops identities and picks cheaper forms of single ops",
                        simplify_algebra};
constexpr Pass kCancellation{"transpose_cancellation", "Merges and cancels transposes and reshapes", cancel_transposes};
constexpr Pass kNorms{"norm_recognition", "Finds spelled-out LayerNorm, RMSNorm and GroupNorm", recognize_norms};
constexpr Pass kGelus{"gelu_recognition", "Finds spelled-out GELU, by erf or tanh", recognize_gelu};
constexpr Pass kSoftmaxes{"softmax_recognition", "Finds spelled-out Softmax and LogSoftmax", recognize_softmax};
constexpr Pass kLogarithms{"log_fusion", "Takes the Log of a Softmax or Sigmoid without underflow", fuse_logarithms};
constexpr Pass kErfTails{"erfc_recognition", "Computes 1 - Erf without cancellation", keep_erf_tails};
constexpr Pass kAttentions{"attention_recognition", "Finds spelled-out attention, with its scale and masks",
                           recognize_attention};
constexpr Pass kCausalMasks{"causal_mask_recognition", "Makes attention causal where its mask hides later keys",
                            recognize_causal_masks};
constexpr Pass kKeyHeads{"key_head_sharing", "Lets attention share key heads that the model repeats", share_key_heads};
constexpr Pass kRotations{"rotary_recognition", "Makes a rotary embedding one element-wise kernel",
                          recognize_rotary_embeddings};
constexpr Pass kGathers{"gather_elimination", "Turns gathers of consecutive positions into views", eliminate_gathers};
constexpr Pass kSlices{"slice_hoisting", "Computes only the rows that are read, such as a class token", hoist_slices};
constexpr Pass kLayout{"channels_last", "Keeps activations channels-last between convolutions", keep_channels_last};
constexpr Pass kReshapes{"reshape_sinking", "Moves reshapes out of the way of fusion", sink_reshapes};
constexpr Pass kPads{"pad_folding", "Moves padding into convolutions and pools", fold_pads};
constexpr Pass kScales{"scale_folding", "Folds BatchNorm and other scales into weights and biases", fold_scales};
constexpr Pass kGates{"gate_splitting", "Splits a dense layer whose halves gate each other", split_gates};
constexpr Pass kProjections{"projection_merging", "Joins matrix products of one input, such as Q, K and V",
                            merge_projections};
constexpr Pass kEpilogues{"epilogue_fusion", "Runs element-wise work on a product's accumulators", fuse_epilogues};
constexpr Pass kElementwise{"elementwise_fusion", "Joins element-wise ops into one kernel", fuse_elementwise};

Graph run_in_order(std::initializer_list<Pass> passes, const Graph& graph, const PassContext& context) {
  std::optional<Graph> current;
  for (const Pass& pass : passes) {
    if (std::count(context.disabled.begin(), context.disabled.end(), pass.name) != 0) continue;
    current = with_context([&] { return format("in the pass {}", pass.name); },
                           [&] {
                             return transform_with_subgraphs(current ? *current : graph, context.evaluator,
                                                             [&](const Graph& g) { return pass.run(g, context); });
                           });
    if (context.after_pass) context.after_pass(pass.name, *current);
  }
  return current ? std::move(*current) : copy_graph(graph, context.evaluator);
}

}  // namespace

std::vector<Pass> all_passes() {
  return {kDeadCode,  kFolding,    kSubexpressions, kAlgebra,    kGathers,     kCancellation, kNorms,     kGelus,
          kSoftmaxes, kLogarithms, kErfTails,       kAttentions, kCausalMasks, kLayout,       kReshapes,  kKeyHeads,
          kRotations, kPads,       kScales,         kGates,      kProjections, kSlices,       kEpilogues, kElementwise};
}

std::string plain_pass_name(std::string_view typed) {
  std::string name = lowercase(typed);
  if (name.ends_with("_pass")) name.resize(name.size() - 5);
  return name;
}

std::vector<std::string> resolve_pass_names(const std::vector<std::string>& names) {
  std::vector<std::string> known, resolved;
  known.emplace_back(kCacheAppending.name);
  for (const Pass& pass : all_passes()) known.emplace_back(pass.name);
  for (const DevicePassInfo& pass : device_passes()) known.emplace_back(pass.name);
  for (const std::string& typed : names) {
    const std::string name = plain_pass_name(typed);
    if (std::count(known.begin(), known.end(), name) == 0) {
      refuse("there is no pass named '{}'.{} The passes are: {}", printable(typed), suggestion(name, known),
             join(known));
    }
    resolved.push_back(name);
  }
  return resolved;
}

Graph simplify(const Graph& graph, const PassContext& context) {
  // Cancellation goes before folding, so that a weight that is also read transposed is not stored twice.
  return run_in_order(
      {kDeadCode,       kCancellation, kSubexpressions, kEarlyFolding,   kGathers,        kAlgebra,      kCancellation,
       kSubexpressions, kNorms,        kGelus,          kSoftmaxes,      kLogarithms,     kErfTails,     kAttentions,
       kAlgebra,        kCausalMasks,  kKeyHeads,       kSubexpressions, kLayout,         kCancellation, kReshapes,
       kCancellation,   kKeyHeads,     kRotations,      kCancellation,   kSubexpressions, kEarlyFolding, kPads,
       kScales,         kGates,        kProjections,    kSlices},
      graph, context);
}

Graph fuse(const Graph& graph, const PassContext& context) {
  return run_in_order({kSubexpressions, kFolding, kEpilogues, kElementwise}, graph, context);
}

Graph optimize(const Graph& graph, const PassContext& context) { return fuse(simplify(graph, context), context); }

}  // namespace kiln
