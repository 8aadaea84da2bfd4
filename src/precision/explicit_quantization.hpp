#pragma once

#include "precision/precision.hpp"

namespace kiln {

/// Whether the model brings scales of its own.
bool is_quantized(const Graph& graph);
bool has_quantized_products(const Graph& graph);

/// Turns each product between Dequantize nodes into an INT8 or FP8 product, and runs pools, concatenations and views
/// between a Dequantize and a Quantize on the stored values. The 8-bit weights of other MatMuls stay packed. Takes a
/// graph that is simplified but not fused.
Graph lower_explicit_quantization(const Graph& graph, const Config& config, const PassContext& context);

}  // namespace kiln
