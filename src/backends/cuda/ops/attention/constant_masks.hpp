// The spans of key_spans.cuh, found in the build for a mask that no run changes.
#pragma once

#include "backends/cuda/ops/attention/bias_place.hpp"

namespace kiln::cuda {

/// A key with this bias or less has no weight beside one with none, whatever their scores are.
double hiding_bias(const Node& attention);

/// Of a mask in the shape of the scores: [batch or 1, queries or 1].
Shape mask_rows(const Operand& mask);
/// For a mask that is a literal, or a Map of literals each of which varies with the key alone or not with it. Nothing
/// unless every row has a span.
std::optional<Tensor> constant_spans(const Node& attention);

}  // namespace kiln::cuda
