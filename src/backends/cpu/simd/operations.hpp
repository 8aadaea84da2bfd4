// The instructions of element-wise programs, each over a block. Bools are words that hold 0 or 1.
#pragma once

#include "backends/cpu/simd/math.hpp"
#include "backends/cpu/simd/moves.hpp"

namespace kiln::cpu {
namespace {

template <class T, int Operands, class Function>
void for_each_vector(const Slot& out, const Slot& a, const Slot& b, const Slot& c, Index rows, Index cols) {
  Slot to = out, x = a, y = Operands > 1 ? b : a, z = Operands > 2 ? c : a;
  // Rows that follow each other without a gap are one long row.
  if (cols % kLanes == 0 && to.stride == 4 * cols && x.stride == x.step * cols && y.stride == y.step * cols &&
      z.stride == z.step * cols) {
    cols *= rows;
    rows = 1;
  }
  for (; rows > 0; --rows, to.data += to.stride, x.data += x.stride, y.data += y.stride, z.data += z.stride) {
    const std::byte *px = x.data, *py = y.data, *pz = z.data;
    for (std::byte *p = to.data, *end = p + 4 * cols; p < end; p += kVectorBytes) {
      store(p, Function{}(load<T>(px), load<T>(py), load<T>(pz)));
      px += x.step * kLanes;
      py += y.step * kLanes;
      pz += z.step * kLanes;
    }
  }
}

KILN_INLINE Words saturate(Floats x, Floats low, Floats high) {
  return __builtin_convertvector(nearest(at_most(at_least(x, low), high)), Words) & (x == x);  // NOLINT
}

/// A copy. The lanes beyond a row's end may hold anything.
inline void refuse_nan(const Slot& out, const Slot& a, const Slot&, const Slot&, Index rows, Index cols) {
  Words marks = {};
  for (Index row = 0; row < rows; ++row) {
    for (Index col = 0; col < cols; col += kLanes) {
      const Floats x = load<Floats>(a.data + row * a.stride + col * a.step);
      marks |= (x != x) & (lane_numbers() < static_cast<std::int32_t>(cols - col));  // NOLINT
      store(out.data + row * out.stride + col * 4, x);
    }
  }
  refuse_marked_nan(marks);
}

#define KILN_OPERATION(Name, Type, operands, expression)                                            \
  case Micro::k##Name: {                                                                            \
    struct Function {                                                                               \
      KILN_INLINE auto operator()(Type a, [[maybe_unused]] Type b, [[maybe_unused]] Type c) const { \
        return expression;                                                                          \
      }                                                                                             \
    };                                                                                              \
    return for_each_vector<Type, operands, Function>;                                               \
  }

inline Operation find_operation(Micro micro) {
  switch (micro) {
    KILN_OPERATION(Add, Floats, 2, a + b)
    KILN_OPERATION(Sub, Floats, 2, a - b)
    KILN_OPERATION(Mul, Floats, 2, a * b)
    KILN_OPERATION(Div, Floats, 2, a / b)
    KILN_OPERATION(Min, Floats, 2, minimum(a, b))
    KILN_OPERATION(Max, Floats, 2, maximum(a, b))
    KILN_OPERATION(MulAdd, Floats, 3, a * b + c)
    KILN_OPERATION(SubMul, Floats, 3, (a - b) * c)
    KILN_OPERATION(MulRoundAdd, Floats, 3, nearest(a * b) + c)
    KILN_OPERATION(Clamp, Floats, 3, at_most(at_least(a, b), c))
    KILN_OPERATION(Equal, Floats, 2, (a == b) & 1)
    KILN_OPERATION(Less, Floats, 2, (a < b) & 1)
    KILN_OPERATION(LessEqual, Floats, 2, (a <= b) & 1)
    KILN_OPERATION(Abs, Floats, 1, magnitude(a))
    KILN_OPERATION(Neg, Floats, 1, -a)
    KILN_OPERATION(Floor, Floats, 1, nearest(a) > a ? nearest(a) - 1.0F : nearest(a))
    KILN_OPERATION(Ceil, Floats, 1, nearest(a) < a ? nearest(a) + 1.0F : nearest(a))
    KILN_OPERATION(Round, Floats, 1, nearest(a))
    KILN_OPERATION(Sqrt, Floats, 1, square_root(a))
    KILN_OPERATION(Reciprocal, Floats, 1, 1.0F / a)
    KILN_OPERATION(Exp, Floats, 1, exponential(a))
    KILN_OPERATION(Erf, Floats, 1, error_function(a))
    KILN_OPERATION(Tanh, Floats, 1, hyperbolic_tangent(a))
    KILN_OPERATION(Sigmoid, Floats, 1, times_sigmoid(splat(1), a))
    KILN_OPERATION(MulSigmoid, Floats, 2, times_sigmoid(a, b))
    KILN_OPERATION(Softplus, Floats, 1, softplus(a))
    KILN_OPERATION(Gelu, Floats, 1, gelu(a))
    KILN_OPERATION(GeluTanh, Floats, 1, gelu_tanh(a))
    KILN_OPERATION(IntAdd, UnsignedWords, 2, a + b)
    KILN_OPERATION(IntSub, UnsignedWords, 2, a - b)
    KILN_OPERATION(IntMul, UnsignedWords, 2, a * b)
    KILN_OPERATION(IntMin, Words, 2, a < b ? a : b)
    KILN_OPERATION(IntMax, Words, 2, a > b ? a : b)
    KILN_OPERATION(IntEqual, Words, 2, (a == b) & 1)
    KILN_OPERATION(IntLess, Words, 2, (a < b) & 1)
    KILN_OPERATION(IntLessEqual, Words, 2, (a <= b) & 1)
    KILN_OPERATION(And, Words, 2, a & b)
    KILN_OPERATION(Or, Words, 2, a | b)
    KILN_OPERATION(Xor, Words, 2, a ^ b)
    KILN_OPERATION(Where, Words, 3, a != 0 ? b : c)
    KILN_OPERATION(IntToFloat, Words, 1, to_floats(a))
    KILN_OPERATION(Saturate, Floats, 3, saturate(a, b, c))
      // clang-format off
    case Micro::kRefuseNan: return refuse_nan;
    case Micro::kSplat: return splat_rows;
    case Micro::kMove8: return convert<std::uint8_t, std::uint8_t>;
    case Micro::kMove16: return convert<std::uint16_t, std::uint16_t>;
    case Micro::kMove32: return move_words;
    case Micro::kMove64: return convert<std::uint64_t, std::uint64_t>;
    case Micro::kUInt8To32: return convert<std::uint8_t, std::int32_t>;
    case Micro::kInt8To32: return convert<std::int8_t, std::int32_t>;
    case Micro::k32To8: return convert<std::int32_t, std::uint8_t>;
    case Micro::kUInt8To16: return convert<std::uint8_t, std::int16_t>;
    case Micro::kInt8To16: return convert<std::int8_t, std::int16_t>;
    case Micro::kFlipSign8: return flip_sign;
    case Micro::kUInt8ToFloat: return bytes_to_floats<std::uint8_t>;
    case Micro::kInt8ToFloat: return bytes_to_floats<std::int8_t>;
    case Micro::kHalfToFloat: return widen_halves<false>;
    case Micro::kBFloatToFloat: return widen_halves<true>;
    case Micro::kFloatToBFloat: return round_to_bfloats;
      // clang-format on
  }
  return nullptr;
}

#undef KILN_OPERATION

}  // namespace
}  // namespace kiln::cpu
