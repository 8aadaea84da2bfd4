#include "precision/magnitude_estimates.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "passes/match.hpp"
#include "precision/hazards.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr double kTinyDivisor = 0x1p-20;

/// The elements of other types mean something only with a scale.
bool is_plain_float(Value value) { return is_float(value.dtype()) && !is_fp8(value.dtype()); }

/// By how much a sum of `terms` products with these weights exceeds its other operand.
double gain_of_weights(const Tensor& weights, double terms) {
  constexpr std::int64_t kSamples = 1024;
  const std::int64_t step = (weights.size() / kSamples) | 1;
  double squares = 0, count = 0;
  for (std::int64_t at = 0; at < weights.size(); at += step, ++count) {
    double weight = 0;
    convert_elements(weights.as<std::byte>() + at * size_of(weights.dtype()), weights.dtype(), &weight, DType::kFloat64,
                     1);
    squares += weight * weight;
  }
  // The samples may miss the few elements of a sparse matrix.
  return squares > 0 ? std::sqrt(terms * squares / count) : largest_magnitude(weights);
}

double after_unary(UnaryFn fn, double x) {
  using enum UnaryFn;
  if (fn == kRelu || fn == kGelu || fn == kGeluTanh) return x / std::numbers::sqrt2;
  if (fn == kSqrt) return std::sqrt(x);
  if (fn == kTanh || fn == kErf || fn == kSin) return std::min(x, 1.0);
  return fn == kAbs || fn == kNeg ? x : 1;
}

/// A divisor that varies may be of any size.
double after_binary(BinaryFn fn, double a, double b, bool is_constant_b) {
  if (fn == BinaryFn::kMul) return a * b;
  if (fn == BinaryFn::kDiv) return is_constant_b && b > 0 ? a / b : a;
  if (fn == BinaryFn::kPow) return 1;
  return fn == BinaryFn::kMin && a > 0 && b > 0 ? std::min(a, b) : std::max(a, b);
}

class Estimates {
 public:
  Estimates(const Graph& graph, Purpose purpose) : magnitudes(graph.value_count()), purpose_(purpose) {}

  double of_node(const Node& node) const {
    const Op& op = node.op;
    if (is_product(op) && !(is_plain_float(node.inputs[0]) && is_plain_float(node.inputs[1]))) return 1;
    if (is_product(op) || is_elementwise(op)) return of_program(node);
    if (op.is<op::Attention>()) return of(node.inputs[2]);
    if (op.is<op::Softmax>() || op.is<op::Recurrent>() || op.is<op::Unpack>()) return 1;
    if (op.is<op::Opaque>() || !subgraphs_of(op).empty()) return of_unseen(node);
    // Every other op picks elements or averages them. A norm's result is as large as its scale and its shift.
    double largest = 0;
    for (const Value operand : std::span(node.inputs).subspan(op.is<op::Norm>() ? 1 : 0)) {
      if (is_plain_float(operand)) largest = std::max(largest, of(operand));
    }
    return largest > 0 ? largest : 1;
  }

  std::vector<double> magnitudes;

 private:
  double of(Value value) const {
    return value.constant() ? largest_magnitude(*value.constant()) : magnitudes[value.id()];
  }

  double of_unseen(const Node& node) const {
    double smallest = 1;
    if (purpose_ == Purpose::kUsualInputs) return smallest;
    for (const Value operand : node.inputs) {
      if (is_plain_float(operand) && !operand.constant()) smallest = std::min(smallest, of(operand));
    }
    return smallest;
  }

  double of_sums(const Node& product) const {
    const Value left = product.inputs[0], right = product.inputs[1];
    const Dim depth = product.op.is<op::MatMul>() ? left.dim(-1) : kiln::product(std::span(right.shape()).subspan(1));
    const auto terms = static_cast<double>(depth.is_constant() ? depth.value() : 1);
    if (right.constant()) return of(left) * gain_of_weights(*right.constant(), terms);
    return of(right) * (left.constant() ? gain_of_weights(*left.constant(), terms) : of(left));
  }

  double of_program(const Node& node) const {
    std::vector<double> sizes;
    std::vector<bool> is_constant;
    const Program program = program_of(node);
    for (const Instruction& step : program.code) {
      const Value operand = step.code == Opcode::kInput ? program_operand(node, step.a) : Value();
      double size = 1;
      if (step.code == Opcode::kInput) size = operand ? of(operand) : of_sums(node);
      if (step.code == Opcode::kLiteral) size = std::abs(step.real);
      if (step.code == Opcode::kCast) size = sizes[step.a];
      if (step.code == Opcode::kUnary) size = after_unary(step.unary, sizes[step.a]);
      if (step.code == Opcode::kWhere) size = std::max(sizes[step.b], sizes[step.c]);
      if (step.code == Opcode::kBinary)
        size = after_binary(step.binary, sizes[step.a], sizes[step.b], is_constant[step.b]);
      if (purpose_ == Purpose::kFaintInputs && step.code == Opcode::kBinary && step.binary == BinaryFn::kDiv &&
          !is_constant[step.b] && sizes[step.b] < kTinyDivisor) {
        size = 1;
      }
      sizes.push_back(is_float(step.type) ? size : 1);
      is_constant.push_back(step.code == Opcode::kLiteral || (operand && operand.constant()));
    }
    return sizes.back();
  }

  Purpose purpose_;
};

}  // namespace

std::vector<double> estimate_magnitudes(const Graph& graph, const std::function<double(Value)>& known,
                                        Purpose purpose) {
  Estimates estimates(graph, purpose);
  for (const Node* node : graph.nodes()) {
    if (node->op.is<op::Constant>()) continue;
    for (const Value value : node->outputs()) {
      const double given = known(value);
      estimates.magnitudes[value.id()] = given > 0 ? given : is_plain_float(value) ? estimates.of_node(*node) : 1;
    }
  }
  return std::move(estimates.magnitudes);
}

}  // namespace kiln
