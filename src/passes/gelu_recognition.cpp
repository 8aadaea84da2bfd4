// Exporters group GELU's factors in many ways, so it is found by multiplying the expression out.
#include <array>
#include <cmath>
#include <numbers>

#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Entry 2 * i + j is the coefficient of x^i * curve^j, where the curve is one Erf or Tanh.
using Polynomial = std::array<double, 8>;

struct Expansion {
  Value x, curve;
  Facts facts;
  std::vector<const Node*> nodes;

  std::optional<Polynomial> of(Value value, int depth = 6) {
    if (value == x) return Polynomial{0, 0, 1};
    if (const auto number = facts.number(value)) return Polynomial{*number};
    nodes.push_back(&value.node());
    if (is(value, UnaryFn::kErf) || is(value, UnaryFn::kTanh)) {
      if (curve && curve != value) return std::nullopt;
      curve = value;
      return Polynomial{0, 1};
    }
    const bool negates = is(value, UnaryFn::kNeg);
    if (depth == 0 || (!negates && !value.as<op::Binary>())) return std::nullopt;
    const auto p = of(value.input(0), depth - 1);
    if (!p) return std::nullopt;
    if (negates) return combine(BinaryFn::kSub, {}, *p);
    const auto q = of(value.input(1), depth - 1);
    return q ? combine(value.as<op::Binary>()->fn, *p, *q) : std::nullopt;
  }

  static std::optional<Polynomial> combine(BinaryFn fn, const Polynomial& p, const Polynomial& q) {
    Polynomial result{};
    for (std::size_t i = 0; i < p.size(); ++i) {
      if (fn == BinaryFn::kAdd || fn == BinaryFn::kSub) {
        result[i] = fn == BinaryFn::kAdd ? p[i] + q[i] : p[i] - q[i];
      } else if (fn == BinaryFn::kDiv && q == Polynomial{q[0]}) {
        result[i] = p[i] / q[0];
      } else if (fn == BinaryFn::kMul) {
        for (std::size_t j = 0; j < q.size(); ++j) {
          if (p[i] == 0 || q[j] == 0) continue;
          if (i + j >= p.size() || (i & j & 1) != 0) return std::nullopt;
          result[i + j] += p[i] * q[j];
        }
      } else {
        return std::nullopt;
      }
    }
    return result;
  }

  /// Equal but for the rounding of the model's constants.
  bool matches(const std::optional<Polynomial>& found, const Polynomial& expected) const {
    const double tolerance = x.dtype() == DType::kBFloat16 ? 8e-3 : is_half(x.dtype()) ? 1e-3 : 1e-5;
    for (std::size_t i = 0; found && i < expected.size(); ++i) {
      if (!(std::abs((*found)[i] - expected[i]) <= tolerance * std::abs(expected[i]))) return false;
    }
    return found.has_value();
  }
};

Value as_gelu_of(Rewriter& rewriter, Value result, Value x) {
  if (x.type() != result.type()) return {};
  Expansion expansion{x, {}, {}, {}};
  const auto outer = expansion.of(result);
  if (!outer) return {};
  // Both curves are odd, and erfc(-u) comes as 1 - erf(-u).
  const double sign = (*outer)[3] < 0 ? -1 : 1;
  if (!expansion.matches(outer, {0, 0, 0.5, 0.5 * sign})) return {};
  const bool exact = is(expansion.curve, UnaryFn::kErf);
  const double slope = sign * (exact ? 1 / std::numbers::sqrt2 : std::sqrt(2 / std::numbers::pi));
  if (!expansion.matches(expansion.of(expansion.curve.input(0)),
                         {0, 0, slope, 0, 0, 0, exact ? 0 : slope * 0.044715})) {
    return {};
  }
  expansion.facts.pin(rewriter);
  for (const Node* node : expansion.nodes) rewriter.absorb(*node);
  return unary(rewriter.builder(), exact ? UnaryFn::kGelu : UnaryFn::kGeluTanh, rewriter[x]);
}

/// Tries each factor of `part` as x.
Value as_gelu(Rewriter& rewriter, Value result, Value part, int depth) {
  if (depth == 0 || (!is(part, BinaryFn::kMul) && !is(part, BinaryFn::kDiv))) return {};
  for (const Value factor : part.node().inputs) {
    if (const Value gelu = as_gelu_of(rewriter, result, factor)) return gelu;
    if (const Value gelu = as_gelu(rewriter, result, factor, depth - 1)) return gelu;
  }
  return {};
}

}  // namespace

Graph recognize_gelu(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::Binary>() || compute_type(node.output().dtype()) != DType::kFloat32) return {};
    return replace_with(as_gelu(rewriter, node.output(), node.output(), 2));
  });
}

}  // namespace kiln
