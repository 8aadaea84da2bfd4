// Readers wrap each Conv and Pool in Transposes. This pass pushes every Transpose towards the outputs, through the ops
// that do not care about the order of axes, until it meets its inverse.
#include <algorithm>

#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// `op` for operands whose axis `perm[i]` is the old axis i; nothing if it has no such form.
std::optional<Op> on_permuted_axes(const Node& node, const Ints& perm) {
  const Op& op = node.op;
  const Ints back = inverse_permutation(perm);
  const auto axes_of = [&](const Ints& axes) { return normalize_axes(permute(perm, axes), std::ssize(perm)); };
  const auto with_axis = [&](auto attributes) {
    attributes.axis = static_cast<int>(perm[attributes.axis]);
    return Op(attributes);
  };
  if (is_elementwise(op)) return op;
  if (const auto* a = op.as<op::Concat>()) return with_axis(*a);
  if (const auto* a = op.as<op::Softmax>()) return with_axis(*a);
  if (const auto* a = op.as<op::ArgReduce>()) return with_axis(*a);
  if (const auto* a = op.as<op::Cumulate>()) return with_axis(*a);
  if (const auto* a = op.as<op::Gather>(); a && node.inputs[1].rank() == 1) return with_axis(*a);
  if (const auto* a = op.as<op::Reduce>()) return op::Reduce{a->fn, axes_of(a->axes)};
  if (const auto* a = op.as<op::Norm>()) return op::Norm{axes_of(a->axes), a->epsilon, a->rms};
  if (const auto* a = op.as<op::Expand>()) return op::Expand{permute(a->shape, back)};
  if (const auto* a = op.as<op::Pad>()) return op::Pad{a->mode, permute(a->begin, back), permute(a->end, back)};
  if (const auto* a = op.as<op::Slice>()) {
    return op::Slice{permute(a->starts, back), permute(a->sizes, back), permute(a->steps, back)};
  }
  if (const auto* a = op.as<op::Resize>()) {
    op::Resize resize = *a;
    resize.shape = permute(a->shape, back);
    if (!a->scales.empty()) resize.scales = permute(a->scales, back);
    if (!a->scale_numerators.empty()) {
      resize.scale_numerators = permute(a->scale_numerators, back);
      resize.scale_denominators = permute(a->scale_denominators, back);
    }
    for (std::size_t i = 0; i < a->roi.size(); ++i) {
      resize.roi[i] = a->roi[i / back.size() * back.size() + back[i % back.size()]];
    }
    return resize;
  }
  if (op.is<op::MatMul>() && is_bare_product(op) && node.inputs[1].rank() == 2 && perm.back() == std::ssize(perm) - 1) {
    return op;
  }
  return std::nullopt;
}

/// How many of the first operands are laid out like the result.
std::size_t laid_out_operands(const Node& node) {
  const bool all = is_elementwise(node.op) || node.op.is<op::Concat>() || node.op.is<op::Norm>();
  return all ? node.inputs.size() : std::min<std::size_t>(1, node.inputs.size());
}

/// For each value, whether a Transpose of it can go on to an op that needs channels last.
std::vector<bool> leading_to_images(const Graph& graph) {
  std::vector<bool> leads(graph.value_count());
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    if (node.results.size() != 1 || node.inputs.empty()) continue;
    const Op& op = node.op;
    if (op.is<op::Conv>() || op.is<op::ConvTranspose>() || op.is<op::Pool>() || op.is<op::GridSample>() ||
        op.is<op::RoiAlign>()) {
      leads[node.inputs[0].id()] = true;
    } else if (leads[node.output().id()] && !op.is<op::MatMul>() &&
               (is_view(op) || on_permuted_axes(node, axis_range(0, node.output().rank())))) {
      for (std::size_t i = 0; i < laid_out_operands(node); ++i) leads[node.inputs[i].id()] = true;
    }
  }
  return leads;
}

std::ptrdiff_t long_axis_count(Value value) {
  return value.rank() - std::count(value.shape().begin(), value.shape().end(), Dim(1));
}

/// Whether a Softmax or Norm works on the last axis, which is the fast case.
bool works_on_rows(const Op& op, int rank) {
  if (const auto* softmax = op.as<op::Softmax>()) return softmax->axis == rank - 1;
  const auto* norm = op.as<op::Norm>();
  return norm && !norm->axes.empty() && norm->axes.back() == rank - 1;
}

/// The node on untransposed operands, and then a Transpose. Unless `to_image`, only where that adds no copy.
Value sink_through(Rewriter& rewriter, const Node& node, bool to_image) {
  Builder& b = rewriter.builder();
  std::vector<Value> operands = rewriter.operands(node);
  const std::span<Value> laid_out(operands.data(), laid_out_operands(node));
  const int rank = node.output().rank();
  Value lead;
  for (const Value operand : laid_out) {
    if (!operand.as<op::Transpose>() || operand.rank() != rank) continue;
    if (!lead || long_axis_count(operand) > long_axis_count(lead)) lead = operand;
  }
  if (!lead) return {};
  const Ints perm = lead.as<op::Transpose>()->perm, back = inverse_permutation(perm);
  const std::optional<Op> op = on_permuted_axes(node, perm);
  if (!op || (!to_image && works_on_rows(node.op, rank) && !works_on_rows(*op, rank))) return {};
  for (Value& operand : laid_out) {
    if (product(operand.shape()) == 1 && operand != lead && !op->is<op::Concat>()) continue;
    const bool small = operand.constant() || long_axis_count(operand) < long_axis_count(lead);
    operand = merged_transpose(b, merged_reshape(b, operand, padded_shape(operand.shape(), rank)), back);
    const auto* left = operand.as<op::Transpose>();
    if (left && !to_image && !small && moves_elements(operand.input(0).shape(), left->perm)) return {};
  }
  const Value result = b.add(*op, operands);
  name_rearranged(b, result, node.output());
  return merged_transpose(b, result, perm);
}

/// A dense layer on a flattened image: reorders its weights instead of the image.
Value dense_on_flattened(Rewriter& rewriter, const Node& node) {
  const Value flat = rewriter[node.inputs[0]];
  Value weights = rewriter[node.inputs[1]];
  if (!is_bare_product(node.op) || !weights.constant() || weights.rank() != 2 || flat.rank() != 2) return {};
  if (!flat.as<op::Reshape>() || !flat.input(0).as<op::Transpose>()) return {};
  const Value image = flat.input(0);
  const Ints& perm = image.as<op::Transpose>()->perm;
  Shape split = image.shape();
  split[0] = node.output().dim(1);
  if (perm[0] != 0 || image.dim(0) != flat.dim(0) || !is_static(split)) return {};
  if (product(split) != product(weights.shape())) return {};
  Builder& b = rewriter.builder();
  if (output_axis(node) == 1) weights = transpose(b, weights, {1, 0});
  weights = reshape(b, transpose(b, reshape(b, weights, split), inverse_permutation(perm)), {split[0], flat.dim(1)});
  return b.add(op::MatMul{true}, {merged_reshape(b, image.input(0), flat.shape()), weights});
}

}  // namespace

Graph keep_channels_last(const Graph& graph, const PassContext& context) {
  const std::vector<bool> to_image = leading_to_images(graph);
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    if (node.results.size() != 1 || node.inputs.empty()) return {};
    Builder& b = rewriter.builder();
    const Value result = node.output(), x = rewriter[node.inputs[0]];
    if (const auto* transpose = node.op.as<op::Transpose>()) {
      name_rearranged(b, x, result);
      return {merged_transpose(b, x, transpose->perm)};
    }
    if (node.op.is<op::Reshape>()) {
      if (!x.as<op::Transpose>()) return {};
      return replace_with(reshape_under_transpose(b, x, result.shape(), to_image[result.id()]));
    }
    if (node.op.is<op::MatMul>()) {
      if (const Value dense = dense_on_flattened(rewriter, node)) return {dense};
    }
    return replace_with(sink_through(rewriter, node, to_image[result.id()]));
  });
}

}  // namespace kiln
