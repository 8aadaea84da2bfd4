#include "export/onnx_lowering.hpp"

#include "ir/compose.hpp"
#include "ir/rewrite.hpp"
#include "passes/rules.hpp"
#include "support/numeric.hpp"

namespace kiln::onnx {
namespace {

Value pad_spatially(Builder& b, Value x, Shape begin, Shape end, double fill) {
  for (Shape* pads : {&begin, &end}) {
    pads->insert(pads->begin(), 0);
    pads->emplace_back(0);
  }
  return b.add(op::Pad{PadMode::kConstant, begin, end}, {x, scalar(b, x.dtype(), fill)});
}

/// ONNX's pools take only fixed padding, which must be smaller than the kernel.
bool has_plain_padding(const op::Pool& pool) {
  for (std::size_t i = 0; i < pool.kernel.size(); ++i) {
    for (const Dim& pad : {pool.window.pads_begin[i], pool.window.pads_end[i]}) {
      if (!pad.is_constant() || pad.value() >= pool.kernel[i] || pool.overhang[i] != 0) return false;
    }
  }
  return true;
}

Value pool_after_padding(Builder& b, const op::Pool& pool, Value x) {
  const Shape none(pool.kernel.size(), 0);
  const op::Pool plain{pool.fn, pool.kernel, {pool.window.strides, pool.window.dilations, none, none}, none};
  const auto pooled = [&](Value v, double padding, double overhang) {
    v = pad_spatially(b, v, pool.window.pads_begin, pool.window.pads_end, padding);
    return b.add(plain, {pad_spatially(b, v, none, pool.overhang, overhang)});
  };
  if (pool.fn == PoolFn::kMax) return pooled(x, lowest_of(x.dtype()), lowest_of(x.dtype()));
  Shape plane = x.shape();
  plane.front() = plane.back() = 1;
  return divide(b, pooled(x, 0, 0), pooled(full(b, x.dtype(), plane, 1), pool.count_padding ? 1 : 0, 0));
}

Value pad_symmetrically(Builder& b, const op::Pad& pad, Value x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (pad.begin[axis] == 0 && pad.end[axis] == 0) continue;
    const Dim size = x.dim(axis);
    const Value at = sub(b, b.add(op::Iota{size + pad.begin[axis] + pad.end[axis]}), dim_scalar(b, pad.begin[axis]));
    const Value phase = binary(b, BinaryFn::kMod, at, dim_scalar(b, size * 2));
    x = gather(b, x, minimum(b, phase, sub(b, dim_scalar(b, size * 2 - 1), phase)), axis);
  }
  return x;
}

bool is_layer_norm(const Node& node) {
  const op::Norm& norm = *node.op.as<op::Norm>();
  const Value x = node.inputs[0];
  if (norm.rms || norm.axes != Ints{x.rank() - 1} || node.inputs.size() < 2) return false;
  for (std::size_t i = 1; i < node.inputs.size(); ++i) {
    if (node.inputs[i].shape() != Shape{x.dim(-1)}) return false;
  }
  return true;
}

std::vector<Value> lower_node(Rewriter& rewriter, const Node& node) {
  Builder& b = rewriter.builder();
  if (node.op.is<op::Attention>() || (node.op.is<op::Norm>() && !is_layer_norm(node))) {
    return {decompose(b, node.op, rewriter.operands(node))};
  }
  if (const auto* pool = node.op.as<op::Pool>(); pool && !has_plain_padding(*pool)) {
    return {b.add(op::Reshape{node.output().shape()}, {pool_after_padding(b, *pool, rewriter[node.inputs[0]])})};
  }
  if (const auto* pad = node.op.as<op::Pad>(); pad && pad->mode == PadMode::kSymmetric) {
    return {pad_symmetrically(b, *pad, rewriter[node.inputs[0]])};
  }
  return {};
}

}  // namespace

Graph lower_for_onnx(const Graph& graph, Evaluator evaluator) {
  PassContext context;
  context.evaluator = evaluator;
  // Attention comes apart down to exponentials, and other runtimes look for its Softmax.
  return transform_with_subgraphs(graph, evaluator, [&](const Graph& each) {
    return recognize_softmax(rewrite(each, evaluator, lower_node), context);
  });
}

}  // namespace kiln::onnx
