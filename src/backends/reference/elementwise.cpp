// Programs. Each instruction runs on a block of elements: it widens its operands, computes, and rounds or wraps to its
// own type. A double has more than twice a float's digits, so the basic operations come out correctly rounded.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <optional>

#include "backends/faults.hpp"
#include "backends/reference/kernels.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::reference {
namespace {

constexpr std::int64_t kBlock = 512;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double real_unary(UnaryFn fn, double x) {
  using enum UnaryFn;
  // clang-format off
  switch (fn) {
    case kAbs: return std::fabs(x);
    case kNeg: return -x;
    case kSign: return x > 0 ? 1 : x < 0 ? -1 : x;
    case kFloor: return std::floor(x);
    case kCeil: return std::ceil(x);
    case kRound: return std::nearbyint(x);
    case kSqrt: return std::sqrt(x);
    case kReciprocal: return 1 / x;
    case kExp: return std::exp(x);
    case kLog: return std::log(x);
    case kErf: return std::erf(x);
    case kSin: return std::sin(x);
    case kCos: return std::cos(x);
    case kTan: return std::tan(x);
    case kAsin: return std::asin(x);
    case kAcos: return std::acos(x);
    case kAtan: return std::atan(x);
    case kSinh: return std::sinh(x);
    case kCosh: return std::cosh(x);
    case kTanh: return std::tanh(x);
    case kAsinh: return std::asinh(x);
    case kAcosh: return std::acosh(x);
    case kAtanh: return std::atanh(x);
    case kSigmoid: return sigmoid(x);
    case kSoftplus: return larger(x, 0.0) + std::log1p(std::exp(-std::fabs(x)));
    case kRelu: return larger(x, 0.0);
    // Both are written so that nothing cancels for a negative x.
    case kGelu: return 0.5 * x * std::erfc(-x / std::numbers::sqrt2);
    case kGeluTanh: return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x));
    case kIsNan: return std::isnan(x);
    case kIsInf: return std::isinf(x);
    case kNot: break;
  }
  // clang-format on
  refuse("{} does not take floats", to_string(fn));
}

template <class T>
T integer_unary(UnaryFn fn, DType type, T x) {
  using enum UnaryFn;
  const bool negative = x != 0 && !(x > 0);
  // clang-format off
  switch (fn) {
    case kAbs: return negative ? -x : x;
    case kNeg: return -x;
    case kSign: return negative ? T(-1) : T(x > 0);
    case kFloor: case kCeil: case kRound: return x;
    case kRelu: return negative ? 0 : x;
    case kNot: return type == DType::kBool ? T(x == 0) : ~x;
    case kIsNan: case kIsInf: return 0;
    default: refuse("{} does not take {}", to_string(fn), to_string(type));
  }
  // clang-format on
}

double float_modulo(double a, double b) {
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0.0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
bool is_minus_one(T x) {
  return std::is_signed_v<T> && x == T(-1);
}

// Division by -1 stands apart because the processor traps on the lowest integer divided by it.
template <class T>
T integer_quotient(T a, T b) {
  if (b == 0) refuse_fault(Fault::kDivision);
  return is_minus_one(b) ? -a : a / b;
}

template <class T>
T integer_remainder(T a, T b) {
  return a - integer_quotient(a, b) * b;
}

template <class T>
T integer_modulo(T a, T b) {
  const T rest = integer_remainder(a, b);
  return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}

/// A negative exponent gives the truncated reciprocal.
template <class T>
T integer_power(T base, T exponent) {
  if (exponent != 0 && !(exponent > 0)) return base == 1 || is_minus_one(base) ? (exponent % 2 ? base : 1) : 0;
  T result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2) result *= base;
  }
  return result;
}

/// Replaces each `a[i]` by `fn(a[i], b[i])`.
template <class T>
void apply_binary(BinaryFn fn, T* a, const T* b, std::int64_t count) {
  const auto each = [&](auto function) {
    for (std::int64_t i = 0; i < count; ++i) a[i] = function(a[i], b[i]);
  };
  using enum BinaryFn;
  if (fn == kAdd) return each([](T x, T y) { return x + y; });
  if (fn == kSub) return each([](T x, T y) { return x - y; });
  if (fn == kMul) return each([](T x, T y) { return x * y; });
  if (fn == kMin) return each(smaller<T>);
  if (fn == kMax) return each(larger<T>);
  if (fn == kEqual) return each([](T x, T y) { return x == y; });
  if (fn == kLess) return each([](T x, T y) { return x < y; });
  if (fn == kLessEqual) return each([](T x, T y) { return x <= y; });
  if constexpr (std::is_same_v<T, double>) {
    if (fn == kDiv) return each([](T x, T y) { return x / y; });
    if (fn == kPow) return each([](T x, T y) { return y == 2 ? x * x : std::pow(x, y); });
    if (fn == kMod) return each(float_modulo);
    if (fn == kRem) return each([](T x, T y) { return std::fmod(x, y); });
  } else {
    if (fn == kDiv) return each(integer_quotient<T>);
    if (fn == kPow) return each(integer_power<T>);
    if (fn == kMod) return each(integer_modulo<T>);
    if (fn == kRem) return each(integer_remainder<T>);
    if (fn == kAnd) return each([](T x, T y) { return x & y; });
    if (fn == kOr) return each([](T x, T y) { return x | y; });
    if (fn == kXor) return each([](T x, T y) { return x ^ y; });
    // A count that is negative, or no less than the width, shifts every bit out.
    if (fn == kShiftLeft) return each([](T x, T y) { return std::uint64_t(y) < 64 ? x << y : 0; });
    if (fn == kShiftRight) return each([](T x, T y) { return std::uint64_t(y) < 64 ? x >> y : x >> 63 >> 1; });
  }
  refuse("{} does not take floats", to_string(fn));
}

/// One instruction's results for the current block, in the instruction's own type.
struct Register {
  DType type = DType::kFloat32;
  const void* values = nullptr;
  std::vector<std::uint64_t> storage;

  template <class T>
  void read(T* wide, std::int64_t count) const {
    convert_elements(values, type, wide, kWideType<T>, count);
  }
  Tensor block(std::int64_t count) const { return Tensor::copy_of({const_cast<void*>(values), type, {count}}); }
  void write(const void* from, DType from_type, std::int64_t count) {
    convert_elements(from, from_type, storage.data(), type, count);
    values = storage.data();
  }
};

void run_arithmetic(const Instruction& step, const std::vector<Register>& registers, Register& result,
                    std::int64_t count) {
  const Register& first = registers[step.a];
  with_wide_type(step.code == Opcode::kSaturate ? DType::kFloat64 : first.type, [&]<class T>(T) {
    T a[kBlock], b[kBlock];
    first.read(a, count);
    if (step.code == Opcode::kBinary) {
      registers[step.b].read(b, count);
      apply_binary(step.binary, a, b, count);
    } else if constexpr (std::is_same_v<T, double>) {
      // After the rounding, the conversion to an integer does the rest of a Saturate.
      const UnaryFn fn = step.code == Opcode::kSaturate ? UnaryFn::kRound : step.unary;
      for (std::int64_t i = 0; i < count; ++i) a[i] = real_unary(fn, a[i]);
    } else {
      for (std::int64_t i = 0; i < count; ++i) a[i] = integer_unary(step.unary, first.type, a[i]);
    }
    result.write(a, kWideType<T>, count);
  });
}

void run_where(const Instruction& step, const std::vector<Register>& registers, Register& result, std::int64_t count) {
  const auto* condition = static_cast<const std::uint8_t*>(registers[step.a].values);
  with_wide_type(step.type, [&]<class T>(T) {
    T chosen[kBlock], other[kBlock];
    registers[step.b].read(chosen, count);
    registers[step.c].read(other, count);
    for (std::int64_t i = 0; i < count; ++i) chosen[i] = condition[i] ? chosen[i] : other[i];
    result.write(chosen, kWideType<T>, count);
  });
}

void fill_literal(const Instruction& step, Register& result, std::int64_t count) {
  if (is_float(step.type)) {
    result.write(std::vector<double>(count, step.real).data(), DType::kFloat64, count);
  } else {
    result.write(Ints(count, step.integer).data(), DType::kInt64, count);
  }
}

}  // namespace

void run_program(const Program& program, std::span<const TensorView> inputs, const TensorView& result) {
  const std::int64_t total = result.size(), block = std::min(total, kBlock);
  std::vector<Register> registers(program.code.size());
  std::vector<std::optional<ElementStream>> streams(program.code.size());
  for (std::size_t i = 0; i < program.code.size(); ++i) {
    const Instruction& step = program.code[i];
    registers[i].type = step.type;
    registers[i].storage.resize(block);
    if (step.code == Opcode::kInput) streams[i].emplace(broadcast_view(inputs[step.a], result.shape));
    if (step.code == Opcode::kLiteral) fill_literal(step, registers[i], block);
  }

  std::vector<std::uint64_t> gathered(block);
  for (std::int64_t start = 0; start < total; start += block) {
    const std::int64_t count = std::min(block, total - start);
    for (std::size_t i = 0; i < program.code.size(); ++i) {
      const Instruction& step = program.code[i];
      Register& target = registers[i];
      if (step.code == Opcode::kInput && inputs[step.a].dtype == step.type) {
        target.values = streams[i]->next(count, target.storage.data());
      } else if (step.code == Opcode::kInput) {
        target.write(streams[i]->next(count, gathered.data()), inputs[step.a].dtype, count);
      } else if (step.code == Opcode::kCast) {
        target.write(registers[step.a].values, registers[step.a].type, count);
        if (step.reports_overflow && has_overflowed(registers[step.a].block(count), target.block(count))) {
          refuse_fault(Fault::kOverflow);
        }
      } else if (step.code == Opcode::kWhere) {
        run_where(step, registers, target, count);
      } else if (step.code != Opcode::kLiteral) {
        if (step.reports_nan &&
            std::ranges::any_of(registers[step.a].block(count).to_doubles(), [](double x) { return std::isnan(x); })) {
          refuse_fault(Fault::kRoundedNan);
        }
        run_arithmetic(step, registers, target, count);
      }
    }
    convert_elements(registers.back().values, registers.back().type, address_of(result, start), result.dtype, count);
  }
}

}  // namespace kiln::reference
