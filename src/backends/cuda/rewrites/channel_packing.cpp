// Rebuilds the layers for the layouts that channel_layouts.hpp has chosen.
#include "backends/cuda/rewrites/channel_layouts.hpp"
#include "backends/cuda/rewrites/rewrites.hpp"
#include "backends/reference/reference.hpp"
#include "passes/match.hpp"

namespace kiln::cuda {
namespace {

Value picked(Builder& b, Value constant, int axis, const Ints& indices) {
  const Value list = b.literal(Tensor::from_ints(DType::kInt64, {std::ssize(indices)}, indices));
  return b.fold(op::Gather{axis}, {constant, list})[0];
}

/// With zeros for the padding.
Value weights_to_read(Builder& b, Value weights, const Ints& channels) {
  Ints column = static_sizes(weights.shape()), indices = channels;
  for (std::size_t i = 1; i < channels.size(); ++i) {
    if (channels[i] == channels[i - 1]) indices[i] = column.back();
  }
  column.back() = 1;
  const int axis = weights.rank() - 1;
  const Value zeros = b.literal(Tensor::zeros(weights.dtype(), column));
  return picked(b, b.fold(op::Concat{axis}, {weights, zeros})[0], axis, indices);
}

class ChannelPacker {
 public:
  explicit ChannelPacker(std::unordered_map<Value, ChannelLayout> layouts) : layouts_(std::move(layouts)) {}

  /// A layer whose result gets a layout is also copied as it is, and that copy is left without a reader.
  Replacement rebuild(Rewriter& rewriter, const Node& node) {
    if (node.results.size() != 1) return {};
    const bool mixes = mixes_channels(node), reads_packed = mixes && layouts_.contains(node.inputs[0]);
    const auto layout = layouts_.find(node.output());
    const bool is_packed = layout != layouts_.end() && layout->second.pieces[0].stored == node.output();
    if (!is_packed && !reads_packed) return {};
    Builder& b = rewriter.builder();
    std::vector<Value> operands = rewriter.operands(node);
    if (reads_packed) {
      operands[0] = packed(b, node.inputs[0]);
      operands[1] = weights_to_read(b, operands[1], layouts_.at(node.inputs[0]).channels);
    }
    if (!is_packed) return {b.add(node.op, operands)};
    const Ints& channels = layout->second.channels;
    for (std::size_t i = mixes ? 1 : 0; i < operands.size(); ++i) {
      if (layouts_.contains(node.inputs[i])) {
        operands[i] = packed(b, node.inputs[i]);
      } else if (i == 1 && is_product(node.op)) {
        operands[i] = picked(b, operands[i], 0, channels);
      } else if (operands[i].rank() > 0 && operands[i].dim(-1) != 1) {
        operands[i] = picked(b, operands[i], operands[i].rank() - 1, channels);
      }
    }
    Op op = node.op;
    if (const auto* conv = op.as<op::Conv>(); conv && !mixes) {
      op = op::Conv{conv->window, std::ssize(channels), conv->pad_value, conv->epilogue};
    }
    packed_[node.output()] = b.add(op, operands);
    return {};
  }

 private:
  Value packed(Builder& b, Value old) {
    if (packed_.contains(old)) return packed_.at(old);
    const std::vector<SourceNode> reader = b.sources();
    b.set_sources(old.node().sources);
    std::vector<Value> parts;
    for (const ChannelLayout::Piece& piece : layouts_.at(old).pieces) {
      parts.push_back(narrow(b, packed_.at(piece.stored), -1, piece.start, piece.size));
    }
    const Value joined = packed_[old] = parts.size() == 1 ? parts[0] : concat(b, parts, -1);
    b.set_sources(reader);
    return joined;
  }

  std::unordered_map<Value, ChannelLayout> layouts_;
  std::unordered_map<Value, Value> packed_;
};

}  // namespace

std::optional<Graph> pack_channels(const Graph& graph, const Reporter& reporter) {
  std::unordered_map<Value, ChannelLayout> layouts = choose_channel_layouts(graph, reporter);
  if (layouts.empty()) return std::nullopt;
  ChannelPacker packer(std::move(layouts));
  return rewrite(graph, reference::evaluate, std::bind_front(&ChannelPacker::rebuild, &packer));
}

}  // namespace kiln::cuda
