// Element-wise programs: the one form of every fused epilogue and stand-alone element-wise kernel.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ir/attributes.hpp"
#include "kiln/tensor.hpp"

namespace kiln {

/// Round takes ties to even. Not is logical on bools and bitwise on integers. IsNan and IsInf give bools.
KILN_NAMED_ENUM(UnaryFn, kAbs, kNeg, kSign, kFloor, kCeil, kRound, kSqrt, kReciprocal, kExp, kLog, kErf, kSin, kCos,
                kTan, kAsin, kAcos, kAtan, kSinh, kCosh, kTanh, kAsinh, kAcosh, kAtanh, kSigmoid, kSoftplus, kRelu,
                kGelu, kGeluTanh, kNot, kIsNan, kIsInf)

/// Both operands have one type. Min and Max pass NaN on, as Relu does. Mod has the divisor's sign and Rem the
/// dividend's. Integers wrap, and their Div truncates; Div, Mod and Rem by zero are errors. And, Or and Xor are
/// bitwise.
KILN_NAMED_ENUM(BinaryFn, kAdd, kSub, kMul, kDiv, kPow, kMin, kMax, kMod, kRem, kEqual, kLess, kLessEqual, kAnd, kOr,
                kXor, kShiftLeft, kShiftRight)

/// Cast converts as convert_elements does. Saturate rounds a float to the nearest integer, ties to even, and clamps it
/// to an integer type; NaN gives 0.
KILN_NAMED_ENUM(Opcode, kInput, kLiteral, kUnary, kBinary, kWhere, kCast, kSaturate)

struct Instruction {
  Opcode code = Opcode::kInput;
  DType type = DType::kFloat32;  ///< Of its result.
  /// Earlier instructions: the operands, or Where's condition and two choices. For Input, `a` is the input's index.
  int a = 0, b = 0, c = 0;
  UnaryFn unary = UnaryFn::kAbs;
  BinaryFn binary = BinaryFn::kAdd;
  double real = 0;           ///< A float Literal.
  std::int64_t integer = 0;  ///< Any other Literal.
  /// A Cast to 16 bits that reports a finite value which becomes infinite. Back ends set it; no file holds it.
  bool reports_overflow = false;
  /// Likewise, a Saturate that reports a NaN.
  bool reports_nan = false;

  /// How many of a, b and c are earlier instructions.
  int operand_count() const;
  KILN_ATTRIBUTES(code, type, a, b, c, unary, binary, real, integer)
};

/// Straight-line code whose last instruction is the result. It never computes in a type narrower than float32: an
/// Input instruction widens whatever float type it reads to its own `type`, and a Cast to a narrow float rounds, after
/// which only another Cast may use it. Only literals are immediates, never weights or scales.
struct Program {
  std::vector<Instruction> code;

  /// Copies input 0, of type `from`, to the type `to`.
  static Program cast(DType from, DType to);

  bool empty() const { return code.empty(); }
  DType result_type() const { return code.back().type; }
  int input_count() const;

  // Each of these appends what is needed and returns the index of the instruction that holds the result.
  int input(int index, DType stored);
  int literal(DType type, double value);
  int integer_literal(DType type, std::int64_t value);
  int unary(UnaryFn fn, int a);
  int binary(BinaryFn fn, int a, int b);
  int where(int condition, int a, int b);
  int cast(int a, DType to);
  int saturate(int a, DType to);
  /// Inlines `other`, with its input i taken from instruction `inputs[i]`.
  int call(const Program& other, std::span<const int> inputs);

  /// Refuses a program that is malformed or does not fit inputs of these types.
  void verify(std::span<const DType> inputs) const;
  KILN_ATTRIBUTES(code)
};

/// The type in which values stored as `dtype` are computed: float32 for any narrower float, else `dtype`.
DType compute_type(DType dtype);
DType result_type(UnaryFn fn, DType operand);
DType result_type(BinaryFn fn, DType operand);

/// Whether it rounds a float to the type of an INT8 or FP8 layer's operands.
bool is_quantizing(const Instruction& step);

/// "Relu(Add(x0, x1))"
std::string to_string(const Program& program);

}  // namespace kiln
