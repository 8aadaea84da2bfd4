// Where only a few rows of a result are read, such as a class token, the layers before it compute only those rows.
#include <algorithm>
#include <unordered_map>

#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// A range of one axis, which is never the last.
struct Rows {
  int axis = 0;
  Dim start, size;

  bool operator==(const Rows&) const = default;
};

std::optional<Rows> sliced_rows(const Node& node) {
  const auto* slice = node.op.as<op::Slice>();
  if (!slice) return std::nullopt;
  std::optional<Rows> rows;
  const Shape& whole = node.inputs[0].shape();
  for (int axis = 0; axis < std::ssize(whole); ++axis) {
    if (slice->steps[axis] != 1) return std::nullopt;
    if (slice->sizes[axis] == whole[axis] && slice->starts[axis] == 0) continue;
    const bool few = slice->sizes[axis].max() <= std::max<std::int64_t>(1, whole[axis].min() / 2);
    // An axis of size 1 looks like one that broadcasts, so no operand would be cut.
    if (rows || !few || whole[axis] == 1 || axis + 1 == std::ssize(whole)) return std::nullopt;
    rows = Rows{axis, slice->starts[axis], slice->sizes[axis]};
  }
  return rows;
}

/// For each operand, the rows from which `rows` of the result follow, or nothing for all of it. Empty if the op mixes
/// its rows.
std::vector<std::optional<Rows>> operand_rows(const Node& node, const Rows& rows) {
  if (node.results.size() != 1) return {};
  const Op& op = node.op;
  const Shape& shape = node.output().shape();
  std::vector<std::optional<Rows>> needed(node.inputs.size());
  // False for an operand that may broadcast in one run and not in another.
  const auto broadcasts = [&](std::size_t index, int from_end) {
    const Value operand = node.inputs[index];
    if (operand.rank() < -from_end || operand.dim(from_end) == 1) return true;
    needed[index] = Rows{operand.rank() + from_end, rows.start, rows.size};
    return operand.dim(from_end) == shape[rows.axis];
  };
  bool fits = false;
  const auto* norm = op.as<op::Norm>();
  if (is_elementwise(op) || (norm && std::count(norm->axes.begin(), norm->axes.end(), rows.axis) == 0)) {
    fits = true;
    for (std::size_t i = 0; i < needed.size(); ++i) fits = fits && broadcasts(i, rows.axis - node.output().rank());
    return fits ? needed : decltype(needed){};
  }
  if (op.is<op::MatMul>()) fits = is_bare_product(op) && node.inputs[1].rank() == 2;
  if (op.is<op::Reshape>()) {
    fits = node.inputs[0].rank() > rows.axis + 1 &&
           std::equal(shape.begin(), shape.begin() + rows.axis + 1, node.inputs[0].shape().begin());
  }
  if (const auto* attention = op.as<op::Attention>()) {
    fits = rows.axis == 1 && !attention->causal && (needed.size() == 3 || broadcasts(3, -2));
  }
  if (!fits) return {};
  needed[0] = rows;
  return needed;
}

/// The values of which every reader needs the same rows, and whose op can compute those alone.
std::unordered_map<Value, Rows> partly_read(const Graph& graph) {
  std::unordered_map<Value, Rows> partial;
  std::vector<std::vector<std::optional<Rows>>> reads(graph.value_count());
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    std::vector<std::optional<Rows>> needed;
    if (const auto rows = sliced_rows(node)) {
      needed = {rows};
    } else if (node.results.size() == 1 && !graph.is_output(node.output())) {
      const auto& wanted = reads[node.output().id()];
      if (!wanted.empty() && wanted[0] && std::equal(wanted.begin() + 1, wanted.end(), wanted.begin())) {
        needed = operand_rows(node, *wanted[0]);
        if (!needed.empty()) partial[node.output()] = *wanted[0];
      }
    }
    needed.resize(node.inputs.size());
    for (std::size_t i = 0; i < needed.size(); ++i) reads[node.inputs[i].id()].push_back(needed[i]);
  }
  return partial;
}

}  // namespace

Graph hoist_slices(const Graph& graph, const PassContext& context) {
  const std::unordered_map<Value, Rows> partial = partly_read(graph);
  std::unordered_map<Value, Value> parts;
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    if (node.op.is<op::Slice>() && parts.contains(node.inputs[0])) return {parts[node.inputs[0]]};
    const auto rows = node.results.size() == 1 ? partial.find(node.output()) : partial.end();
    if (rows == partial.end()) return {};
    Builder& b = rewriter.builder();
    std::vector<Value> operands = rewriter.operands(node);
    for (std::size_t i = 0; const std::optional<Rows>& own : operand_rows(node, rows->second)) {
      const auto part = parts.find(node.inputs[i]);
      if (own)
        operands[i] = part != parts.end() ? part->second : narrow(b, operands[i], own->axis, own->start, own->size);
      ++i;
    }
    Shape shape = node.output().shape();
    shape[rows->second.axis] = rows->second.size;
    const Value part = b.add(node.op.is<op::Reshape>() ? Op(op::Reshape{shape}) : node.op, operands);
    name_rearranged(b, part, node.output());
    parts[node.output()] = part;
    // The whole result is copied as well, and then dropped for lack of readers.
    return {};
  });
}

}  // namespace kiln
