#include "backends/cuda/ops/gemm/sm90/rounding.hpp"

#include <algorithm>
#include <cmath>

#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

// Floats of this size are whole numbers, so adding it rounds. That is inexact only far beyond 8 bits.
constexpr double kRounder = 0x1.8p23;

class QuickRounding {
 public:
  explicit QuickRounding(const Plan& plan)
      : plan_(plan),
        code_(plan.epilogue.code),
        finite_(std::none_of(plan.inputs.begin(), plan.inputs.end(),
                             [](const Operand& x) { return is_float(x.dtype()); })) {}

  Program run() && {
    for (const Instruction& step : code_) moved_.push_back(translate(step));
    return std::move(result_);
  }

 private:
  // Saturate(Round(steps) + zero), where `zero` is the instruction that reads a zero point, or -1.
  struct Quantization {
    int steps, zero = -1;
    double lowest = 0;
  };

  static bool is(const Instruction& step, BinaryFn fn) { return step.code == Opcode::kBinary && step.binary == fn; }

  std::optional<double> zero_point(int at) const {
    if (code_[at].code != Opcode::kInput) return std::nullopt;
    const EpilogueInput& input = plan_.epilogue_inputs[code_[at].a];
    if (input.kind != EpilogueInput::kScalar) return std::nullopt;
    const double value = input.values->to_doubles()[0];
    return std::abs(value) < 256 && value == std::round(value) ? std::optional(value) : std::nullopt;
  }

  std::optional<Quantization> quantization(const Instruction& step) const {
    if (step.code != Opcode::kSaturate || size_of(step.type) != 1 || code_[step.a].type != DType::kFloat32) return {};
    const double lowest = is_signed(step.type) ? -128 : 0;
    const Instruction& sum = code_[step.a];
    if (const auto zero = is(sum, BinaryFn::kAdd) ? zero_point(sum.b) : std::nullopt) {
      const Instruction& steps = code_[sum.a];
      if (steps.code == Opcode::kUnary && steps.unary == UnaryFn::kRound) return Quantization{steps.a, sum.b, lowest};
      if (std::fmod(*zero, 2) == 0) return Quantization{sum.a, sum.b, lowest};
    }
    return Quantization{step.a, -1, lowest};
  }

  // Only integers and their scales are sure to hold no NaN, which saturates to zero.
  std::optional<Quantization> round_trip(const Instruction& step) const {
    const bool widens = finite_ && step.code == Opcode::kCast && step.type == DType::kFloat32;
    return widens ? quantization(code_[step.a]) : std::nullopt;
  }

  int rounder(double offset = 0) { return result_.literal(DType::kFloat32, kRounder + offset); }
  int raised(const Quantization& q) { return result_.binary(BinaryFn::kAdd, moved_[q.steps], rounder()); }

  // The stored value less its zero point.
  int clamped_steps(const Quantization& q) {
    const auto bound = [&](double stored) {
      return q.zero < 0 ? rounder(stored) : result_.binary(BinaryFn::kSub, rounder(stored), moved_[q.zero]);
    };
    int steps = raised(q);
    steps = result_.binary(BinaryFn::kMax, steps, bound(q.lowest));
    steps = result_.binary(BinaryFn::kMin, steps, bound(q.lowest + 255));
    return result_.binary(BinaryFn::kSub, steps, rounder());
  }

  int translate(Instruction step) {
    if (const auto q = is(step, BinaryFn::kSub) ? round_trip(code_[step.a]) : std::nullopt) {
      if (q->zero >= 0 && zero_point(step.b) == zero_point(q->zero)) return clamped_steps(*q);
    }
    if (const auto q = round_trip(step)) {
      const int steps = clamped_steps(*q);
      return q->zero < 0 ? steps : result_.binary(BinaryFn::kAdd, steps, moved_[q->zero]);
    }
    if (const auto q = quantization(step); q && q->zero >= 0 && q->steps != code_[step.a].a) {
      const int lowered = result_.binary(BinaryFn::kSub, rounder(), moved_[q->zero]);
      const int stored = result_.saturate(result_.binary(BinaryFn::kSub, raised(*q), lowered), step.type);
      result_.code[stored].reports_nan = step.reports_nan;
      return stored;
    }
    int* const operands[] = {&step.a, &step.b, &step.c};
    for (int i = 0; i < step.operand_count(); ++i) *operands[i] = moved_[*operands[i]];
    result_.code.push_back(step);
    return static_cast<int>(result_.code.size()) - 1;
  }

  const Plan& plan_;
  const std::vector<Instruction>& code_;
  bool finite_;
  Program result_;
  std::vector<int> moved_;  ///< Where each instruction's result is now.
};

}  // namespace

Program with_quick_rounding(const Plan& plan) { return QuickRounding(plan).run(); }

}  // namespace kiln::cuda::hopper
