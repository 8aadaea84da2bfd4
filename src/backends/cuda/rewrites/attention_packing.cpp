// The attention_packing pass. It undoes the copies that passes/token_packing.cpp puts around each Attention.
#include <unordered_map>

#include "backends/cuda/rewrites/rewrites.hpp"
#include "backends/operand.hpp"
#include "backends/reference/reference.hpp"
#include "passes/match.hpp"
#include "passes/passes.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

/// What `Where(is_padding, fill, value)` chooses from, if `chosen` is that. Passes may have merged it with other work.
Value unless_padding(Value chosen, Value is_padding) {
  const bool matches = chosen.as<op::Where>() && dense(chosen.input(0)).buffer == dense(is_padding).buffer;
  return matches ? chosen.input(2) : Value();
}

/// The operands of an Attention, before they were put back in their sequences.
struct PackedOperands {
  std::vector<Value> heads;  ///< [rows, heads, size]
  Value slots, is_padding, bias;

  static std::optional<PackedOperands> of(const Node& attention, const Dim& rows) {
    const Value bias = attention.inputs[3];
    if (!bias.as<op::Where>()) return std::nullopt;
    PackedOperands packed{.is_padding = bias.input(0), .bias = bias.input(2)};
    for (const Value input : std::span(attention.inputs).first(3)) {
      const Value gathered = unless_padding(dense(input).buffer, packed.is_padding);
      if (!gathered || !gathered.as<op::Gather>() || gathered.input(0).dim(0) != rows) return std::nullopt;
      packed.heads.push_back(gathered.input(0));
      packed.slots = gathered.input(1);
    }
    return packed;
  }
};

class AttentionPacker {
 public:
  explicit AttentionPacker(const Reporter& reporter) : reporter_(reporter) {}

  bool has_packed() const { return !key_biases_.empty(); }

  Replacement replace(Rewriter& rewriter, const Node& node) {
    if (!node.op.is<op::Gather>()) return {};
    const Node& old = dense(node.inputs[0]).buffer.node();
    const auto* padded = old.op.as<op::Attention>();
    if (padded == nullptr || !padded->padded) return {};
    const std::optional<PackedOperands> found = PackedOperands::of(old, node.output().dim(0));
    if (!found) return decline(old, "its operands are not plain packed tokens");
    const Value bias = found->bias, sources = rewriter[node.inputs[1]];
    if (bias.dim(1) != 1 || bias.dim(2) != 1) return decline(old, "its bias depends on the head or the query");
    Builder& b = rewriter.builder();
    b.set_sources({});
    std::vector<Value> operands;
    for (const Value heads : found->heads) operands.push_back(unsqueeze(b, rewriter[heads], {0}));
    Value& key_bias = key_biases_[bias];
    if (!key_bias) key_bias = gather(b, reshape(b, rewriter[bias], found->slots.shape()), sources, 0);
    Value& spans = spans_[padded->causal];
    const Shape tokens = {old.output().dim(0), old.output().dim(1)};
    if (!spans) {
      spans = spans_of_rows(b, reshape(b, rewriter[found->is_padding], tokens), rewriter[found->slots], sources,
                            padded->causal);
    }
    operands.insert(operands.end(), {key_bias, spans});
    b.set_sources(old.sources);
    const op::Attention packed{.scale = padded->scale,
                               .zero_hidden = true,
                               .softcap = padded->softcap,
                               .longest_span = tokens[1],
                               .selects = padded->selects,
                               .selected_bias = padded->selected_bias};
    return {reshape(b, b.add(packed, operands), node.output().shape())};
  }

 private:
  Replacement decline(const Node& attention, std::string_view reason) const {
    reporter_.debug(format("attention_packing keeps the padding of {}: {}", attention.describe(), reason));
    return {};
  }

  /// The rows that each one sees. Those that only round the count up see none, or their tile's keys would be all.
  static Value spans_of_rows(Builder& b, Value is_padding, Value slots, Value sources, bool causal) {
    const auto row_number = [&](double row) { return scalar(b, DType::kInt32, row); };
    const Value rows = cast(b, reshape(b, slots, is_padding.shape()), DType::kInt32), beyond = row_number(1 << 30);
    const Value first = reduce(b, ReduceFn::kMin, where(b, is_padding, beyond, rows), {1}, false);
    const Value sequence = divide(b, sources, dim_scalar(b, is_padding.dim(1))), own = b.add(op::Iota{sources.dim(0)});
    const Value last =
        causal ? cast(b, own, DType::kInt32) : gather(b, reduce(b, ReduceFn::kMax, rows, {1}, false), sequence, 0);
    const Value is_token = equal_to(b, gather(b, slots, sources, 0), own);
    return stack(b,
                 {where(b, is_token, gather(b, first, sequence, 0), beyond),
                  where(b, is_token, add(b, last, 1.0), row_number(0))},
                 1);
  }

  const Reporter& reporter_;
  std::unordered_map<Value, Value> key_biases_;  ///< By the old bias.
  Value spans_[2];                               ///< By whether they are causal.
};

}  // namespace

std::optional<Graph> pack_attention(const Graph& graph, const BackendOptions& options) {
  if (options.config.padding_mask.empty()) return std::nullopt;
  AttentionPacker packer(options.reporter);
  const Graph packed = rewrite(graph, reference::evaluate, std::bind_front(&AttentionPacker::replace, &packer));
  if (!packer.has_packed()) return std::nullopt;
  return fuse(packed, {reference::evaluate, {}, resolve_pass_names(options.config.disable_passes)});
}

}  // namespace kiln::cuda
