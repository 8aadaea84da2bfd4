#include "backends/cuda/ops/gemm/sm90/plan.hpp"

#include <algorithm>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "backends/cuda/ops/gemm/sm90/pixel_groups.hpp"
#include "backends/cuda/ops/gemm/sm90/terms.hpp"
#include "backends/cuda/ops/lower.hpp"
#include "backends/faults.hpp"
#include "backends/skipped_rows.hpp"
#include "ir/packed_weights.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

constexpr int kMaxConstants = 6;
// Outputs from this size on are stored through shared memory, by persistent blocks.
constexpr std::int64_t kLargeOutput = 1 << 20;

bool is_plain_product(const Node& node) {
  return node.op.is<op::Conv>() || (node.op.is<op::MatMul>() && !packed_weight_of(node));
}

bool has_tensor_core_types(const Node& node, const Config& config) {
  const DType in = node.inputs[0].dtype(), out = node.output().dtype();
  return uses_tensor_cores(in, config) &&
         (is_half(out) || is_quantized_type(out) || out == DType::kFloat32 || out == DType::kInt32);
}

Program full_epilogue(const Node& node) {
  const Program& epilogue = *epilogue_of(node.op);
  return epilogue.empty() ? Program::cast(accumulator_type(node.inputs[0].dtype()), node.output().dtype()) : epilogue;
}

// The sum that input `index` is a term of: the last of the additions that each are the only use of the one before.
// -1 if the input is read more than once.
int enclosing_sum(const Program& program, int index) {
  int at = -1;
  for (int i = 0; i < static_cast<int>(program.code.size()); ++i) {
    if (program.code[i].code != Opcode::kInput || program.code[i].a != index) continue;
    if (at >= 0) return -1;
    at = i;
  }
  while (at >= 0) {
    int uses = 0, user = 0;
    for (int i = at + 1; i < static_cast<int>(program.code.size()); ++i) {
      const Instruction& step = program.code[i];
      const int operands[] = {step.a, step.b, step.c};
      const auto count = std::count(operands, operands + step.operand_count(), at);
      uses += static_cast<int>(count);
      if (count) user = i;
    }
    const Instruction& next = program.code[user];
    if (uses != 1 || next.code != Opcode::kBinary || next.binary != BinaryFn::kAdd) break;
    at = user;
  }
  return at;
}

// Whether the result of `inner`, as input `index` of `outer`, is its sums plus something, and only added to the outer
// sums. Takes the last rounding off `inner`.
bool joins_sums(const Program& outer, int index, Program& inner) {
  if (inner.code.back().code == Opcode::kCast && inner.code.back().a + 2 == static_cast<int>(inner.code.size())) {
    inner.code.pop_back();
  }
  const int sum = enclosing_sum(outer, 0);
  return sum >= 0 && enclosing_sum(outer, index) == sum &&
         enclosing_sum(inner, 0) + 1 == static_cast<int>(inner.code.size());
}

// If epilogue input `index` is a product with an epilogue over constants, makes that product a second term, and
// its constants take the input's place. With `shares_sums` it goes on in the same sums. Integers have a scale, and a
// gate an activation, and so sums of their own.
void fold_shortcut(Plan& plan, std::vector<Value>& operands, int index, bool shares_sums, const Request& request) {
  const Value value = operands[index];
  const Node& node = value.node();
  if (!is_plain_product(node) || value.shape() != plan.output.shape) return;
  Program inner = full_epilogue(node);
  if (reports_overflow(node, request.device.config())) inner = reporting_overflow(std::move(inner));
  if ((shares_sums && (value.dtype() != plan.input_type || !joins_sums(plan.epilogue, index, inner))) ||
      !has_device_types(inner) ||
      !std::all_of(node.inputs.begin() + 2, node.inputs.end(), [](Value input) { return input.constant(); })) {
    return;
  }
  Plan folded = plan;
  const auto simple = [](const Term& term) { return term.weights && term.groups == 1 && term.repack.empty(); };
  if (!add_term(folded, node, request.region) || folded.terms.size() > 2 ||
      !std::all_of(folded.terms.begin(), folded.terms.end(), simple))
    return;

  std::vector<Value> kept = operands;
  kept.erase(kept.begin() + index);
  Program program;
  std::vector<int> outer_inputs = {program.input(0, accumulator_type(plan.input_type))};
  for (std::size_t i = 1; i < kept.size(); ++i)
    outer_inputs.push_back(program.input(static_cast<int>(i), kept[i].dtype()));
  std::vector<int> inner_inputs;
  if (shares_sums) {
    inner_inputs.push_back(program.literal(DType::kFloat32, -0.0));  // Adding -0 compiles to nothing.
  } else {
    inner_inputs.push_back(program.input(static_cast<int>(kept.size()), accumulator_type(plan.input_type)));
    kept.emplace_back();
    folded.problem.sum_sets = 2;
  }
  for (const Value constant : std::span(node.inputs).subspan(2)) {
    inner_inputs.push_back(program.input(static_cast<int>(kept.size()), constant.dtype()));
    kept.push_back(constant);
  }
  outer_inputs.insert(outer_inputs.begin() + index, program.call(inner, inner_inputs));
  if (program.call(plan.epilogue, outer_inputs) + 1 != static_cast<int>(program.code.size())) return;
  folded.epilogue = std::move(program);
  plan = std::move(folded);
  operands = std::move(kept);
}

// An operand that is none stands for the second term's sums.
bool place_epilogue_inputs(Plan& plan, const std::vector<Value>& operands) {
  using enum EpilogueInput::Kind;
  int counts[kStrided + 1] = {};
  plan.epilogue_inputs = {{kSum, accumulator_type(plan.input_type)}};
  for (const Value value : std::span(operands).subspan(1)) {
    if (!value) {
      plan.epilogue_inputs.push_back({kSecondSum, accumulator_type(plan.input_type)});
      continue;
    }
    if (!has_device_type(value.dtype())) return false;
    EpilogueInput input{kStrided, value.dtype(), 0, value.constant(), false, plan.inputs.size()};
    const bool tabled = input.values && size_of(input.dtype) <= 4 && input.dtype != DType::kUInt32;
    const auto matrix = value.shape() == plan.output.shape ? as_matrix(strided(value)) : std::nullopt;
    const std::int64_t count = tabled ? input.values->size() : 0;
    const bool by_channel = count > 1 && value.dim(-1) == count && count * plan.pixels == plan.channels();
    // A refit in place changes memory alone, so no weight may be a launch's parameter.
    if (count == 1 && !value.is_weight() && counts[kScalar] < kMaxScalars) {
      input.kind = kScalar;
    } else if ((count == 1 || by_channel) && counts[kConstant] < kMaxConstants) {
      input.kind = kConstant;
    } else if (matrix && !counts[kResidual] && size_of(input.dtype) == size_of(plan.output.dtype()) &&
               (size_of(input.dtype) != 2 || is_half(input.dtype))) {
      input.kind = kResidual;
      plan.inputs.push_back(*matrix);
      plan.problem.ragged = plan.problem.ragged || !suits_bulk_copies(*matrix);
    } else if (counts[kStrided] < kMaxStrided && plan.output.shape.size() <= kMaxRowAxes + 1 && plan.pixels == 1) {
      plan.inputs.push_back(strided(value));
      input.in_vectors = value.rank() > 0 && value.dim(-1) == plan.channels() && size_of(input.dtype) <= 4 &&
                         suits_bulk_copies(plan.inputs.back());
    } else {
      return false;
    }
    input.slot = counts[input.kind]++;
    plan.epilogue_inputs.push_back(input);
  }
  plan.problem.constants = std::max(counts[kConstant], 1);
  plan.problem.has_residual = counts[kResidual] > 0;
  return true;
}

// Roughly in instructions for each element.
int length_of(const Program& program) {
  int length = 0;
  for (const Instruction& step : program.code) {
    if (step.code == Opcode::kUnary && step.unary != UnaryFn::kRelu) length += 8;
    if (step.code == Opcode::kBinary || step.code == Opcode::kWhere || step.code == Opcode::kSaturate) ++length;
  }
  return length;
}

PatchFilter patch_filter(const Plan& plan) {
  const auto is_plain = [](const Term& term) {
    return term.weights && !term.is_matrix && term.repack.empty() && term.axes[0].stride == 1 &&
           term.axes[1].stride == 1;
  };
  if (plan.output.shape.size() != 4 || !std::ranges::all_of(plan.terms, is_plain)) return {};
  const auto& [y, x] = plan.terms[0].axes;
  const std::int64_t reach_x = (x.taps - 1) * x.dilation, reach_y = (y.taps - 1) * y.dilation;
  if ((plan.terms.size() > 1 && !plan.reads_concat()) || std::max(reach_x, reach_y) > PatchFilter::kFarthestReach)
    return {};
  return {static_cast<int>(x.taps * y.taps), static_cast<int>(reach_x), static_cast<int>(reach_y)};
}

void describe_problem(Plan& plan, const Lowering& lowering) {
  Problem& problem = plan.problem;
  const auto total_bytes = [&](int step_bytes) {
    problem.step_bytes = step_bytes;
    problem.steps = 0;
    for (const Term& term : plan.terms) problem.steps += plan.steps(term);
    return std::int64_t{problem.steps} * step_bytes;
  };
  // Narrow steps are twice as many, so they must save much padding.
  const std::int64_t narrow = total_bytes(64);
  const Term& term = plan.terms[0];
  problem.batched = !term.weights;
  if (total_bytes(128) * 2 > narrow * 3 && !problem.batched) total_bytes(64);

  if (problem.batched && term.weights_transposed) problem.column_multiple = 64;
  if (term.merged_groups != term.groups) {
    problem.group_outputs = static_cast<int>(plan.channels() / term.groups * term.merged_groups);
  }
  problem.out_bytes = static_cast<int>(size_of(plan.output.dtype()));
  problem.filter = patch_filter(plan);
  problem.epilogue_length = length_of(plan.epilogue);
  const bool large = std::any_of(lowering.shapes.begin(), lowering.shapes.end(), [&](const Bindings& symbols) {
    return product(plan.output.shape).evaluate(symbols) >= kLargeOutput;
  });
  const bool pairs = round_up(plan.channels(), 32) % 64 == 0 && problem.group_outputs % 64 == 0;
  problem.group = large && pairs && !problem.batched && problem.out_bytes == 2 ? 64 : 32;
  problem.columns = static_cast<int>(round_up(plan.channels(), std::max(problem.group, problem.column_multiple)));
}

bool fits_workspace(const Plan& plan, const Lowering& lowering, const Config& config) {
  if (plan.terms[0].repack.empty()) return true;
  const Dim bytes = product(packed_shape(plan.terms[0], plan.output.shape)) * plan.element_bytes();
  return std::all_of(lowering.shapes.begin(), lowering.shapes.end(),
                     [&](const Bindings& symbols) { return bytes.evaluate(symbols) <= config.max_workspace_bytes; });
}

// Its own buffer, or its window of the Concat at the root.
std::optional<Operand> destination(const Node& node, const Region& region) {
  using enum DevicePass;
  const auto is_stage = [&](DevicePass pass) { return region.has(node, pass); };
  constexpr DevicePass kStages[] = {kChainFusion, kDepthwiseFusion, kPoolFusion, kNormOutputFusion};
  if (&node == &region.root() || std::ranges::any_of(kStages, is_stage)) return whole(node.output());
  const std::vector<Value>& parts = region.root().inputs;
  const auto part = std::ranges::find(parts, node.output());
  if (part == parts.end()) return std::nullopt;
  return elementwise_work(region.root())[static_cast<std::size_t>(part - parts.begin())].output;
}

}  // namespace

Problem Plan::problem_at(const Ints& shape) const {
  Problem sized = problem;
  sized.rows = element_count(shape) / channels();
  if (sized.rows == 0) {
    sized.rows = 1;  // An empty result still needs a choice of tile.
  } else if (sized.batched) {
    sized.batches = sized.rows / shape.end()[-2];
    sized.rows = shape.end()[-2];
  } else if (shape.size() == 4) {
    sized.height = shape[1];
    sized.width = shape[2];
  }
  return sized;
}

int Plan::chunks(const Term& term) const {
  return static_cast<int>(ceil_div(term.tap_channels() * element_bytes(), problem.step_bytes));
}

int Plan::steps(const Term& term) const {
  return static_cast<int>(term.z.taps * term.axes[0].folded_taps() * term.taps_x()) * chunks(term);
}

bool Plan::spreads_nan() const {
  const auto reads_too_much = [&](const Term& term) {
    const bool overhangs_group = term.tap_channels() * element_bytes() % problem.step_bytes != 0;
    const auto overhangs_filter = [](const Axis& axis) { return axis.taps % axis.fold != 0; };
    return term.merged_groups > 1 || (term.groups > 1 && overhangs_group) ||
           std::ranges::any_of(term.axes, overhangs_filter);
  };
  return is_float(input_type) && (pixels > 1 || std::ranges::any_of(terms, reads_too_much));
}

std::optional<Plan> make_plan(const Node& node, const Request& request) {
  const Config& config = request.device.config();
  const Lowering& lowering = request.lowering;
  if (!request.device.properties().uses_warpgroups() || !is_plain_product(node)) return {};
  const std::optional<Operand> output = destination(node, request.region);
  if (!output || !has_tensor_core_types(node, config) || !output->shape.back().is_constant()) return {};
  Plan plan{.output = *output, .input_type = node.inputs[0].dtype(), .weight_type = node.inputs[1].dtype()};
  plan.epilogue = full_epilogue(node);
  plan.reports_overflow = reports_overflow(node, config);
  group_pixels(plan, node, lowering);
  const std::optional<Operand> rows = as_matrix(plan.output);
  if (!rows || !has_device_types(plan.epilogue) || !add_term(plan, node, request.region)) return {};
  if (Term& term = plan.terms[0];
      !term.repack.empty() && plan.nodes.size() > 1 && reports_overflow(*plan.nodes[1], config)) {
    term.repack = reporting_overflow(std::move(term.repack));
  }
  plan.problem.ragged = !suits_bulk_copies(*rows) || plan.channels() % 8 != 0;

  std::vector<Value> operands(node.inputs.begin() + 1, node.inputs.end());  // The first stands for the sums.
  const Node* shortcut = request.region.fused_into(node, DevicePass::kShortcutFusion);
  if (const Node* second = shortcut ? shortcut : request.region.fused_into(node, DevicePass::kGateFusion)) {
    const auto operand = std::find(operands.begin() + 1, operands.end(), second->output());
    const bool shares_sums = shortcut && !is_quantized_type(plan.input_type);
    fold_shortcut(plan, operands, static_cast<int>(operand - operands.begin()), shares_sums, request);
  }
  if (!place_epilogue_inputs(plan, operands) || !fits_workspace(plan, lowering, config)) return {};
  describe_problem(plan, lowering);
  const std::optional<Dim> token_rows = items_per_token(rows->shape[0], plan.output.shape, lowering.skipped_rows);
  if (token_rows && token_rows->is_constant() && !plan.problem.batched && plan.terms[0].repack.empty())
    plan.token_rows = token_rows->value();
  return plan;
}

}  // namespace kiln::cuda::hopper
