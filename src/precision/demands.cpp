#include "precision/demands.hpp"

#include <algorithm>

#include "passes/match.hpp"
#include "precision/hazards.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// An angle's last two products stay wide: those of a timestep's or a position's embedding, or of a sine network. To go
/// on would widen the whole backbone of a network that predicts one angle.
constexpr int kMagnifiedThroughTwoProducts = 3;
/// A MatMul with up to this many weights costs little in float32, and does not count as one of the two.
constexpr std::int64_t kMostCheapWeights = 1 << 16;

bool is_binary(const Instruction& step, BinaryFn fn) { return step.code == Opcode::kBinary && step.binary == fn; }

bool is_square(const Instruction& step) {
  return is_binary(step, BinaryFn::kPow) || (is_binary(step, BinaryFn::kMul) && step.a == step.b);
}

/// Whether instruction `sine` is that of the Snake activation, x + sin(a x)^2 / a, whose slope is at most 2.
bool is_snake(const Program& program, int sine) {
  const Instruction& angle = program.code[program.code[sine].a];
  const auto squares_it = [&](const Instruction& step) { return is_square(step) && step.a == sine; };
  const auto adds_x = [&](const Instruction& step) {
    return is_binary(step, BinaryFn::kAdd) &&
           (step.a == angle.a || step.a == angle.b || step.b == angle.a || step.b == angle.b);
  };
  const std::span later = std::span(program.code).subspan(sine);
  return is_binary(angle, BinaryFn::kMul) && std::ranges::any_of(later, squares_it) &&
         std::ranges::any_of(later, adds_x);
}

Demand demand_of_unary(const Program& program, int at, Demand result) {
  using enum UnaryFn;
  switch (program.code[at].unary) {
    case kSin:
    case kCos:
    case kTan:
      return {.index = result.index, .magnified = is_snake(program, at) ? 0 : kMagnifiedThroughTwoProducts};
    case kSigmoid:
    case kTanh:
    case kErf:
    case kAtan:
      return {.index = result.index};
    case kLog:
      result.under_log = true;
      [[fallthrough]];
    case kReciprocal:
      result.rescaled = Demand::kDirectly;
      return result;
    case kExp:
    case kSoftplus:
      return {.index = result.index, .magnified = result.magnified};
    default:
      return result;
  }
}

/// What instruction `at` asks of its operands, given what is asked of it.
Demand demand_of_instruction(const Node& node, const Program& program, int at, Demand result) {
  const Instruction& step = program.code[at];
  const auto is_data = [&](int index) {
    const Instruction& operand = program.code[index];
    const Value value = operand.code == Opcode::kInput ? program_operand(node, operand.a) : Value();
    return operand.code != Opcode::kLiteral && !(value && value.constant());
  };
  if (step.code == Opcode::kCast && is_wide_integer(step.type)) return {.index = true};
  if (!is_float(step.type) || is_fp8(step.type)) return {.index = result.index};
  if (step.code == Opcode::kUnary) return demand_of_unary(program, at, result);
  if (is_binary(step, BinaryFn::kDiv) && is_data(step.b)) result.rescaled = Demand::kDirectly;
  // A logarithm shows the quiet bins of a spectrum, which the rounding of a loud one would drown.
  if (is_square(step) && result.under_log) result.magnified = kMagnifiedThroughTwoProducts;
  return result;
}

Demand demand_of_product(const Node& product, const Demand& sums, bool accumulates) {
  const Tensor* weights = product.inputs[1].constant();
  const bool is_cheap = product.op.is<op::MatMul>() && weights && weights->size() <= kMostCheapWeights;
  const bool passes = sums.rescaled == Demand::kDirectly || (sums.rescaled == Demand::kAfterProduct && accumulates);
  return {.magnified = is_cheap && sums.magnified > 1 ? sums.magnified : std::max(sums.magnified - 1, 0),
          .rescaled = passes ? Demand::kAfterProduct : Demand::kNotRescaled,
          .under_log = passes && sums.under_log};
}

/// A product of a value with a reciprocal is a quotient, whose numerator is scaled back too.
bool multiplies_by_reciprocal(const Node& node, const Program& program, const Instruction& step) {
  const auto ends_in_reciprocal = [](const Program& code, int at) {
    const Instruction& last = code.code[at];
    return (last.code == Opcode::kUnary && last.unary == UnaryFn::kReciprocal) ||
           (is_binary(last, BinaryFn::kDiv) && code.code[last.a].code == Opcode::kLiteral);
  };
  const auto is_reciprocal = [&](int at) {
    if (program.code[at].code != Opcode::kInput) return ends_in_reciprocal(program, at);
    Value value = program_operand(node, program.code[at].a);
    while (value && (value.as<op::Reshape>() || value.as<op::Transpose>() || value.as<op::Expand>())) {
      value = value.input(0);
    }
    if (!value || !(is_elementwise(value.node().op) || is_product(value.node().op))) return false;
    const Program producer = program_of(value.node());
    return ends_in_reciprocal(producer, static_cast<int>(producer.code.size()) - 1);
  };
  return is_binary(step, BinaryFn::kMul) && (is_reciprocal(step.a) || is_reciprocal(step.b));
}

void pass_through_program(const Node& node, bool accumulates, std::vector<Demand>& demands) {
  const Program program = program_of(node);
  std::vector<Demand> inner(program.code.size());
  inner.back() = demands[node.output().id()];
  for (int at = static_cast<int>(program.code.size()); at-- > 0;) {
    const Instruction& step = program.code[at];
    if (step.code != Opcode::kInput) {
      Demand demand = demand_of_instruction(node, program, at, inner[at]);
      if (multiplies_by_reciprocal(node, program, step)) demand.rescaled = Demand::kDirectly;
      const int operands[] = {step.a, step.b, step.c};
      for (const int operand : std::span(operands, step.operand_count())) inner[operand].include(demand);
    } else if (const Value operand = program_operand(node, step.a)) {
      if (is_float(operand.dtype())) demands[operand.id()].include(inner[at]);
    } else {
      for (const int side : {0, 1})
        demands[node.inputs[side].id()].include(demand_of_product(node, inner[at], accumulates));
    }
  }
}

/// Of any op that has no Program.
Demand demand_of_operand(const Node& node, std::size_t index, Demand result) {
  const Op& op = node.op;
  if (op.is<op::GridSample>() || op.is<op::RoiAlign>()) return {.index = index == 1};
  if (op.is<op::NonMaxSuppression>() || op.is<op::SelectBoxes>()) return {.index = true};
  if (op.is<op::Softmax>() || (op.is<op::Attention>() && index == 3)) return {.index = result.index, .scores = true};
  if (!shares_result_type(node, index)) return {};
  if (is_composite(op)) return {.index = result.index};
  const auto* reduce = op.as<op::Reduce>();
  if (op.is<op::Pool>() || (reduce && reduce->fn == ReduceFn::kMean)) result.magnified = 0;
  return result;
}

/// Only the need for exactness crosses into or out of a subgraph.
Demand exactness_of(const Demand& demand) { return {.index = demand.index, .magnified = demand.magnified}; }

void pass_through_subgraphs(const Node& node, std::vector<Demand>& demands) {
  const std::vector<Demand> of_outputs = demands_on_inner_outputs(node, demands);
  // An If's branches do not take its condition.
  const std::size_t skipped = node.op.is<op::If>() ? 1 : 0;
  for (const auto& inner : subgraphs_of(node.op)) {
    const std::vector<Demand> inside = find_demands(*inner, {}, of_outputs);
    for (std::size_t i = skipped; i < node.inputs.size(); ++i) {
      demands[node.inputs[i].id()].include(exactness_of(inside[inner->inputs()[i - skipped].value.id()]));
    }
  }
}

}  // namespace

void Demand::include(const Demand& other) {
  index = index || other.index;
  magnified = std::max(magnified, other.magnified);
  rescaled = std::max(rescaled, other.rescaled);
  under_log = under_log || other.under_log;
  scores = scores || other.scores;
}

std::vector<Demand> demands_on_inner_outputs(const Node& node, const std::vector<Demand>& demands) {
  const auto* loop = node.op.as<op::Loop>();
  std::vector<Demand> of_outputs(loop ? 1 : 0);  // A body's first is its condition.
  for (const Value result : node.outputs()) of_outputs.push_back(exactness_of(demands[result.id()]));
  const auto is_carried_float = [](const TensorType& type) { return is_float(type.dtype); };
  if (!loop || std::ranges::none_of(std::span(loop->results).first(loop->carried), is_carried_float)) return of_outputs;
  // What is carried is also the next iteration's input.
  const std::vector<Demand> inside = find_demands(*loop->body, {}, of_outputs);
  for (int i = 0; i < loop->carried; ++i) {
    of_outputs[1 + i].include(exactness_of(inside[loop->body->inputs()[2 + i].value.id()]));
  }
  return of_outputs;
}

std::vector<Demand> find_demands(const Graph& graph, const std::vector<bool>& accumulates,
                                 const std::vector<Demand>& of_outputs) {
  std::vector<Demand> demands(graph.value_count());
  for (std::size_t i = 0; i < of_outputs.size(); ++i) demands[graph.outputs()[i].value.id()].include(of_outputs[i]);
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    if (is_elementwise(node.op) || is_product(node.op)) {
      pass_through_program(node, !accumulates.empty() && accumulates[node.position], demands);
      continue;
    }
    if (node.op.is<op::If>() || node.op.is<op::Loop>()) {
      pass_through_subgraphs(node, demands);
      continue;
    }
    const Demand result = node.results.empty() ? Demand() : demands[node.output().id()];
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (is_float(node.inputs[i].dtype())) demands[node.inputs[i].id()].include(demand_of_operand(node, i, result));
    }
  }
  return demands;
}

}  // namespace kiln
