#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "ir/compose.hpp"
#include "readers/dataflow/network.hpp"
#include "readers/formulas.hpp"
#include "support/format.hpp"

namespace kiln::dataflow {

/// An operation with its operands built. `names` lists an attribute's spellings, with '|' between; without a fallback,
/// a missing one is refused.
class Call {
 public:
  /// Builds one of the operation's blocks into `inner`, where `seen` starts with what stands for `captured`.
  using BlockBuilder =
      std::function<Values(std::size_t block, Builder& inner, const Values& seen, const Values& arguments)>;

  Call(Builder& builder, const Operation& operation, std::vector<Values> operands)
      : builder_(builder), operation_(operation), operands_(std::move(operands)) {}

  Values captured;  ///< What the blocks read from around them.
  BlockBuilder build_block;

  const std::string& type() const { return operation_.type; }
  std::int64_t result_count() const { return std::ssize(operation_.results); }

  Value operator[](std::size_t operand) const;
  /// None if the operand is left out.
  Value optional(std::size_t operand) const;
  Values list(std::size_t operand) const;
  /// Every variable of every operand.
  Values operands() const;
  /// The same, but at least one.
  Values all() const;

  bool has(std::string_view names) const { return find(names) != nullptr; }
  std::string text(std::string_view names, std::string_view fallback = {}) const;
  /// The position of a text among `choices`, with '|' between. The first is the default.
  int choice(std::string_view names, std::string_view choices) const;
  bool flag(std::string_view names, bool fallback = false) const { return integer(names, fallback) != 0; }
  std::int64_t integer(std::string_view names, std::optional<std::int64_t> fallback = {}) const;
  double real(std::string_view names, std::optional<double> fallback = {}) const;
  /// Empty if missing.
  Ints integers(std::string_view names) const;
  std::vector<double> reals(std::string_view names) const;
  /// A value for each of `count` axes, from a list that has as many, one or none.
  Ints per_axis(std::string_view names, int count, std::int64_t fallback) const;

  // Settings that come as an operand where there is one, and else as an attribute.
  /// They may be known only at run time.
  Shape sizes(std::size_t operand, std::string_view names) const;
  Value scalar(std::size_t operand, std::string_view names, DType dtype, double fallback) const;
  /// They must be constant.
  Ints fixed(std::size_t operand, std::string_view names) const;
  std::int64_t fixed(std::size_t operand, std::string_view names, std::int64_t fallback) const;
  std::vector<double> fixed_reals(std::size_t operand, std::string_view names) const;

 private:
  const Attribute* find(std::string_view names) const;
  const Attribute* find_number(std::string_view names, bool required) const;

  Builder& builder_;
  const Operation& operation_;
  std::vector<Values> operands_;
};

/// Refuses a variant of an op, as "`what` is not supported".
[[noreturn]] void unsupported(std::string_view what);

/// Rules for the ops that are one function of their operands.
template <UnaryFn kFn>
Value unary_rule(Builder& b, const Call& c) {
  return unary(b, kFn, c[0]);
}
inline Value identity_rule(Builder& /*b*/, const Call& c) { return c[0]; }

}  // namespace kiln::dataflow
