#include "export/onnx_lowering.hpp"

#include <algorithm>
#include <cmath>

#include "ir/compose.hpp"
#include "ir/packed_weights.hpp"
#include "ir/rewrite.hpp"
#include "passes/rules.hpp"
#include "support/format.hpp"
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

/// By ONNX's NonMaxSuppression, which finds `found` boxes, and a TopK of their scores.
Value select_by_suppression(Builder& b, const op::SelectBoxes& select, Value corners, Value scores, const Dim& found) {
  if (select.side_padding != 0) refuse("ONNX has no suppression that adds a pixel to areas but not to intersections");
  const Dim images = scores.dim(0), anchors = scores.dim(1), classes = scores.dim(2);
  const auto nothing_like = [&](Value x) { return full(b, x.dtype(), x.shape(), -HUGE_VAL); };
  if (select.visits_per_class > 0) {
    const std::vector<Value> best = b.add_multi(op::TopK{1, min(anchors, select.visits_per_class)}, {scores});
    scores = b.add(op::ScatterElements{1}, {nothing_like(scores), best[1], best[0]});
  }
  // Its operands are [groups, boxes, 4] and [groups, classes that share those boxes, boxes].
  const bool is_shared = corners.dim(2) == 1 && !select.across_classes;
  const Ints order = select.across_classes ? Ints{0, 1, 2} : Ints{0, 2, 1};
  const Value ordered = transpose(b, scores, order);
  const Shape layout = select.across_classes ? Shape{images, 1, anchors * classes}
                       : is_shared           ? ordered.shape()
                                             : Shape{images * classes, 1, anchors};
  if (!is_shared) corners = transpose(b, expand(b, corners, {classes, 4}), {0, order[1], order[2], 3});
  const Value grouped = reshape(b, ordered, layout);
  const Value kept = b.add(op::NonMaxSuppression{found},
                           {reshape(b, corners, {layout[0], layout[2], 4}), grouped, dim_scalar(b, select.count),
                            scalar(b, DType::kFloat32, std::clamp(select.most_overlap, 0.0, 1.0)),
                            scalar(b, DType::kFloat32, select.least_score)});
  const Value left = b.add(op::ScatterND{}, {nothing_like(grouped), kept, b.add(op::GatherND{}, {grouped, kept})});
  const Value rows = flatten(b, transpose(b, reshape(b, left, ordered.shape()), order), 1);
  const Value padded = concat(b, {rows, full(b, rows.dtype(), {images, select.count}, -HUGE_VAL)}, 1);
  const std::vector<Value> best = b.add_multi(op::TopK{1, select.count}, {padded});
  return where(b, less_than(b, -HUGE_VAL, best[0]), best[1], dim_scalar(b, -1));
}

/// The same Loop, which carries the vectors that it joined. `new_size` names their lengths.
std::vector<Value> carry_joined_vectors(Builder& b, const op::Loop& loop, std::vector<Value> operands,
                                        const std::function<Dim()>& new_size) {
  const Graph& body = *loop.body;
  Builder inner = b.nested();
  inner.inherit(body);
  std::vector<Value> inputs, so_far, empty;
  for (int i = 0; i < std::ssize(body.inputs()); ++i) {
    const Port& port = body.inputs()[i];
    inputs.push_back(inner.input(port.name, port.value.type()));
    if (i != 1) continue;
    for (const TensorType& type : std::span(loop.results).last(loop.joined)) {
      so_far.push_back(inner.input("joined", {type.dtype, {new_size()}}));
      empty.push_back(b.literal(Tensor(type.dtype, {0})));
    }
  }
  std::vector<Value> next = copy_nodes(inner, body, inputs);
  std::rotate(next.begin() + 1, next.end() - loop.joined, next.end());
  for (int i = 0; i < loop.joined; ++i) next[1 + i] = concat(inner, {so_far[i], next[1 + i]}, 0);
  for (const Value value : next) inner.output("next", value);

  op::Loop plain{std::make_shared<const Graph>(std::move(inner).finish()), loop.carried + loop.joined, loop.results};
  std::rotate(plain.results.begin(), plain.results.end() - loop.joined, plain.results.end());
  operands.insert(operands.begin() + 2, empty.begin(), empty.end());
  std::vector<Value> results = b.add_multi(plain, operands);
  std::rotate(results.begin(), results.begin() + loop.joined, results.end());
  return results;
}

/// DequantizeLinear takes zero points only of its codes' own type, and ONNX cannot make 4-bit codes from bytes in a
/// run.
bool fits_dequantize_linear(const Node& unpack) {
  return is_packed_weight(unpack.output()) && (unpack.inputs.size() == 2 || !is_float(unpack.inputs[2].dtype()));
}

Value unpack_by_shifts(Builder& b, const op::Unpack& unpack, const std::vector<Value>& operands) {
  Ints shifts;
  for (std::int64_t shift = 0; shift < 8; shift += unpack.bits) shifts.push_back(shift);
  const Value amounts = b.literal(Tensor::from_ints(DType::kUInt8, {std::ssize(shifts)}, shifts));
  const Value shifted = binary(b, BinaryFn::kShiftRight, unsqueeze(b, operands[0], {2}), amounts);
  const Dim rows = operands[1].dim(0), blocks = operands[1].dim(1);
  const Value codes =
      reshape(b, binary(b, BinaryFn::kAnd, shifted, (1 << unpack.bits) - 1), {rows, blocks, unpack.block});
  const auto by_block = [&](Value x) { return unsqueeze(b, cast(b, x, DType::kFloat32), {2}); };
  const Value zeros = operands.size() > 2 ? by_block(operands[2]) : scalar(b, DType::kFloat32, 1 << (unpack.bits - 1));
  const Value real = mul(b, sub(b, cast(b, codes, DType::kFloat32), zeros), by_block(operands[1]));
  return cast(b, narrow(b, flatten(b, real, 1), 1, 0, unpack.depth), unpack.to);
}

std::vector<Value> lower_node(Rewriter& rewriter, const Node& node, const std::function<Dim()>& new_size) {
  Builder& b = rewriter.builder();
  if (const auto* unpack = node.op.as<op::Unpack>(); unpack && !fits_dequantize_linear(node)) {
    return {unpack_by_shifts(b, *unpack, rewriter.operands(node))};
  }
  if (const auto* select = node.op.as<op::SelectBoxes>()) {
    return {select_by_suppression(b, *select, rewriter[node.inputs[0]], rewriter[node.inputs[1]], new_size())};
  }
  if (const auto* loop = node.op.as<op::Loop>(); loop && loop->joined > 0) {
    return carry_joined_vectors(b, *loop, rewriter.operands(node), new_size);
  }
  if (node.op.is<op::Attention>() || node.op.is<op::Recurrent>() || (node.op.is<op::Norm>() && !is_layer_norm(node))) {
    return {decompose(b, node.op, rewriter.operands(node))};
  }
  if (const auto* pool = node.op.as<op::Pool>(); pool && !has_plain_padding(*pool)) {
    return {b.add(op::Reshape{node.output().shape()}, {pool_after_padding(b, *pool, rewriter[node.inputs[0]])})};
  }
  if (const auto* lookup = node.op.as<op::Gather>(); lookup && !lookup->from_end) {
    return {b.add(op::Gather{lookup->axis}, {rewriter[node.inputs[0]], forward_only(b, rewriter[node.inputs[1]])})};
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
  int sizes = 0;
  const auto new_size = [&] { return Dim::symbol(format("exported#{}", sizes++)); };
  const auto lower = [&](Rewriter& rewriter, const Node& node) { return lower_node(rewriter, node, new_size); };
  // Attention comes apart down to exponentials, and other runtimes look for its Softmax.
  return transform_with_subgraphs(
      graph, evaluator, [&](const Graph& each) { return recognize_softmax(rewrite(each, evaluator, lower), context); });
}

}  // namespace kiln::onnx
