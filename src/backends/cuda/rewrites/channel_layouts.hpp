// Follows each channel from the convolution that makes it to those that read it, and chooses where it is stored.
//
// A *lane* is one channel on its way through the layers that treat channels one by one. Lanes that are in the same
// tensors form a *bundle*. Every tensor holds its bundles in one order, each padded to whole vectors, so a tensor that
// is pieced together from others is a Concat of aligned slices.
#pragma once

#include <unordered_map>
#include <vector>

#include "ir/graph.hpp"
#include "support/reporter.hpp"

namespace kiln::cuda {

struct ChannelLayout {
  struct Piece {
    Value stored;  ///< The result of a layer.
    std::int64_t start = 0, size = 0;
  };

  /// For each place, the tensor's channel that it holds. Padding repeats the channel before it.
  Ints channels;
  std::vector<Piece> pieces;
};

/// For the results and operands of layers that gain by a new layout.
std::unordered_map<Value, ChannelLayout> choose_channel_layouts(const Graph& graph, const Reporter& reporter);

/// Whether it is a Conv of floats, each of whose results reads every channel, by constant weights.
bool mixes_channels(const Node& node);

}  // namespace kiln::cuda
