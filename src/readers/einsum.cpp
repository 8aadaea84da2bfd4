#include "readers/einsum.hpp"

#include <algorithm>
#include <cctype>

#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A tensor with one label an axis. The axes of an ellipsis count down to '\1' at its right end, below any letter.
struct LabelledTensor {
  Value value;
  std::string labels;

  bool has(char label) const { return labels.find(label) != std::string::npos; }
  int axis(char label) const { return static_cast<int>(labels.find(label)); }
  Shape sizes(std::string_view of) const {
    Shape shape;
    for (const char label : of) shape.push_back(value.dim(axis(label)));
    return shape;
  }
  Value ordered(Builder& b, std::string_view order) const {
    Ints perm;
    for (const char label : order) perm.push_back(axis(label));
    return transpose(b, value, perm);
  }
};

std::string with_ellipsis(std::string labels, int axes) {
  const std::size_t dots = labels.find("...");
  if (dots != std::string::npos) labels.erase(dots, 3);
  if (!std::all_of(labels.begin(), labels.end(), [](unsigned char c) { return std::isalpha(c) != 0; })) {
    refuse("the equation's term '{}' is malformed", printable(labels));
  }
  for (int i = 1; dots != std::string::npos && i <= std::min(axes, 'A' - 1); ++i) {
    labels.insert(dots, 1, static_cast<char>(i));
  }
  return labels;
}

/// Takes the diagonal of each repeated label, and sums over those that are not `wanted`.
LabelledTensor simplified(Builder& b, LabelledTensor x, std::string_view wanted) {
  for (int axis = x.value.rank() - 1; axis >= 0; --axis) {
    const char label = x.labels[axis];
    if (x.axis(label) != axis) {
      const Dim size = b.unify(x.value.dim(axis), x.value.dim(x.axis(label)), "a repeated label must have one size");
      Shape shape = x.value.shape();
      shape[axis] = 1;
      const Value positions = expand(b, along_axis(b, b.add(op::Iota{size}), x.axis(label), x.value.rank()), shape);
      x.value = squeeze(b, b.add(op::GatherElements{axis}, {x.value, positions}), {axis});
    } else if (wanted.find(label) == std::string_view::npos) {
      x.value = reduce(b, ReduceFn::kSum, x.value, {axis}, false);
    } else {
      continue;
    }
    x.labels.erase(axis, 1);
  }
  return x;
}

LabelledTensor contracted(Builder& b, LabelledTensor x, LabelledTensor y, const std::string& wanted, bool exact_sums) {
  x = simplified(b, x, wanted + y.labels);
  y = simplified(b, y, wanted + x.labels);
  std::string batch, rows, inner, columns;
  for (const char label : x.labels) {
    (!y.has(label) ? rows : wanted.find(label) == std::string::npos ? inner : batch) += label;
  }
  for (const char label : y.labels) {
    if (!x.has(label)) columns += label;
  }
  const Shape inner_shapes[] = {x.sizes(inner), y.sizes(inner)};
  for (std::size_t i = 0; exact_sums && i < inner.size(); ++i) {
    b.unify(inner_shapes[0][i], inner_shapes[1][i], "a label that is summed over must have one size");
  }
  // With `inner_last` the matrix is [outer, inner].
  const auto matrix = [&](const LabelledTensor& t, const std::string& outer, bool inner_last) {
    const std::string order = inner_last ? batch + outer + inner : batch + inner + outer;
    const Shape inner_shape = exact_sums ? t.sizes(inner) : b.broadcast_shapes(inner_shapes);
    Shape full_shape = t.sizes(order), shape = t.sizes(batch);
    for (std::size_t i = 0; i < inner.size(); ++i) full_shape[order.find(inner[i])] = inner_shape[i];
    shape.insert(shape.end(), {product(t.sizes(outer)), product(inner_shape)});
    if (!inner_last) std::swap(shape.back(), shape[shape.size() - 2]);
    return reshape(b, expand(b, t.ordered(b, order), full_shape), shape);
  };
  const bool transpose_b = !y.labels.empty() && inner.find(y.labels.back()) != std::string::npos;
  const Value left = matrix(x, rows, true), right = matrix(y, columns, transpose_b);
  const Value sums = b.add(op::MatMul{transpose_b}, {left, right});
  Shape shape(sums.shape().begin(), sums.shape().end() - 2);
  for (const Shape& part : {x.sizes(rows), y.sizes(columns)}) shape.insert(shape.end(), part.begin(), part.end());
  return {reshape(b, sums, shape), batch + rows + columns};
}

}  // namespace

Value einsum(Builder& b, std::string_view equation, std::vector<Value> operands, bool exact_sums) {
  std::string text(equation);
  std::erase(text, ' ');
  const std::size_t arrow = text.find("->");
  const std::string left = text.substr(0, arrow) + ",";
  if (std::count(left.begin(), left.end(), ',') != std::ssize(operands)) {
    refuse("the equation '{}' does not have {} operands", printable(equation), operands.size());
  }
  std::vector<LabelledTensor> terms;
  std::string all;
  int broadcast_axes = 0;
  for (std::size_t start = 0; start < left.size(); start = left.find(',', start) + 1) {
    const std::string term = left.substr(start, left.find(',', start) - start);
    const Value x = operands[terms.size()];
    const int unnamed = x.rank() - static_cast<int>(with_ellipsis(term, 0).size());
    terms.push_back({x, with_ellipsis(term, unnamed)});
    if (std::ssize(terms.back().labels) != x.rank()) refuse("the term '{}' does not fit rank {}", term, x.rank());
    broadcast_axes = std::max(broadcast_axes, unnamed);
    all += terms.back().labels;
  }
  std::string output = with_ellipsis(arrow == std::string::npos ? "..." : text.substr(arrow + 2), broadcast_axes);
  for (char label = 'A'; arrow == std::string::npos && label <= 'z'; ++label) {
    if (std::count(all.begin(), all.end(), label) == 1) output += label;
  }
  for (const char label : output) {
    if (all.find(label) == std::string::npos || output.find(label) != output.rfind(label)) {
      refuse("the result of '{}' has a label that is new or repeated", printable(equation));
    }
  }
  LabelledTensor result = terms[0];
  for (std::size_t i = 1; i < terms.size(); ++i) {
    std::string wanted = output;
    for (std::size_t later = i + 1; later < terms.size(); ++later) wanted += terms[later].labels;
    result = contracted(b, result, terms[i], wanted, exact_sums);
  }
  return simplified(b, result, output).ordered(b, output);
}

}  // namespace kiln
