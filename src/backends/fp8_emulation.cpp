#include "backends/fp8_emulation.hpp"

#include <algorithm>

#include "backends/reference/reference.hpp"
#include "ir/compose.hpp"
#include "ir/rewrite.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr DType kFp8Holder = DType::kFloat16;

/// Saturates, takes ties to even, and passes NaN on. Beside 2^20 times itself, a float32 keeps 3 of its 23 fraction
/// bits. The sign is opposite, or the sum could pass a power of two and keep only 2. Subnormals share one step.
int rounded_to_fp8(Program& p, int x) {
  const auto number = [&](double value) { return p.literal(DType::kFloat32, value); };
  const double highest = highest_of(DType::kFloat8E4M3FN);
  x = p.binary(BinaryFn::kMax, x, number(-highest));
  x = p.binary(BinaryFn::kMin, x, number(highest));
  const int size = p.unary(UnaryFn::kAbs, x);
  const int is_subnormal = p.binary(BinaryFn::kLess, size, number(0x1p-6));
  const int own_shift = p.binary(BinaryFn::kMul, x, number(-0x1p20));
  const int shift = p.where(is_subnormal, number(0x1.8p14), own_shift);
  return p.binary(BinaryFn::kSub, p.binary(BinaryFn::kAdd, x, shift), shift);
}

bool has_fp8_step(const Program& program) {
  return std::ranges::any_of(program.code, [](const Instruction& step) { return is_fp8(step.type); });
}

Program without_fp8(const Program& program) {
  Program p;
  std::vector<int> placed;
  for (Instruction step : program.code) {
    int* operands[] = {&step.a, &step.b, &step.c};
    for (int i = 0; i < step.operand_count(); ++i) *operands[i] = placed[*operands[i]];
    if (is_fp8(step.type) && compute_type(p.code[step.a].type) == DType::kFloat32) {
      rounded_to_fp8(p, step.a);
    } else {
      p.code.push_back(step);
    }
    placed.push_back(static_cast<int>(p.code.size()) - 1);
  }
  if (is_fp8(program.result_type())) p.cast(placed.back(), kFp8Holder);
  return p;
}

bool only_picks_elements(const Op& op) {
  const auto* pool = op.as<op::Pool>();
  const auto* resize = op.as<op::Resize>();
  return (op.kind() >= OpKind::kReshape && op.kind() <= OpKind::kGatherND) || (pool && pool->fn == PoolFn::kMax) ||
         (resize && resize->interpolation == Interpolation::kNearest && resize->roi.empty());
}

/// Every FP8 value gets a float16 twin, which is what later nodes read. The value itself is a Cast of its twin, and so
/// is dropped unless an output or another kind of op needs it.
class Fp8Emulation {
 public:
  explicit Fp8Emulation(const Graph& graph) : twins_(graph.value_count()) {}

  std::vector<Value> operator()(Rewriter& rewriter, const Node& node) {
    const Op& op = node.op;
    if (!is_elementwise(op) && !is_product(op) && !only_picks_elements(op)) return {};
    const std::vector<DType> dtypes = dtypes_of(node.inputs);
    Program program = is_elementwise(op) ? to_program(op, dtypes) : is_product(op) ? *epilogue_of(op) : Program();
    if (!has_fp8_step(program) && std::ranges::none_of(dtypes, is_fp8)) return {};
    if (is_fp8_product(&node) && program.empty()) program.input(0, DType::kFloat32);

    std::vector<Value> operands;
    for (const Value input : node.inputs) operands.push_back(twin(rewriter, input));
    const Op held = is_elementwise(op) ? Op(op::Map{without_fp8(program)})
                    : is_product(op)   ? with_epilogue(op, without_fp8(program))
                                       : op;
    Builder& b = rewriter.builder();
    const Value result = b.add(held, operands);
    if (!is_fp8(node.output().dtype())) return {result};
    twins_[node.output().id()] = result;
    return {b.add(op::Cast{node.output().dtype()}, {result})};
  }

 private:
  Value twin(Rewriter& rewriter, Value old) {
    if (!is_fp8(old.dtype())) return rewriter[old];
    Value& held = twins_[old.id()];
    if (held) return held;
    Builder& b = rewriter.builder();
    const op::Cast widening{kFp8Holder};
    return held = old.constant() ? b.fold(widening, {rewriter[old]})[0] : b.add(widening, {rewriter[old]});
  }

  std::vector<Value> twins_;
};

}  // namespace

bool is_fp8_product(const Node* node) { return is_product(node->op) && is_fp8(node->inputs[0].dtype()); }

std::optional<Graph> emulate_fp8(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), is_fp8_product)) return std::nullopt;
  return rewrite(graph, reference::evaluate, Fp8Emulation(graph));
}

}  // namespace kiln
