#include "backends/cuda/ops/gemm/sm90/sources.hpp"

#include <algorithm>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/jit/config_struct.hpp"
#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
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
  if (input.kind == EpilogueInput::kSum) return "e.sum";
  if (input.kind == EpilogueInput::kSecondSum) return "e.second_sum";
  if (input.kind == EpilogueInput::kResidual) return "e.residual()";
  if (input.kind == EpilogueInput::kStrided)
    return format("e.template strided<{}, {}>({})", device_type(input.dtype), input.in_vectors ? 4 : 1, input.slot);
  return format("{}({}({}))", is_float(input.dtype) ? "__uint_as_float" : "i32",
                input.kind == EpilogueInput::kScalar ? "e.scalar" : "e.constant", input.slot);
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
    kind = is_fp8(plan.input_type) ? "k32.f32.e4m3.e4m3" : "k8.f32.tf32.tf32";
    flags = ", 1, 1";
  }
  std::vector<std::string> sums;
  for (int i = 0; i < columns / 2; ++i) sums.push_back(format("%{}", i + 2));
  return format("wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, %0, %1, 1{};", columns, kind, join(sums, ","), flags);
}

/// The config's element-wise functor, which calls `program`.
void define_result(ConfigStruct& config, const Program& program, std::span<const DType> types,
                   const std::vector<std::string>& arguments) {
  config.append("static " + device_function("program", program, types));
  config.append("  template <class Element>\n");
  config.static_function("result(Faults& faults, const Element& e)", format("program({})", join(arguments)));
}

void define_epilogue(ConfigStruct& config, const Plan& plan) {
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
  config.type("Sum", types[0]);
  config.type("Out", plan.output.dtype());
  config.type("Residual", residual);
  config.constant("kConstants", problem.constants);
  config.constant("kRowAxes", row_axes);
  config.constant("kHasResidual", problem.has_residual);
  config.constant("kRelu", epilogue.relu);
  config.constant("kSaturate", epilogue.saturate);
  config.constant("kReportsOverflow", plan.reports_overflow);
  config.constant("kSpreadsNan", plan.spreads_nan());
  define_result(config, epilogue.program, types, arguments);
}

/// All of the config that is the same for every tile.
ConfigStruct problem_config(const Plan& plan) {
  const Problem& problem = plan.problem;
  ConfigStruct config;
  config.constant("kInBytes", plan.element_bytes());
  config.constant("kStepBytes", problem.step_bytes);
  config.constant("kGroup", problem.group);
  config.constant("kTerms", plan.terms.size());
  config.constant("kSumSets", problem.sum_sets);
  config.constant("kVolume", std::ranges::any_of(plan.terms, &Term::is_volume));
  config.constant("kRagged", problem.ragged);
  config.constant("kBatched", problem.batched);
  config.constant("kSkipsRows", plan.token_rows > 0);
  config.constant("kLeftTransposed", plan.terms[0].input_transposed);
  config.constant("kRightTransposed", is_right_transposed(plan));
  define_epilogue(config, plan);
  return config;
}

ConfigStruct tile_config(const Plan& plan, const Tile& tile, int box_bytes) {
  ConfigStruct config = problem_config(plan);
  config.constant("kColumns", tile.columns);
  config.constant("kWarpgroups", tile.warpgroups);
  config.constant("kSlabs", tile.slabs);
  config.constant("kStaged", tile.staged);
  config.constant("kTeams", tile.teams);
  config.constant("kSplit", tile.split);
  config.constant("kPair", tile.pair);
  config.constant("kBoxBytes", box_bytes);
  config.append(format("  WGMMA_MEMBERS(\"{}\", SUMS_OF_{}, \"+{}\")\n", mma_text(plan, tile.columns), tile.columns,
                       is_float(plan.input_type) ? 'f' : 'r'));
  return config;
}

void define_patches(ConfigStruct& config, const Plan& plan, const Tile& tile) {
  const auto& [y, x] = plan.terms[0].axes;
  config.constant("kPatches", true);
  config.constant("kKeepsWeights", tile.keeps_weights);
  config.constant("kTapsX", x.taps);
  config.constant("kTapsY", y.taps);
  config.constant("kDilationX", x.dilation);
  config.constant("kDilationY", y.dilation);
  config.constant("kReachX", plan.problem.filter.reach_x);
  config.constant("kReachY", plan.problem.filter.reach_y);
  const auto bytes = [&](std::size_t term) {
    return term < plan.terms.size() ? plan.terms[term].tap_channels() * plan.element_bytes() : 0;
  };
  config.append(format("  static DEV constexpr int term_bytes(int term) {{ return term == 0 ? {} : {}; }}\n", bytes(0),
                       bytes(1)));
}

}  // namespace

std::string signature_of(const Plan& plan) {
  std::string text = format("{} {}", problem_config(plan).members(), to_string(plan.weight_type));
  for (const Term& term : plan.terms) {
    for (const Axis& axis : {term.z, term.axes[0], term.axes[1]})
      text += format(" {}/{}/{}", axis.taps, axis.stride, axis.dilation);
    text += format(" {}", term.groups);
  }
  return plan.terms[0].repack.empty() ? text : text + repack_source(plan).text;
}

KernelSource chain_source(const Chain& chain, int warpgroups) {
  constexpr const char* kRoles[] = {"Head", "Body", "Tail"};
  std::string text = "#include \"ops/gemm/sm90/chain.cuh\"\n";
  ConfigStruct config;
  for (const Chain::Role role : Chain::kRoles) {
    const Plan* plan = chain.gemms[role];
    config.append(format("  using {} = {}Config;\n", kRoles[role], kRoles[plan ? role : Chain::kBody]));
    if (!plan) continue;
    const int box_bytes = role == Chain::kHead ? chain.body().problem.step_bytes : kChainBoxBytes;
    ConfigStruct gemm = tile_config(*plan, chain.tile(role, warpgroups), box_bytes);
    gemm.constant("kSteps", plan->problem.steps);
    gemm.constant("kFirstTermSteps", plan->steps(plan->terms[0]));
    text += gemm.text(format("{}Config : GemmDefaults", kRoles[role]));
  }
  config.constant("kHasHead", chain.head() != nullptr);
  config.constant("kHasTail", chain.tail() != nullptr);
  config.constant("kStoresBody", chain.stores_body);
  return {"hopper_chain", text + config.text("Config") + "CHAIN_KERNEL(hopper_chain, Config)\n"};
}

KernelSource product_source(const Plan& plan, const Tile& tile, const Ending* ending) {
  ConfigStruct config = tile_config(plan, tile, tile.box_bytes(plan.problem));
  config.constant("kBlocksPerSm", ending && tile.staged ? 1 : tile.blocks_per_sm(plan.problem));
  if (ending) ending->define(config, tile);
  if (tile.patches) define_patches(config, plan, tile);
  const char* parts = tile.patches           ? "PatchLoader, PatchLoop"
                      : plan.problem.batched ? "BatchLoader, MainLoop"
                                             : "ImplicitGemmLoader, MainLoop";
  const std::string store = format("{}_store", ending ? ending->name() : tile.staged ? "staged" : "direct");
  return {"hopper_product", format("#include \"ops/gemm/sm90/gemm.cuh\"\n#include \"ops/gemm/sm90/{}.cuh\"\n{}"
                                   "GEMM_KERNEL(hopper_product, Config, {}, {})\n",
                                   store, config.text("Config : GemmDefaults"), parts, camel_case(store))};
}

KernelSource repack_source(const Plan& plan) {
  const Term& term = plan.terms[0];
  std::vector<DType> types;
  std::vector<std::string> arguments = {"faults"};
  for (std::size_t i = 0; i < term.input_count; ++i) {
    types.push_back(plan.inputs[i].dtype());
    arguments.push_back(format("e.template input<{}>({})", device_type(types[i]), i));
  }
  ConfigStruct config;
  config.type("Out", plan.input_type);
  config.constant("kChannels", term.channels());
  config.constant("kVolume", term.is_volume());
  config.constant("kFoldY", term.axes[0].fold);
  config.constant("kFoldX", term.axes[1].fold);
  config.constant("kPackedChannels", term.packed_channels);
  config.constant("kStrideY", term.packed_strides[0]);
  config.constant("kStrideX", term.packed_strides[1]);
  config.constant("kStrideChannel", term.packed_strides[2]);
  define_result(config, term.repack, types, arguments);
  return {"hopper_repack", format("#include \"ops/gemm/sm90/repack.cuh\"\n{}REPACK_KERNEL(hopper_repack, Config)\n",
                                  config.text("Config"))};
}

}  // namespace kiln::cuda::hopper
