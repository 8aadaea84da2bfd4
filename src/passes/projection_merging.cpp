// Dense layers on one input become one wider layer, whose result they slice.
#include <algorithm>
#include <functional>
#include <map>
#include <tuple>

#include "ir/packed_weights.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

struct Projection {
  const Node* matmul;
  Value bias, result;
};

struct Siblings {
  std::vector<Projection> members;
  Value merged;
};

std::optional<Projection> as_projection(const Graph& graph, const Node& node) {
  if (!node.op.is<op::MatMul>() || !is_bare_product(node.op) || !is_float(node.output().dtype())) return std::nullopt;
  if (!(node.inputs[1].constant() || packed_weight_of(node)) || node.inputs[1].rank() != 2) return std::nullopt;
  Projection projection{&node, {}, node.output()};
  if (const Node* user = graph.only_user(node.output()); user && user->op.is<op::Binary>()) {
    for (const auto& [sums, bias] : either_order(user->output(), BinaryFn::kAdd)) {
      if (bias.constant() && is_per_channel(bias, sums)) projection = {&node, bias, user->output()};
    }
  }
  // Any other reader would lose its place in the epilogue, or need a copy of the slice.
  const auto users = graph.users(projection.result);
  const auto reads_in_place = [](const Node* user) { return is_view(user->op) || user->op.is<op::Attention>(); };
  if (graph.is_output(projection.result) || !std::all_of(users.begin(), users.end(), reads_in_place)) {
    return std::nullopt;
  }
  return projection;
}

/// Equal for weights that can be joined.
std::string encoding_name(Value weights) {
  if (weights.constant()) return {};
  std::string name = to_string(weights.node().op);
  for (const Value part : weights.node().inputs) name += to_string(part.dtype());
  return name;
}

Value joined_weights(Builder& b, const std::vector<Projection>& members) {
  const Node& first = *members[0].matmul;
  const auto join_each = [&](const auto& part_of) {
    std::vector<Value> parts;
    for (const Projection& member : members) parts.push_back(copy_constant(b, part_of(member.matmul->inputs[1])));
    return b.fold(op::Concat{output_axis(first)}, parts)[0];
  };
  if (first.inputs[1].constant()) return join_each(std::identity());
  const Node& unpack = first.inputs[1].node();
  std::vector<Value> operands;
  for (std::size_t i = 0; i < unpack.inputs.size(); ++i) {
    operands.push_back(join_each([i](Value weights) { return weights.input(i); }));
  }
  return b.add(unpack.op, operands);
}

Value merge_siblings(Rewriter& rewriter, const std::vector<Projection>& members) {
  Builder& b = rewriter.builder();
  const Node& first = *members[0].matmul;
  std::vector<Value> biases;
  bool biased = false;
  b.set_sources({});
  for (const Projection& member : members) {
    rewriter.absorb(*member.matmul);
    if (member.bias) rewriter.absorb(member.result.node());
    biased = biased || member.bias;
    const Value bias = member.bias ? copy_constant(b, member.bias) : scalar(b, member.result.dtype(), 0);
    biases.push_back(b.fold(op::Expand{{member.result.dim(-1)}}, {fold_reshape(b, bias, {product(bias.shape())})})[0]);
  }
  const Value sums = b.add(first.op, {rewriter[first.inputs[0]], joined_weights(b, members)});
  return biased ? add(b, sums, b.fold(op::Concat{0}, biases)[0]) : sums;
}

}  // namespace

Graph merge_projections(const Graph& graph, const PassContext& context) {
  std::map<std::tuple<std::size_t, int, std::string>, Siblings> by_input;
  std::vector<Siblings*> siblings_of(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    const auto projection = as_projection(graph, *node);
    if (!projection) continue;
    Siblings& siblings = by_input[{node->inputs[0].id(), output_axis(*node), encoding_name(node->inputs[1])}];
    // More than Q, K and V are the keys of many layers, which would then all have to stay alive.
    if (siblings.members.size() == 4) continue;
    siblings.members.push_back(*projection);
    siblings_of[projection->result.node().position] = &siblings;
  }
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    Siblings* siblings = siblings_of[node.position];
    if (!siblings || siblings->members.size() < 2) return {};
    if (!siblings->merged) siblings->merged = merge_siblings(rewriter, siblings->members);
    Dim start = 0;
    for (const Projection& member : siblings->members) {
      if (member.result == node.output()) break;
      start = start + member.result.dim(-1);
    }
    rewriter.builder().set_sources({});
    return {narrow(rewriter.builder(), siblings->merged, -1, start, node.output().dim(-1))};
  });
}

}  // namespace kiln
