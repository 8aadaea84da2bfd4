#include "backends/cuda/ops/gemm/sm90/sources.hpp"

#include <algorithm>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/gemm/sm90/rounding.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

// An epilogue without the last steps that the packing instructions do for nothing.
struct TrimmedEpilogue {
  Program program;
  bool relu = false, saturate = false;
};

TrimmedEpilogue trim(const Plan& plan) {
  TrimmedEpilogue trimmed{with_quick_rounding(plan)};
  std::vector<Instruction>& code = trimmed.program.code;
  Instruction& last = code.back();
  if (last.operand_count() != 1 || code[last.a].type != DType::kFloat32) return trimmed;
  const Instruction& before = code[last.a];
  const bool after_relu = before.code == Opcode::kUnary && before.unary == UnaryFn::kRelu;
  if (last.code == Opcode::kCast && is_half(last.type) && after_relu) {
    trimmed.relu = true;
    last.a = before.a;
  } else if (last.code == Opcode::kSaturate && size_of(last.type) == 1) {
    trimmed.saturate = true;
    if (after_relu && !is_signed(last.type)) last.a = before.a;
    // A last cast to 16 bits is left undone, and selects the quick functions. A quick quotient could miss a tie.
    const bool divides = std::any_of(code.begin(), code.end(), [](const Instruction& step) {
      return step.code == Opcode::kBinary && step.binary == BinaryFn::kDiv;
    });
    last.code = Opcode::kCast;
    last.type = divides ? DType::kFloat32 : DType::kFloat16;
  }
  return trimmed;
}

// Lets an 8-bit input that is only ever converted stay in the int that it was unpacked to.
bool keep_unpacked(Program& program, int input) {
  const auto reads = [&](int at) { return program.code[at].code == Opcode::kInput && program.code[at].a == input; };
  for (const Instruction& step : program.code) {
    const int operands[] = {step.a, step.b, step.c};
    if (step.code != Opcode::kCast && std::any_of(operands, operands + step.operand_count(), reads)) return false;
  }
  for (int at = 0; at < static_cast<int>(program.code.size()); ++at) {
    if (reads(at)) program.code[at].type = DType::kInt32;
  }
  return true;
}

std::string argument_source(const EpilogueInput& input) {
  if (input.kind == EpilogueInput::kSum) return "sum";
  if (input.kind == EpilogueInput::kSecondSum) return "second_sum";
  if (input.kind == EpilogueInput::kResidual) return "residual";
  if (input.kind == EpilogueInput::kStrided)
    return format("STRIDED({}, {}, {})", device_type(input.dtype), input.slot, input.in_vectors ? 4 : 1);
  return format("{}({}({}))", is_float(input.dtype) ? "__uint_as_float" : "i32",
                input.kind == EpilogueInput::kScalar ? "SCALAR" : "CONSTANT", input.slot);
}

// Packed weights always have K last.
bool is_right_transposed(const Plan& plan) { return plan.problem.batched && plan.terms[0].weights_transposed; }

std::string mma_text(const Plan& plan, int columns) {
  const auto byte = [](DType dtype) { return is_signed(dtype) ? "s8" : "u8"; };
  std::string kind = format("k32.s32.{}.{}", byte(plan.input_type), byte(plan.weight_type)), flags;
  if (is_half(plan.input_type)) {
    kind = format("k16.f32.{0}.{0}", device_type(plan.input_type));
    flags = format(", 1, 1, {:d}, {:d}", plan.terms[0].input_transposed, is_right_transposed(plan));
  } else if (is_float(plan.input_type)) {
    kind = "k8.f32.tf32.tf32";
    flags = ", 1, 1";
  }
  std::vector<std::string> sums;
  for (int i = 0; i < columns / 2; ++i) sums.push_back(format("%{}", i + 2));
  return format("wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, %0, %1, 1{};", columns, kind, join(sums, ","), flags);
}

}  // namespace

std::string plan_source(const Plan& plan) {
  const Problem& problem = plan.problem;
  TrimmedEpilogue epilogue = trim(plan);
  std::vector<DType> types;
  std::vector<std::string> arguments = {"faults"};
  DType residual = plan.output.dtype();
  std::size_t row_axes = 1;
  for (const EpilogueInput& input : plan.epilogue_inputs) {
    const bool is_residual = input.kind == EpilogueInput::kResidual;
    const bool unpacked =
        is_residual && problem.out_bytes == 1 && keep_unpacked(epilogue.program, static_cast<int>(types.size()));
    types.push_back(unpacked ? DType::kInt32 : input.dtype);
    arguments.push_back(argument_source(input));
    if (is_residual) residual = input.dtype;
    if (input.kind == EpilogueInput::kStrided) row_axes = plan.output.shape.size() - 1;
  }
  return format(
      "#include \"device/faults.cuh\"\n"
      "using Sum = {}; using Out = {}; using Residual = {};\n"
      "constexpr int kInBytes = {}, kStepBytes = {}, kGroup = {}, kTerms = {}, kSumSets = {};\n"
      "constexpr int kConstants = {}, kRowAxes = {};\n"
      "constexpr bool kHasResidual = {}, kRagged = {}, kRelu = {}, kSaturate = {};\n"
      "constexpr bool kBatched = {}, kLeftTransposed = {}, kRightTransposed = {};\n"
      "constexpr bool kReportsOverflow = {}, kSpreadsNan = {};\n"
      "{}#define EPILOGUE epilogue({})\n#define SUM_CONSTRAINT \"+{}\"\n",
      device_type(types[0]), device_type(plan.output.dtype()), device_type(residual), plan.element_bytes(),
      problem.step_bytes, problem.group, plan.terms.size(), problem.sum_sets, problem.constants, row_axes,
      problem.has_residual, problem.ragged, epilogue.relu, epilogue.saturate, problem.batched,
      plan.terms[0].input_transposed, is_right_transposed(plan), plan.reports_overflow, plan.spreads_nan(),
      device_function("epilogue", epilogue.program, types), join(arguments), is_float(plan.input_type) ? 'f' : 'r');
}

KernelSource product_source(const Plan& plan, const Tile& tile) {
  return {"hopper_product",
          format("{}constexpr int kColumns = {}, kWarpgroups = {}, kSlabs = {}, kTeams = {}, kSplit = {};\n"
                 "constexpr int kBoxBytes = {}, kBlocksPerSm = {};\nconstexpr bool kStaged = {};\n"
                 "#define MMA_TEXT \"{}\"\n#define MMA_SUMS SUMS_OF_{}(0)\n#include \"ops/gemm/sm90/product.cuh\"\n",
                 plan_source(plan), tile.columns, tile.warpgroups, tile.slabs, tile.teams, tile.split,
                 tile.box_bytes(plan.problem), tile.blocks_per_sm(plan.problem), tile.staged,
                 mma_text(plan, tile.columns), tile.columns)};
}

KernelSource repack_source(const Plan& plan) {
  const Term& term = plan.terms[0];
  std::vector<DType> types;
  std::vector<std::string> arguments = {"faults"};
  for (std::size_t i = 0; i < term.input_count; ++i) {
    types.push_back(plan.inputs[i].dtype());
    arguments.push_back(format("INPUT({}, {})", device_type(types[i]), i));
  }
  return {"hopper_repack",
          format("#include \"device/faults.cuh\"\nusing Out = {};\n"
                 "constexpr unsigned kChannels = {}, kFoldY = {}, kFoldX = {}, kPackedChannels = {};\n"
                 "constexpr unsigned kStrideY = {}, kStrideX = {}, kStrideChannel = {};\n"
                 "{}#define ELEMENT element({})\n#include \"ops/gemm/sm90/repack.cuh\"\n",
                 device_type(plan.input_type), term.channels(), term.axes[0].fold, term.axes[1].fold,
                 term.packed_channels, term.packed_strides[0], term.packed_strides[1], term.packed_strides[2],
                 device_function("element", term.repack, types), join(arguments))};
}

}  // namespace kiln::cuda::hopper
