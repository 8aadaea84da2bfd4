#include "backends/faults.hpp"

#include <algorithm>
#include <cmath>

#include "backends/reference/reference.hpp"
#include "ir/requirement.hpp"
#include "ir/rewrite.hpp"
#include "passes/match.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A bound on the magnitude of a program's finite results, given those of its inputs.
double largest_result(const Program& program, const std::vector<double>& inputs) {
  struct Bounds {
    double low, high;
  };
  const Bounds any{-HUGE_VAL, HUGE_VAL};
  std::vector<Bounds> known;
  for (const Instruction& step : program.code) {
    const auto is_unary = [&](UnaryFn fn) { return step.code == Opcode::kUnary && step.unary == fn; };
    const auto is_binary = [&](BinaryFn fn) { return step.code == Opcode::kBinary && step.binary == fn; };
    const Bounds a = step.operand_count() > 0 ? known[step.a] : any, b = step.operand_count() > 1 ? known[step.b] : any;
    Bounds result = any;
    if (step.code == Opcode::kInput) result = {-inputs[step.a], inputs[step.a]};
    if (step.code == Opcode::kLiteral && is_float(step.type)) result = {step.real, step.real};
    if (step.code == Opcode::kCast && is_float(step.type)) result = a;
    if (is_unary(UnaryFn::kSigmoid) || is_unary(UnaryFn::kTanh)) result = {-1, 1};
    if (is_unary(UnaryFn::kRelu)) result = {0, a.high};
    if (is_binary(BinaryFn::kMin)) result = {std::min(a.low, b.low), std::min(a.high, b.high)};
    if (is_binary(BinaryFn::kMax)) result = {std::max(a.low, b.low), std::max(a.high, b.high)};
    known.push_back(result);
  }
  return std::max(-known.back().low, known.back().high);
}

bool may_overflow(const Node& node) {
  const Op& op = node.op;
  if (is_elementwise(op) || is_product(op)) {
    std::vector<double> inputs(is_product(op) ? 1 : 0, HUGE_VAL);
    std::vector<DType> types;
    for (const Value input : std::span(node.inputs).subspan(2 * inputs.size())) {
      inputs.push_back(highest_of(types.emplace_back(input.dtype())));
    }
    const Program program = is_product(op) ? *epilogue_of(op) : to_program(op, types);
    return program.empty() || largest_result(program, inputs) > highest_of(node.output().dtype());
  }
  // Every other op picks elements, or takes a mean of them.
  const auto* reduce = op.as<op::Reduce>();
  const auto* softmax = op.as<op::Softmax>();
  const auto* resize = op.as<op::Resize>();
  const auto* sample = op.as<op::GridSample>();
  const auto* scatter = op.as<op::ScatterND>();
  const auto* scatter_elements = op.as<op::ScatterElements>();
  const auto grows = [](ScatterFn fn) { return fn == ScatterFn::kAdd || fn == ScatterFn::kMul; };
  return op.is<op::Norm>() || op.is<op::Cumulate>() || (softmax && softmax->log) ||
         (reduce && (reduce->fn == ReduceFn::kSum || reduce->fn == ReduceFn::kProd)) ||
         (resize && resize->interpolation == Interpolation::kCubic) ||
         (sample && sample->interpolation == Interpolation::kCubic) || (scatter && grows(scatter->fn)) ||
         (scatter_elements && grows(scatter_elements->fn));
}

/// Whether it takes an input that the caller passes in a wider type than the model's.
bool converts_input(const Node& node, const Config& config) {
  const auto is_wide_input = [](Value value) {
    while (is_view(value.node().op)) value = value.input(0);
    return value.as<op::Input>() && !is_half(value.dtype());
  };
  return std::ranges::any_of(config.inputs, [](const Input& input) { return input.dtype.has_value(); }) &&
         std::ranges::any_of(node.inputs, is_wide_input);
}

/// Whether an instruction can make a NaN of finite numbers. `divisor_varies` is of its second operand.
bool makes_nan(const Instruction& step, bool divisor_varies) {
  using enum UnaryFn;
  constexpr UnaryFn kPartial[] = {kSqrt, kReciprocal, kExp, kLog, kAsin, kAcos, kAcosh, kAtanh};
  if (step.code == Opcode::kUnary) return std::ranges::count(kPartial, step.unary) > 0;
  const bool divides = step.binary == BinaryFn::kDiv || step.binary == BinaryFn::kMod || step.binary == BinaryFn::kRem;
  return step.code == Opcode::kBinary && (step.binary == BinaryFn::kPow || (divides && divisor_varies));
}

/// The node's program with its reports, or nothing if it needs none. Most layers go from integers to integers.
std::optional<Program> with_nan_reports(const Node& node) {
  const bool multiplies = is_product(node.op);
  if (!multiplies && !is_elementwise(node.op)) return std::nullopt;
  Program program = multiplies ? *epilogue_of(node.op) : to_program(node.op, dtypes_of(node.inputs));
  std::vector<bool> varies, may_be_nan;
  for (Instruction& step : program.code) {
    const bool is_input = step.code == Opcode::kInput;
    bool own_varies = is_input && ((multiplies && step.a == 0) || !node.inputs[step.a + multiplies].constant());
    bool own_nan = own_varies || makes_nan(step, step.operand_count() > 1 && varies[step.b]);
    const int operands[] = {step.a, step.b, step.c};
    for (const int operand : std::span(operands, step.operand_count())) {
      own_varies = own_varies || varies[operand];
      own_nan = own_nan || may_be_nan[operand];
    }
    step.reports_nan = own_nan && step.code == Opcode::kSaturate && is_quantizing(step);
    varies.push_back(own_varies);
    may_be_nan.push_back(own_nan && is_float(step.type));
  }
  return std::ranges::any_of(program.code, &Instruction::reports_nan) ? std::optional(program) : std::nullopt;
}

}  // namespace

void refuse_fault(Fault fault) {
  switch (fault) {
    case Fault::kOverflow:
      refuse(
          "a value overflows as it is rounded to 16 bits. Build with inputs like this one as `validation`, which keeps "
          "such tensors in FP32, or with the precision fp32");
    case Fault::kIndex:
      refuse("an index is out of range");
    case Fault::kDivision:
      refuse("an integer is divided by zero");
    case Fault::kSpreadNan:
      refuse(
          "its input holds a NaN or an infinity, which this layer's kernel would spread further than the model does. "
          "Build with the precision fp32, or set KILN_CUDA_KERNELS=portable; for attention under padding_mask, add "
          "attention_packing to disable_passes");
    case Fault::kRoundedNan:
      refuse(
          "a NaN is rounded to INT8, which would make it a number. Remove it from the input, or build with a precision "
          "that passes it on, such as fp8 or fp16");
    case Fault::kFaintInput:
      refuse(
          "an input, or one of its samples or tokens, is too small for FP16, whose rounding would spoil this model's "
          "answers. {}",
          kRemedyForFaintInput);
  }
  fail("a kernel reported an unknown fault");
}

void refuse_if_requirement(std::span<const Node* const> nodes, std::string_view when) {
  for (const Node* node : nodes) {
    if (const std::string* reason = requirement_of(*node)) refuse("{}{}", when, printable(*reason));
  }
}

bool reports_overflow(const Node& node, const Config& config) {
  if (node.results.empty() || !is_half(node.output().dtype()) || !may_overflow(node)) return false;
  return config.precision || !config.layer_precisions.empty() || converts_input(node, config);
}

Program reporting_overflow(Program program) {
  Instruction& last = program.code.back();
  last.reports_overflow = last.code == Opcode::kCast && is_half(last.type);
  return program;
}

std::optional<Graph> reporting_nans(const Graph& graph, const Config& config) {
  const auto is_int8 = [](const auto& entry) { return entry.second == Precision::kInt8; };
  if (config.precision != Precision::kInt8 && std::ranges::none_of(config.layer_precisions, is_int8))
    return std::nullopt;
  if (std::ranges::none_of(graph.nodes(), [](const Node* node) { return with_nan_reports(*node).has_value(); }))
    return std::nullopt;
  return rewrite(graph, reference::evaluate, [](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    const std::optional<Program> program = with_nan_reports(node);
    if (!program) return {};
    const Op op = is_product(node.op) ? with_epilogue(node.op, *program) : op::Map{*program};
    return {rewriter.builder().add(op, rewriter.operands(node))};
  });
}

}  // namespace kiln
