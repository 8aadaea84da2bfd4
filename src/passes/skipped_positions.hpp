// What token packing may leave out, given a mask of [batch, length] that is zero at padding.
#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// Which padding is skipped. The last two serve a model that reads one end of each row, such as its first token: they
/// skip only in rows whose real tokens are all together at that end, and compute other rows whole.
enum class Skipping { kAnywhere, kAfterTokens, kBeforeTokens };

/// Both are bools of the mask's shape.
Value padded_positions(Builder& b, Value mask);
Value skipped_positions(Builder& b, Value mask, Skipping skipping);

/// By node: whether it brings the mask to something that ranks tokens, as the -1e9 before a maximum does. Such a node
/// runs on whole sequences, since its padded positions must not be zero.
std::vector<bool> masks_for_ranking(const Graph& graph, Value mask);

/// The graph with its `skipped_positions` all false.
Graph keeping_all_tokens(const Graph& packed, Evaluator evaluator);

}  // namespace kiln
