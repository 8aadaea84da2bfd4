#include "backends/cpu/scalar_operations.hpp"

#include <cmath>
#include <limits>

#include "backends/faults.hpp"
#include "support/numeric.hpp"

namespace kiln::cpu {
namespace {

template <class T>
T& element(const Slot& slot, Index row, Index col) {
  return *reinterpret_cast<T*>(slot.data + row * slot.stride + col * slot.step);
}

template <class In, class Function>
void for_each_element(const Slot& out, const Slot& a, const Slot& b, const Slot& /*c*/, Index rows, Index cols) {
  const Slot to = out, x = a, y = b;
  for (Index r = 0; r < rows; ++r) {
    for (Index i = 0; i < cols; ++i) {
      const auto result = Function{}(element<In>(x, r, i), element<In>(y, r, i));
      element<std::remove_const_t<decltype(result)>>(to, r, i) = result;
    }
  }
}

/// An Operation on elements `a` and `b` of type `In`. One with a single operand is given it twice.
#define KILN_SCALAR(In, Out, expression) \
  for_each_element<In, decltype([](In a, [[maybe_unused]] In b) { return static_cast<Out>(expression); })>

template <class T>
T truncated(float x) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(x)) return 0;
  if (x <= static_cast<float>(Limits::min())) return Limits::min();
  return x >= static_cast<float>(Limits::max()) ? Limits::max() : static_cast<T>(x);
}

template <class T>
T with_divisors_sign(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

Index nonzero(Index divisor) {
  if (divisor == 0) refuse_fault(Fault::kDivision);
  return divisor;
}

// The processor traps on the lowest integer divided by -1.
Index quotient(Index a, Index b) { return b == -1 ? static_cast<Index>(-std::uint64_t(a)) : a / nonzero(b); }
Index remainder(Index a, Index b) { return b == -1 ? 0 : a % nonzero(b); }

float without_overflow(float exact, float rounded) {
  if (std::isinf(rounded) && !std::isinf(exact)) refuse_fault(Fault::kOverflow);
  return rounded;
}

using Int32 = std::int32_t;
using UInt64 = std::uint64_t;

// clang-format off
Operation float_binary(BinaryFn fn) {
  switch (fn) {
    case BinaryFn::kPow: return KILN_SCALAR(float, float, std::pow(a, b));
    case BinaryFn::kRem: return KILN_SCALAR(float, float, std::fmod(a, b));
    case BinaryFn::kMod: return KILN_SCALAR(float, float, std::copysign(with_divisors_sign(std::fmod(a, b), b), b));
    default: return nullptr;
  }
}

Operation int32_binary(BinaryFn fn) {
  switch (fn) {
    case BinaryFn::kDiv: return KILN_SCALAR(Int32, Int32, quotient(a, b));
    case BinaryFn::kRem: return KILN_SCALAR(Int32, Int32, remainder(a, b));
    case BinaryFn::kMod: return KILN_SCALAR(Int32, Int32, with_divisors_sign<Index>(remainder(a, b), b));
    default: return nullptr;
  }
}

Operation int64_binary(BinaryFn fn) {
  switch (fn) {
    case BinaryFn::kAdd: return KILN_SCALAR(UInt64, UInt64, a + b);
    case BinaryFn::kSub: return KILN_SCALAR(UInt64, UInt64, a - b);
    case BinaryFn::kMul: return KILN_SCALAR(UInt64, UInt64, a * b);
    case BinaryFn::kDiv: return KILN_SCALAR(Index, Index, quotient(a, b));
    case BinaryFn::kRem: return KILN_SCALAR(Index, Index, remainder(a, b));
    case BinaryFn::kMod: return KILN_SCALAR(Index, Index, with_divisors_sign(remainder(a, b), b));
    case BinaryFn::kMin: return KILN_SCALAR(Index, Index, a < b ? a : b);
    case BinaryFn::kMax: return KILN_SCALAR(Index, Index, a > b ? a : b);
    case BinaryFn::kEqual: return KILN_SCALAR(Index, Int32, a == b);
    case BinaryFn::kLess: return KILN_SCALAR(Index, Int32, a < b);
    case BinaryFn::kLessEqual: return KILN_SCALAR(Index, Int32, a <= b);
    case BinaryFn::kAnd: return KILN_SCALAR(Index, Index, a & b);
    case BinaryFn::kOr: return KILN_SCALAR(Index, Index, a | b);
    case BinaryFn::kXor: return KILN_SCALAR(Index, Index, a ^ b);
    default: return nullptr;
  }
}

}  // namespace

void refuse_rounded_nan() { refuse_fault(Fault::kRoundedNan); }

Operation scalar_unary(UnaryFn fn) {
  switch (fn) {
    case UnaryFn::kSign: return KILN_SCALAR(float, float, a > 0 ? 1 : a < 0 ? -1 : a);
    case UnaryFn::kLog: return KILN_SCALAR(float, float, std::log(a));
    case UnaryFn::kSin: return KILN_SCALAR(float, float, std::sin(a));
    case UnaryFn::kCos: return KILN_SCALAR(float, float, std::cos(a));
    case UnaryFn::kTan: return KILN_SCALAR(float, float, std::tan(a));
    case UnaryFn::kAsin: return KILN_SCALAR(float, float, std::asin(a));
    case UnaryFn::kAcos: return KILN_SCALAR(float, float, std::acos(a));
    case UnaryFn::kAtan: return KILN_SCALAR(float, float, std::atan(a));
    case UnaryFn::kSinh: return KILN_SCALAR(float, float, std::sinh(a));
    case UnaryFn::kCosh: return KILN_SCALAR(float, float, std::cosh(a));
    case UnaryFn::kAsinh: return KILN_SCALAR(float, float, std::asinh(a));
    case UnaryFn::kAcosh: return KILN_SCALAR(float, float, std::acosh(a));
    case UnaryFn::kAtanh: return KILN_SCALAR(float, float, std::atanh(a));
    case UnaryFn::kIsNan: return KILN_SCALAR(float, Int32, std::isnan(a));
    case UnaryFn::kIsInf: return KILN_SCALAR(float, Int32, std::isinf(a));
    default: return nullptr;
  }
}

Operation conversion(const Routines& routines, DType from, DType to) {
  using enum DType;
  if (from == to) {
    const std::size_t size = size_of(from);
    return routines.operation(size == 1 ? Micro::kMove8 : size == 2 ? Micro::kMove16 :
                              size == 4 ? Micro::kMove32 : Micro::kMove64);
  }
  const auto is = [&](DType a, DType b) { return from == a && to == b; };
  if (is(kUInt8, kInt32) || is(kBool, kInt32)) return routines.operation(Micro::kUInt8To32);
  if (is(kInt8, kInt32)) return routines.operation(Micro::kInt8To32);
  if (is(kInt32, kInt8) || is(kInt32, kUInt8) || is(kInt32, kBool)) return routines.operation(Micro::k32To8);
  if (is(kUInt8, kInt16)) return routines.operation(Micro::kUInt8To16);
  if (is(kInt8, kInt16)) return routines.operation(Micro::kInt8To16);
  if (is(kUInt8, kFloat32)) return routines.operation(Micro::kUInt8ToFloat);
  if (is(kInt8, kFloat32)) return routines.operation(Micro::kInt8ToFloat);
  if (is(kFloat16, kFloat32)) return routines.operation(Micro::kHalfToFloat);
  if (is(kBFloat16, kFloat32)) return routines.operation(Micro::kBFloatToFloat);
  if (is(kFloat32, kFloat16)) return KILN_SCALAR(float, std::uint16_t, float_to_half(a));
  if (is(kFloat32, kBFloat16)) return routines.operation(Micro::kFloatToBFloat);
  if (is(kInt16, kInt32)) return KILN_SCALAR(std::int16_t, Int32, a);
  if (is(kUInt16, kInt32)) return KILN_SCALAR(std::uint16_t, Int32, a);
  if (is(kInt32, kInt16) || is(kInt32, kUInt16)) return KILN_SCALAR(Int32, std::uint16_t, a);
  if (is(kInt32, kInt64)) return KILN_SCALAR(Int32, Index, a);
  if (is(kInt64, kInt32)) return KILN_SCALAR(Index, Int32, a);
  if (is(kInt64, kFloat32)) return KILN_SCALAR(Index, float, a);
  if (is(kFloat32, kInt32)) return KILN_SCALAR(float, Int32, truncated<Int32>(a));
  if (is(kFloat32, kInt64)) return KILN_SCALAR(float, Index, truncated<Index>(a));
  return nullptr;
}
// clang-format on

Operation scalar_binary(BinaryFn fn, DType lanes) {
  return lanes == DType::kFloat32 ? float_binary(fn) : lanes == DType::kInt32 ? int32_binary(fn) : int64_binary(fn);
}

Operation scalar_where64() {
  return [](const Slot& out, const Slot& a, const Slot& b, const Slot& c, Index rows, Index cols) {
    for (Index r = 0; r < rows; ++r) {
      for (Index i = 0; i < cols; ++i)
        element<Index>(out, r, i) = element<Index>(element<Int32>(a, r, i) ? b : c, r, i);
    }
  };
}

Operation rounding_to(DType half, bool reports_overflow) {
  if (half == DType::kFloat16) {
    return reports_overflow ? KILN_SCALAR(float, float, without_overflow(a, half_to_float(float_to_half(a))))
                            : KILN_SCALAR(float, float, half_to_float(float_to_half(a)));
  }
  return reports_overflow ? KILN_SCALAR(float, float, without_overflow(a, bfloat16_to_float(float_to_bfloat16(a))))
                          : KILN_SCALAR(float, float, bfloat16_to_float(float_to_bfloat16(a)));
}

#undef KILN_SCALAR

bool has_lane_type(DType dtype) {
  using enum DType;
  return dtype == kFloat32 || is_half(dtype) || dtype == kBool || dtype == kInt8 || dtype == kUInt8 ||
         dtype == kInt16 || dtype == kUInt16 || dtype == kInt32 || dtype == kInt64;
}

DType lane_type(DType dtype) {
  return is_float(dtype) ? DType::kFloat32 : dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32;
}

}  // namespace kiln::cpu
