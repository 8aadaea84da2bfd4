#include "precision/hazards.hpp"

#include <algorithm>
#include <cmath>

#include "ir/packed_weights.hpp"
#include "passes/match.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Below this, float16 loses digits.
constexpr double kSmallestHalf = 6.1e-5;

/// What follows from the ops that made a value.
struct Traits {
  Hazard hazard = Hazard::kNone;
  bool constant = false;
  double number = 0;        ///< If it is one constant.
  bool bounded = false;     ///< Within [-1, 1].
  bool reciprocal = false;  ///< Multiplying by it divides by data.
  bool is_sum = false;      ///< It comes from a product whose results have no bound.
  bool is_raw = false;      ///< It comes from a float input, with no layer in between.
  bool is_share = false;    ///< It comes from a softmax, and may be far too small for 16 bits.

  bool is_data() const { return !constant && hazard != Hazard::kExact; }
};

Hazard at_least(Hazard hazard, const Traits& x) { return std::max(hazard, x.hazard); }
/// Of a root or a reciprocal, which is no longer on the scale of a square.
Hazard unsquared(const Traits& x) { return x.hazard == Hazard::kSquare ? Hazard::kRange : x.hazard; }

Traits either_of(const Traits& a, const Traits& b) {
  return {.hazard = std::max(a.hazard, b.hazard),
          .is_sum = a.is_sum || b.is_sum,
          .is_raw = a.is_raw || b.is_raw,
          .is_share = a.is_share || b.is_share};
}

Traits reciprocal_of(const Traits& x) { return {.hazard = std::max(unsquared(x), Hazard::kRange), .reciprocal = true}; }

Traits unary_traits(UnaryFn fn, const Traits& x) {
  using enum UnaryFn;
  if (fn == kReciprocal) return reciprocal_of(x);
  if (fn == kExp || fn == kSinh || fn == kCosh) return {.hazard = at_least(Hazard::kRange, x)};
  if (fn == kAbs || fn == kNeg || fn == kFloor || fn == kCeil || fn == kRound || fn == kRelu) return either_of(x, x);
  // A norm is not yet scaled back.
  if (fn == kSqrt)
    return {.hazard = x.hazard == Hazard::kHuge ? Hazard::kRange : unsquared(x), .reciprocal = x.reciprocal};
  if (fn == kLog) return {.hazard = x.hazard == Hazard::kExact ? x.hazard : Hazard::kNone};
  return {.bounded = fn == kSin || fn == kCos || fn == kTanh || fn == kSigmoid || fn == kErf};
}

/// `exponent` is 0 where it is not known.
Traits power_traits(const Traits& base, const Traits& power, double exponent) {
  if (exponent < 0) return reciprocal_of(base);
  const bool grows = !base.bounded && (exponent == 0 || exponent > 1);
  return {.hazard =
              at_least(grows ? at_least(Hazard::kSquare, base) : std::max(Hazard::kRange, unsquared(base)), power)};
}

Traits product_traits(BinaryFn fn, const Traits& a, const Traits& b) {
  // Data that is divided by a sum, or scaled by a size, is plain data again.
  const auto scaled_back = [](const Traits& x) { return Traits{x.hazard == Hazard::kHuge ? x.hazard : Hazard::kNone}; };
  if (fn == BinaryFn::kDiv && b.is_data())
    return a.constant && a.hazard == Hazard::kNone ? reciprocal_of(b) : scaled_back(a);
  if (fn == BinaryFn::kMul && a.is_data() && b.is_data() && a.reciprocal != b.reciprocal) {
    return scaled_back(a.reciprocal ? b : a);
  }
  Traits result = either_of(a, b);
  if (result.hazard == Hazard::kExact && (a.is_data() || b.is_data()))
    result.hazard = a.is_data() ? a.hazard : b.hazard;
  result.reciprocal = a.reciprocal || b.reciprocal;
  return result;
}

Traits binary_traits(const Instruction& step, const Traits& a, const Traits& b) {
  using enum BinaryFn;
  const BinaryFn fn = step.binary;
  if (fn == kPow) return power_traits(a, b, b.number);
  if (fn == kMul && step.a == step.b) return power_traits(a, {}, 2);
  if (fn == kMul || fn == kDiv) return product_traits(fn, a, b);
  Traits result = either_of(a, b);
  const auto is_tiny = [](const Traits& t) { return t.number != 0 && std::abs(t.number) < kSmallestHalf; };
  if ((fn == kAdd || fn == kMax) && (is_tiny(a) || is_tiny(b))) {
    result.hazard = at_least(Hazard::kRange, result);
  } else if (fn == kMin || fn == kMax) {
    // A bound such as the largest float never shows in the result.
    const double sign = fn == kMin ? 1 : -1;
    result.hazard = b.number * sign > 0 ? a.hazard : a.number * sign > 0 ? b.hazard : result.hazard;
  }
  return result;
}

class ForwardRules {
 public:
  // The margin lets a mask of the lowest float16 be added to a score, or to a second mask.
  ForwardRules(const Graph& graph, DType narrow)
      : values(graph.value_count()), accumulates(graph.nodes().size()), limit_(highest_of(narrow) / 4) {
    for (const Node* node : graph.nodes()) {
      for (const Value result : node->outputs()) values[result.id()] = of_value(result);
    }
  }

  std::vector<Traits> values;
  std::vector<bool> accumulates;  ///< By node.

 private:
  Traits of_value(Value value) {
    if (const Tensor* data = value.constant()) {
      const bool huge = is_float(data->dtype()) && largest_magnitude(*data) > limit_;
      return {huge ? Hazard::kHuge : Hazard::kNone, true, data->size() == 1 ? data->to_doubles()[0] : 0};
    }
    if (is_packed_weight(value)) {
      const double peak = std::ldexp(largest_magnitude(*value.input(1).constant()), value.as<op::Unpack>()->bits);
      const bool vanishes = peak > 0 && peak < 16 * kSmallestHalf;
      return {peak > limit_ || vanishes ? Hazard::kHuge : Hazard::kNone, true};
    }
    if (is_float(value.dtype())) return of_node(value.node());
    // A product's sums are wide integers too, but no sizes.
    return {is_wide_integer(value.dtype()) && !is_product(value.node().op) ? Hazard::kExact : Hazard::kNone};
  }

  Traits of_node(const Node& node) {
    const Op& op = node.op;
    if (op.is<op::Input>()) return {.is_raw = true};
    // One node that reads a value twice squares it.
    if (is(node.output(), BinaryFn::kMul) && node.inputs[0] == node.inputs[1]) {
      return power_traits(values[node.inputs[0].id()], {}, 2);
    }
    // FP8 operands fill their range, so their sums exceed FP16's until the scales are applied.
    if (is_product(op) && is_fp8(node.inputs[0].dtype()) && epilogue_of(op)->empty()) return {Hazard::kRange};
    if (is_elementwise(op) || is_product(op)) return of_program(node);
    if (const auto* softmax = op.as<op::Softmax>()) return {.is_share = !softmax->log};
    if (is_composite(op)) return {};
    if (is_view(op)) {
      Traits moved = values[node.inputs[0].id()];
      moved.constant = false;
      return moved;
    }
    Traits result;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (shares_result_type(node, i)) result = either_of(result, values[node.inputs[i].id()]);
    }
    const auto* reduce = op.as<op::Reduce>();
    if (op.is<op::Cumulate>() || (reduce && (reduce->fn == ReduceFn::kSum || reduce->fn == ReduceFn::kProd))) {
      result.hazard = at_least(Hazard::kRange, result);
    }
    return result;
  }

  Traits of_accumulators(const Node& product) {
    const Traits &a = values[product.inputs[0].id()], &b = values[product.inputs[1].id()];
    const bool of_squares = a.hazard == Hazard::kSquare || b.hazard == Hazard::kSquare;
    const bool is_sum = accumulates[product.position] = of_squares || (!a.constant && !b.constant);
    // An outer product, as of positions and frequencies, is as exact as its operands.
    const bool outer = product.op.is<op::MatMul>() && product.inputs[0].dim(-1) == 1;
    return {.hazard = outer ? at_least(a.hazard, b) : of_squares ? Hazard::kRange : Hazard::kNone, .is_sum = is_sum};
  }

  Traits of_program(const Node& node) {
    std::vector<Traits> terms;
    for (const Program program = program_of(node); const Instruction& step : program.code) {
      Traits term;
      if (step.code == Opcode::kInput) {
        const Value operand = program_operand(node, step.a);
        term = operand ? values[operand.id()] : of_accumulators(node);
      } else if (step.code == Opcode::kLiteral) {
        term = {std::isfinite(step.real) && std::abs(step.real) > limit_ ? Hazard::kHuge : Hazard::kNone, true,
                step.real};
      } else if (step.code == Opcode::kUnary) {
        term = unary_traits(step.unary, terms[step.a]);
      } else if (step.code == Opcode::kBinary) {
        term = binary_traits(step, terms[step.a], terms[step.b]);
      } else if (step.code == Opcode::kWhere) {
        term = either_of(terms[step.b], terms[step.c]);
      } else if (step.code == Opcode::kCast) {
        term = terms[step.a];
      }
      if (step.type == DType::kBool || is_quantized_type(step.type)) term.hazard = Hazard::kNone;
      terms.push_back(term);
    }
    terms.back().constant = false;
    return terms.back();
  }

  double limit_;
};

Hazard hazard_from(const Demand& demand, const Traits& value, bool is_input) {
  // A mask that the caller gives may hold the lowest float.
  if (demand.scores && value.is_raw && !is_input) return Hazard::kHuge;
  if (demand.index || demand.magnified > 0) return Hazard::kExact;
  const bool may_be_large = value.is_sum || value.hazard != Hazard::kNone;
  if (demand.rescaled != Demand::kNotRescaled && may_be_large && !value.reciprocal) return Hazard::kSquare;
  if (demand.under_log && value.is_share) return Hazard::kSquare;
  return demand.under_log && demand.rescaled == Demand::kDirectly ? Hazard::kRange : Hazard::kNone;
}

}  // namespace

bool is_wide_integer(DType dtype) { return is_integer(dtype) && size_of(dtype) > 1; }

Value program_operand(const Node& node, int index) {
  if (!is_product(node.op)) return node.inputs[index];
  return index == 0 ? Value() : node.inputs[index + 1];
}

bool shares_result_type(const Node& node, std::size_t index) {
  switch (node.op.kind()) {
    using enum OpKind;
    case kConcat:
    case kPad:
      return true;
    case kScatterElements:
    case kScatterND:
      return index != 1;
    case kAttention:
      return index < 3;
    case kReshape:
    case kTranspose:
    case kExpand:
    case kSlice:
    case kGather:
    case kGatherElements:
    case kGatherND:
    case kReduce:
    case kCumulate:
    case kTopK:
    case kPool:
    case kResize:
    case kSoftmax:
    case kNorm:
      return index == 0;
    default:
      return false;
  }
}

std::vector<Hazard> find_hazards(const Graph& graph, DType narrow, const std::vector<Demand>& of_outputs) {
  const ForwardRules rules(graph, narrow);
  const std::vector<Demand> demands = find_demands(graph, rules.accumulates, of_outputs);
  std::vector<Hazard> hazards(graph.value_count());
  for (const Node* node : graph.nodes()) {
    for (const Value value : node->outputs()) {
      if (!is_float(value.dtype())) continue;
      const Traits& traits = rules.values[value.id()];
      hazards[value.id()] = at_least(hazard_from(demands[value.id()], traits, node->op.is<op::Input>()), traits);
    }
  }
  return hazards;
}

}  // namespace kiln
