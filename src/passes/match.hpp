// Small tools for matching and building, shared by the passes.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ir/compose.hpp"
#include "ir/rewrite.hpp"
#include "support/numeric.hpp"

namespace kiln {

/// What a rule returns: nothing keeps the node.
using Replacement = std::vector<Value>;
inline Replacement replace_with(Value value) { return value ? Replacement{value} : Replacement{}; }

/// An element-wise node's Program, or a product's epilogue, which then is never empty.
Program program_of(const Node& node);

bool is(Value value, UnaryFn fn);
bool is(Value value, BinaryFn fn);
/// Whether it is a Div, Mod or Rem of integers, which a divisor of zero makes an error.
bool divides_integers(const Instruction& step);
/// A binary node's operands in both orders if it applies `fn`, else nothing.
std::vector<std::pair<Value, Value>> either_order(Value value, BinaryFn fn);
/// Reshape, Transpose, Slice or Expand.
bool is_view(const Op& op);
/// A product with no epilogue.
bool is_bare_product(const Op& op);
/// The axis of a product's weights along which the result's channels run.
int output_axis(const Node& product);
/// Whether `value` varies at most along its last axis, and broadcasts to `result` without changing its shape.
bool is_per_channel(Value value, Value result);
/// The largest magnitude among a float constant's elements, infinities and NaN aside unless `finite_only` is off.
double largest_magnitude(const Tensor& tensor, bool finite_only = true);

/// Reads constants for one match, and remembers them, because a rewrite must pin the weights that it relied on.
class Facts {
 public:
  /// The one number that fills a constant.
  std::optional<double> number(Value value);
  bool equals(Value value, double expected) { return number(value) == expected; }
  /// (x, c) if `value` is x * c or x / (1 / c) with x's own type.
  std::optional<std::pair<Value, double>> scaled(Value value);
  void pin(Rewriter& rewriter) const;

 private:
  std::vector<Value> used_;
};

Graph copy_graph(const Graph& graph, Evaluator evaluator);
/// An old constant in the new graph, wherever it stands in the old one.
Value copy_constant(Builder& b, Value constant);
/// Folds `op` if its operands are constants, and else adds it.
Value add_or_fold(Builder& b, const Op& op, const std::vector<Value>& operands);
/// A constant's elements under a shape or a type.
Value fold_reshape(Builder& b, Value constant, const Shape& shape);
Value fold_cast(Builder& b, Value constant, DType to);
Value fold_binary(Builder& b, BinaryFn fn, Value x, Value y);

/// Names a value that holds the elements of `old` in another order, so that calibration can still tell whose it is.
void name_rearranged(Builder& b, Value value, Value old);
/// The source's name for these elements, in whatever order.
std::string source_name(Value value);

}  // namespace kiln
