#include <algorithm>

#include "passes/axes.hpp"
#include "passes/bare_mean.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// A norm of nothing is empty, whatever its mean.
const Ints* mean_axes(Value value) {
  const auto* reduce = bare_mean(value).as<op::Reduce>();
  return reduce && reduce->fn == ReduceFn::kMean && !reduce->axes.empty() ? &reduce->axes : nullptr;
}

bool is_mean_of(Value mean, Value x, const Ints& axes) {
  return mean_axes(mean) && *mean_axes(mean) == axes && bare_mean(mean).input(0) == x;
}

bool is_square(Value value) { return is(value, BinaryFn::kMul) && value.input(0) == value.input(1); }

/// Whether `part` broadcasts to `x` without changing its shape.
bool fits_within(Value part, Value x) {
  if (part.rank() > x.rank()) return false;
  for (int axis = -part.rank(); axis < 0; ++axis) {
    if (part.dim(axis) != 1 && part.dim(axis) != x.dim(axis)) return false;
  }
  return true;
}

/// One attempt to read an expression as a Norm.
struct NormMatch {
  Facts facts;
  std::vector<Value> parts;
  op::Norm norm;
  Value x;

  /// sqrt(mean(d * d) + epsilon)
  bool deviation(Value value) {
    const bool root = is(value, UnaryFn::kSqrt) || (is(value, BinaryFn::kPow) && facts.equals(value.input(1), 0.5));
    parts.push_back(value);
    return root && variance(value.input(0));
  }

  bool inverse_deviation(Value value) {
    parts.push_back(value);
    if (is(value, UnaryFn::kReciprocal)) return deviation(value.input(0));
    if (is(value, BinaryFn::kDiv)) return facts.equals(value.input(0), 1) && deviation(value.input(1));
    return is(value, BinaryFn::kPow) && facts.equals(value.input(1), -0.5) && variance(value.input(0));
  }

  /// Whether `value` is what the deviation divides: x, less its mean unless this is an RMS norm.
  bool is_centred(Value value) {
    if (norm.rms) return value == x;
    if (!is(value, BinaryFn::kSub) || value.input(0) != x || !is_mean_of(value.input(1), x, norm.axes)) return false;
    parts.insert(parts.end(), {value, value.input(1)});
    return true;
  }

  bool variance(Value value) {
    for (const auto& [spread, epsilon] : either_order(value, BinaryFn::kAdd)) {
      // Keras writes relu(mean(d * d) - mean(d) * mean(d)).
      const Value difference = is(spread, UnaryFn::kRelu) ? spread.input(0) : spread;
      const bool corrected = is(difference, BinaryFn::kSub);
      const Value mean = bare_mean(corrected ? difference.input(0) : difference);
      if (!mean_axes(mean) || mean.type() != value.type() || !is_square(mean.input(0))) continue;
      const Value d = mean.input(0).input(0), correction = corrected ? difference.input(1) : Value();
      if (corrected && !(is_square(correction) && is_mean_of(correction.input(0), d, *mean_axes(mean)))) continue;
      const auto number = facts.number(epsilon);
      if (!number) continue;
      const bool centred = is(d, BinaryFn::kSub) && is_mean_of(d.input(1), d.input(0), *mean_axes(mean));
      x = centred ? d.input(0) : d;
      norm = {*mean_axes(mean), *number, !centred && !corrected};
      parts.insert(parts.end(), {value, mean, mean.input(0)});
      if (centred) parts.insert(parts.end(), {d, d.input(1)});
      if (corrected) parts.insert(parts.end(), {spread, difference, correction, correction.input(0)});
      return true;
    }
    return false;
  }

  /// 1 / deviation or scale / deviation. Gives the scale, or a value that is none.
  std::optional<Value> factor(Value k) {
    if (inverse_deviation(k)) return Value();
    for (const auto& [inverse, scale] : either_order(k, BinaryFn::kMul)) {
      if (inverse_deviation(inverse)) return scale;
    }
    return {};
  }

  /// Keras and tf.nn.batch_normalization: x * k + (bias - mean * k), with k = scale / deviation. Gives the operands.
  std::vector<Value> distributed(Value scaled, Value offset) {
    for (const auto& [input, k] : either_order(scaled, BinaryFn::kMul)) {
      const std::optional<Value> found = factor(k);
      if (!found || norm.rms || input != x) continue;
      parts.insert(parts.end(), {scaled, offset});
      const Value scale = *found, multiplier = k;
      const auto is_mean = [&](Value m) { return is_mean_of(m, x, norm.axes); };
      const auto is_term = [&](Value term, bool negated) {
        for (const auto& [m, other] : either_order(term, BinaryFn::kMul)) {
          if (other == multiplier && (negated ? is(m, UnaryFn::kNeg) && is_mean(m.input(0)) : is_mean(m))) return true;
        }
        return false;
      };
      if (is_term(offset, true)) return scale ? std::vector{x, scale} : std::vector{x};
      if (!scale) continue;
      if (is(offset, BinaryFn::kSub) && is_term(offset.input(1), false)) return {x, scale, offset.input(0)};
      for (const auto& [term, bias] : either_order(offset, BinaryFn::kAdd)) {
        if (is_term(term, true)) return {x, scale, bias};
      }
    }
    return {};
  }

  Value build(Rewriter& rewriter, Value result, std::vector<Value> operands) const {
    if (operands.empty() || x.type() != result.type()) return {};
    for (Value& operand : operands) {
      if (!fits_within(operand, x)) return {};
      operand = rewriter[operand];
    }
    facts.pin(rewriter);
    for (const Value part : parts) rewriter.absorb(part.node());
    return rewriter.builder().add(norm, operands);
  }
};

Value spelled_out_norm(Rewriter& rewriter, Value result) {
  if (NormMatch m; is(result, BinaryFn::kDiv) && m.deviation(result.input(1)) && m.is_centred(result.input(0))) {
    return m.build(rewriter, result, {m.x});
  }
  for (const auto& [centred, inverse] : either_order(result, BinaryFn::kMul)) {
    NormMatch m;
    const std::optional<Value> scale = m.factor(inverse);
    if (!scale || !m.is_centred(centred)) continue;
    return m.build(rewriter, result, *scale ? std::vector{m.x, *scale} : std::vector{m.x});
  }
  for (const auto& [scaled, offset] : either_order(result, BinaryFn::kAdd)) {
    NormMatch m;
    const std::vector<Value> operands = m.distributed(scaled, offset);
    if (const Value norm = m.build(rewriter, result, operands)) return norm;
  }
  return {};
}

/// Takes a Mul, and then an Add, into the Norm before it.
Value norm_with_affine(Rewriter& rewriter, Value result) {
  const bool scales = is(result, BinaryFn::kMul);
  for (const auto& [old, parameter] : either_order(result, scales ? BinaryFn::kMul : BinaryFn::kAdd)) {
    const Value norm = rewriter[old];
    if (!norm.as<op::Norm>() || norm.node().inputs.size() != (scales ? 1U : 2U)) continue;
    if (!rewriter.graph().only_user(old) || !parameter.constant() || !fits_within(parameter, old)) continue;
    std::vector<Value> operands = norm.node().inputs;
    operands.push_back(rewriter[parameter]);
    rewriter.builder().set_sources(norm.node().sources);
    rewriter.absorb(result.node());
    return rewriter.builder().add(norm.node().op, operands);
  }
  return {};
}

/// A 16-bit model widens its input for a norm, and rounds the result. A Norm does both by itself.
Value norm_between_casts(Rewriter& rewriter, Value result) {
  const Value norm = rewriter[result.input(0)];
  if (!norm.as<op::Norm>() || !norm.input(0).as<op::Cast>() || !rewriter.graph().only_user(result.input(0))) return {};
  std::vector<Value> operands = norm.node().inputs;
  operands[0] = operands[0].input(0);
  if (!is_half(result.dtype()) || operands[0].dtype() != result.dtype() || norm.dtype() != DType::kFloat32) return {};
  rewriter.builder().set_sources(norm.node().sources);
  rewriter.absorb(result.node());
  return rewriter.builder().add(norm.node().op, operands);
}

/// GroupNorm comes as a Norm over [N, groups, everything else]. With the axes apart, it can run channels-last.
Value group_norm_on_own_axes(Rewriter& rewriter, Value result) {
  const Value norm = rewriter[result.input(0)];
  if (!norm.as<op::Norm>() || norm.rank() != 3 || norm.as<op::Norm>()->axes != Ints{2} || result.rank() < 3) return {};
  const Value flat = norm.input(0);
  if (!flat.as<op::Reshape>() || !rewriter.graph().only_user(result.input(0))) return {};
  const auto per_group = exact_div(result.dim(1), flat.dim(1));
  if (flat.dim(0) != result.dim(0) || !per_group) return {};
  Builder& b = rewriter.builder();
  Shape shape = result.shape();
  shape[1] = *per_group;
  shape.insert(shape.begin() + 1, flat.dim(1));
  std::vector<Value> operands = {merged_reshape(b, flat, shape)};
  for (std::size_t i = 1; i < norm.node().inputs.size(); ++i) {
    Shape own = padded_shape(norm.input(i).shape(), 3);
    if (own[2] != 1) return {};
    own.resize(shape.size(), 1);
    operands.push_back(reshape(b, norm.input(i), own));
  }
  op::Norm attributes = *norm.as<op::Norm>();
  attributes.axes = axis_range(2, std::ssize(shape));
  b.set_sources(norm.node().sources);
  return reshape(b, b.add(attributes, operands), result.shape());
}

}  // namespace

Graph recognize_norms(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (node.op.is<op::Reshape>()) return replace_with(group_norm_on_own_axes(rewriter, node.output()));
    if (node.op.is<op::Cast>()) return replace_with(norm_between_casts(rewriter, node.output()));
    if (!node.op.is<op::Binary>() || !is_float(node.output().dtype())) return {};
    const Value norm = spelled_out_norm(rewriter, node.output());
    return replace_with(norm ? norm : norm_with_affine(rewriter, node.output()));
  });
}

}  // namespace kiln
