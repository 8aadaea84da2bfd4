#include <cmath>

#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// Adds a Pad to `window`, if it only extends the spatial axes.
bool widen_window(Window& window, const op::Pad& pad) {
  if (pad.mode != PadMode::kConstant) return false;
  for (std::size_t axis = 0; axis < pad.begin.size(); ++axis) {
    if (axis == 0 || axis + 1 == pad.begin.size()) {
      if (pad.begin[axis] != 0 || pad.end[axis] != 0) return false;
      continue;
    }
    Dim &begin = window.pads_begin[axis - 1], &end = window.pads_end[axis - 1];
    if (pad.begin[axis].min() < 0 || pad.end[axis].min() < 0 || begin.min() < 0 || end.min() < 0) return false;
    begin = begin + pad.begin[axis];
    end = end + pad.end[axis];
  }
  return true;
}

bool every_window_sees_data(const op::Pool& pool, Value x) {
  for (std::size_t i = 0; i < pool.kernel.size(); ++i) {
    const Dim reach = max(pool.window.pads_begin[i], pool.window.pads_end[i] + pool.overhang[i]);
    if (pool.window.dilations[i] != 1 || reach.max() >= pool.kernel[i]) return false;
    // An axis that may be empty must then have no window at all.
    const Dim padding = pool.window.pads_begin[i] + pool.window.pads_end[i] + pool.overhang[i];
    if (x.shape()[i + 1].min() < 1 && padding.max() >= pool.kernel[i]) return false;
  }
  return true;
}

std::optional<Op> with_padding(const Op& op, const op::Pad& pad, Value x, double fill) {
  if (const auto* old = op.as<op::Conv>()) {
    op::Conv conv = *old;
    if (fill != static_cast<double>(conv.pad_value) || !widen_window(conv.window, pad)) return std::nullopt;
    return conv;
  }
  op::Pool pool = *op.as<op::Pool>();
  const Shape none(pool.kernel.size(), 0);
  const bool had_padding = pool.window.pads_begin != none || pool.window.pads_end != none;
  if (!widen_window(pool.window, pad)) return std::nullopt;
  if (pool.fn == PoolFn::kAverage) {
    if (fill != 0 || (had_padding && !pool.count_padding)) return std::nullopt;
    pool.count_padding = true;
    return pool;
  }
  const bool never_wins = fill == -HUGE_VAL || (fill <= 0 && is(x, UnaryFn::kRelu));
  if (!never_wins || !every_window_sees_data(pool, x)) return std::nullopt;
  return pool;
}

}  // namespace

Graph fold_pads(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if ((!node.op.is<op::Conv>() && !node.op.is<op::Pool>()) || !node.inputs[0].as<op::Pad>()) return {};
    const Value padded = node.inputs[0];
    Facts facts;
    const auto fill = facts.number(padded.input(1));
    const auto op = fill ? with_padding(node.op, *padded.as<op::Pad>(), padded.input(0), *fill) : std::nullopt;
    if (!op) return {};
    facts.pin(rewriter);
    rewriter.absorb(padded.node());
    std::vector<Value> operands = rewriter.operands(node);
    operands[0] = rewriter[padded.input(0)];
    return {reshape(rewriter.builder(), rewriter.builder().add(*op, operands), node.output().shape())};
  });
}

}  // namespace kiln
