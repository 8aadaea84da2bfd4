#include "precision/hazards.hpp"

#include <algorithm>
#include <cmath>

#include "passes/match.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Below this, float16 loses digits.
constexpr double kSmallestHalf = 6.1e-5;

struct Term {
  Hazard hazard = Hazard::kNone;
  bool constant = false;
  double number = 0;  ///< If it is one constant.
};

bool is_wide_integer(DType dtype) { return is_integer(dtype) && size_of(dtype) > 1; }

Hazard unary_hazard(UnaryFn fn, Hazard x) {
  using enum UnaryFn;
  if (fn == kExp || fn == kSinh || fn == kCosh || fn == kReciprocal) return std::max(x, Hazard::kRange);
  if (fn == kAbs || fn == kNeg || fn == kFloor || fn == kCeil || fn == kRound || fn == kRelu) return x;
  return (fn == kSqrt || fn == kLog) && x == Hazard::kExact ? x : Hazard::kNone;
}

Hazard binary_hazard(const Instruction& instruction, const Term& a, const Term& b) {
  using enum BinaryFn;
  const BinaryFn fn = instruction.binary;
  const Hazard worst = std::max(a.hazard, b.hazard);
  const auto is_tiny = [](const Term& t) { return t.number != 0 && std::abs(t.number) < kSmallestHalf; };
  if (fn == kPow || (fn == kMul && instruction.a == instruction.b)) return std::max(worst, Hazard::kRange);
  if ((fn == kAdd || fn == kMax) && (is_tiny(a) || is_tiny(b))) return std::max(worst, Hazard::kRange);
  if (fn == kMin || fn == kMax) {
    // A bound such as the largest float never shows in the result.
    const double sign = fn == kMin ? 1 : -1;
    return b.number * sign > 0 ? a.hazard : a.number * sign > 0 ? b.hazard : worst;
  }
  if (fn != kMul && fn != kDiv) return worst;
  // Data that is scaled by a size, or divided by a sum, is plain data again.
  const auto is_data = [](const Term& t) { return !t.constant && t.hazard != Hazard::kExact; };
  if (fn == kDiv && is_data(b)) return a.hazard == Hazard::kHuge ? a.hazard : Hazard::kNone;
  if (worst == Hazard::kExact && (is_data(a) || is_data(b))) return is_data(a) ? a.hazard : b.hazard;
  return worst;
}

Hazard program_hazard(const Program& program, const std::vector<Term>& inputs, double limit) {
  std::vector<Term> terms;
  for (const Instruction& instruction : program.code) {
    Term term;
    switch (instruction.code) {
      case Opcode::kInput:
        term = inputs[instruction.a];
        break;
      case Opcode::kLiteral:
        term = {Hazard::kNone, true, instruction.real};
        if (std::isfinite(term.number) && std::abs(term.number) > limit) term.hazard = Hazard::kHuge;
        break;
      case Opcode::kUnary:
        term.hazard = unary_hazard(instruction.unary, terms[instruction.a].hazard);
        break;
      case Opcode::kBinary:
        term.hazard = binary_hazard(instruction, terms[instruction.a], terms[instruction.b]);
        break;
      case Opcode::kWhere:
        term.hazard = std::max(terms[instruction.b].hazard, terms[instruction.c].hazard);
        break;
      case Opcode::kCast:
        term = terms[instruction.a];
        break;
      case Opcode::kSaturate:
        break;
    }
    if (instruction.type == DType::kBool || is_8bit(instruction.type)) term.hazard = Hazard::kNone;
    terms.push_back(term);
  }
  return terms.back().hazard;
}

Program program_of(const Node& node) {
  if (is_product(node.op)) return *epilogue_of(node.op);
  std::vector<DType> types;
  for (const Value input : node.inputs) types.push_back(input.dtype());
  return to_program(node.op, types);
}

Hazard forward_hazard(const Node& node, const std::vector<Hazard>& hazards, double limit) {
  const Op& op = node.op;
  if (const Tensor* data = node.output().constant()) {
    return is_float(data->dtype()) && largest_magnitude(*data) > limit ? Hazard::kHuge : Hazard::kNone;
  }
  if (is_elementwise(op) || is_product(op)) {
    std::vector<Term> terms;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Value input = node.inputs[i];
      const Tensor* data = input.constant();
      // Zero points are integers too, and so are a product's sums, but no sizes.
      const bool sizes = is_wide_integer(input.dtype()) && !data && !is_product(input.node().op);
      terms.push_back({sizes ? Hazard::kExact : hazards[input.id()], data != nullptr,
                       data && data->size() == 1 ? data->to_doubles()[0] : 0});
      // One node that reads a value twice may square it.
      if (i == 1 && input == node.inputs[0] && is(node.output(), BinaryFn::kMul)) {
        return std::max(terms[0].hazard, Hazard::kRange);
      }
    }
    if (is_product(op)) {
      // An outer product, as of positions and frequencies, is as exact as its operands.
      const bool outer = op.is<op::MatMul>() && node.inputs[0].dim(-1) == 1;
      terms[1] = {outer ? std::max(terms[0].hazard, terms[1].hazard) : Hazard::kNone};
      terms.erase(terms.begin());
      if (is_bare_product(op)) return terms[0].hazard;
    }
    return program_hazard(program_of(node), terms, limit);
  }
  if (is_composite(op)) return Hazard::kNone;
  Hazard worst = Hazard::kNone;
  const auto* reduce = op.as<op::Reduce>();
  if (op.is<op::Cumulate>() || (reduce && (reduce->fn == ReduceFn::kSum || reduce->fn == ReduceFn::kProd))) {
    worst = Hazard::kRange;
  }
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (shares_result_type(node, i)) worst = std::max(worst, hazards[node.inputs[i].id()]);
  }
  return worst;
}

/// Whether operand `index` holds coordinates.
bool reads_coordinates(const Node& node, std::size_t index) {
  if (node.op.is<op::GridSample>() || node.op.is<op::RoiAlign>()) return index == 1;
  if (node.op.is<op::NonMaxSuppression>() || node.op.is<op::SelectBoxes>()) return true;
  if (!is_elementwise(node.op)) return false;
  const Program program = program_of(node);
  return std::any_of(program.code.begin(), program.code.end(), [&](const Instruction& i) {
    return i.code == Opcode::kCast && is_wide_integer(i.type) && is_float(program.code[i.a].type);
  });
}

}  // namespace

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

std::vector<Hazard> find_hazards(const Graph& graph, DType narrow) {
  // The margin lets a mask of the lowest float16 be added to a score, or to a second mask.
  const double limit = highest_of(narrow) / 4;
  std::vector<Hazard> hazards(graph.value_count());
  for (const Node* node : graph.nodes()) {
    if (node->results.empty() || !is_float(node->output().dtype())) continue;
    hazards[node->output().id()] = forward_hazard(*node, hazards, limit);
  }
  std::vector<bool> coordinates(graph.value_count());
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    const bool passes_on = !node.results.empty() && coordinates[node.output().id()];
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Value input = node.inputs[i];
      if (!is_float(input.dtype())) continue;
      if (reads_coordinates(node, i) || (passes_on && (is_elementwise(node.op) || shares_result_type(node, i)))) {
        coordinates[input.id()] = true;
        hazards[input.id()] = std::max(hazards[input.id()], Hazard::kExact);
      }
    }
  }
  return hazards;
}

}  // namespace kiln
