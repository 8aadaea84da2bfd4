// Every pass, one a file. passes.cpp names them and sets their order.
#pragma once

#include "passes/passes.hpp"

namespace kiln {

Graph eliminate_dead_code(const Graph& graph, const PassContext& context);
Graph fold_constants(const Graph& graph, const PassContext& context);
/// The same, but the quantised weights of a product stay quantised, so that it can still become an integer product.
Graph fold_constants_but_quantized(const Graph& graph, const PassContext& context);
Graph eliminate_common_subexpressions(const Graph& graph, const PassContext& context);
Graph simplify_algebra(const Graph& graph, const PassContext& context);
Graph cancel_transposes(const Graph& graph, const PassContext& context);
Graph recognize_norms(const Graph& graph, const PassContext& context);
Graph recognize_gelu(const Graph& graph, const PassContext& context);
Graph recognize_softmax(const Graph& graph, const PassContext& context);
Graph fuse_logarithms(const Graph& graph, const PassContext& context);
Graph keep_erf_tails(const Graph& graph, const PassContext& context);
Graph recognize_attention(const Graph& graph, const PassContext& context);
Graph recognize_causal_masks(const Graph& graph, const PassContext& context);
Graph share_key_heads(const Graph& graph, const PassContext& context);
Graph recognize_rotary_embeddings(const Graph& graph, const PassContext& context);
Graph eliminate_gathers(const Graph& graph, const PassContext& context);
Graph hoist_slices(const Graph& graph, const PassContext& context);
Graph keep_channels_last(const Graph& graph, const PassContext& context);
Graph sink_reshapes(const Graph& graph, const PassContext& context);
Graph fold_pads(const Graph& graph, const PassContext& context);
Graph fold_scales(const Graph& graph, const PassContext& context);
Graph split_gates(const Graph& graph, const PassContext& context);
Graph merge_projections(const Graph& graph, const PassContext& context);
Graph fuse_epilogues(const Graph& graph, const PassContext& context);
Graph fuse_elementwise(const Graph& graph, const PassContext& context);

}  // namespace kiln
