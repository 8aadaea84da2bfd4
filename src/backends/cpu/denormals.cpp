#include "backends/cpu/denormals.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "passes/match.hpp"

namespace kiln::cpu {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlushBits = 0x8040;
std::uint64_t float_control() { return __builtin_ia32_stmxcsr(); }
void set_float_control(std::uint64_t bits) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushBits = 1U << 24;
std::uint64_t float_control() {
  std::uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#endif

void set_flushing(bool flushes) {
  const std::uint64_t old = float_control(), wanted = flushes ? old | kFlushBits : old & ~kFlushBits;
  if (wanted != old) set_float_control(wanted);
}

bool is_denormal(double number) { return number != 0 && std::abs(number) < std::numeric_limits<float>::min(); }

/// Whether a constant of the element-wise work holds an epsilon, which a later layer may tell from zero.
bool reads_denormals(const Node& node) {
  return std::ranges::any_of(std::span(node.inputs).subspan(is_product(node.op) ? 2 : 0), [](Value operand) {
    return operand.constant() && std::ranges::any_of(operand.constant()->to_doubles(), is_denormal);
  });
}

bool tells_denormals_from_zero(const Program& program) {
  return std::ranges::any_of(program.code, [&](const Instruction& step) {
    if (step.code == Opcode::kUnary) {
      constexpr UnaryFn kSteep[] = {UnaryFn::kLog, UnaryFn::kReciprocal, UnaryFn::kSqrt, UnaryFn::kSign,
                                    UnaryFn::kExp, UnaryFn::kCeil,       UnaryFn::kFloor};
      return std::ranges::count(kSteep, step.unary) > 0;
    }
    if (step.code == Opcode::kLiteral) return is_denormal(step.real);
    if (step.code != Opcode::kBinary) return false;
    if (step.binary == BinaryFn::kDiv) return program.code[step.b].code != Opcode::kLiteral;
    return step.binary == BinaryFn::kPow || step.type == DType::kBool;
  });
}

}  // namespace

DenormalMode::DenormalMode(bool flushes) : was_flushing_(is_flushing()) { set_flushing(flushes); }
DenormalMode::~DenormalMode() { set_flushing(was_flushing_); }
bool DenormalMode::is_flushing() { return (float_control() & kFlushBits) != 0; }

bool may_flush_denormals(const Step& step) {
  const auto multiplies = [](const Node* node) { return is_product(node->op) || node->op.is<op::Attention>(); };
  const auto tells = [](const Node* node) {
    if (!is_product(node->op) && !is_elementwise(node->op)) return false;
    return tells_denormals_from_zero(program_of(*node)) || reads_denormals(*node);
  };
  return std::ranges::any_of(step.nodes, multiplies) && std::ranges::none_of(step.nodes, tells);
}

}  // namespace kiln::cpu
