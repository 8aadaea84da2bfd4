// The bias_fusion pass.
#include <algorithm>

#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/ops/attention/bias_place.hpp"
#include "passes/match.hpp"

namespace kiln::cuda {
namespace {

/// This bounds the size of a kernel's code, which holds the bias's for each score of a tile.
constexpr std::size_t kMostBiasNodes = 8;

Objection objection_to_computing(const Fuser& fuser, const BiasPlace& place, const Node& reader, const Dim& scores) {
  const Value value = place.window.buffer;
  const Node* user = fuser.graph().only_user(value);
  while (user != nullptr && user != &reader && is_view(user->op)) user = fuser.graph().only_user(user->output());
  if (user != &reader || fuser.lowering().is_needed(value)) return "another node reads its result";
  if (std::ranges::count(reader.inputs, value, [](Value input) { return strided(input).buffer; }) > 1) {
    return "its result is read twice";
  }
  Dim distinct = 1;
  for (const Digit& digit : place.digits) distinct = distinct * digit.size;
  if (distinct != scores) return "its work would be repeated for each use of an element";
  return fuser.region().members().size() < kMostBiasNodes ? "" : "the kernel is large enough";
}

void offer_bias(Fuser& fuser, const BiasPlace& place, const Node& reader, const Dim& scores) {
  const Node& node = place.window.buffer.node();
  const std::optional<std::vector<BiasPlace>> operands = operand_places(place);
  if (!operands || !fuser.offer(node, reader, [&] { return objection_to_computing(fuser, place, reader, scores); }))
    return;
  // A gather's data is read at places that only the run knows.
  for (const BiasPlace& operand : std::span(*operands).subspan(node.op.is<op::GatherElements>() ? 1 : 0)) {
    offer_bias(fuser, operand, node, scores);
  }
}

}  // namespace

void fuse_bias(Fuser& fuser, const Device& /*device*/) {
  for (const Node* node : fuser.region().nodes()) {
    const auto* attention = node->op.as<op::Attention>();
    if (attention == nullptr || attention->cached || node->inputs.size() != 4) continue;
    offer_bias(fuser, place_of_bias(*node), *node, product(scores_shape(*node)));
  }
}

}  // namespace kiln::cuda
