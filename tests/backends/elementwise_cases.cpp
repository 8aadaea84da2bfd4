#include <cmath>

#include "backends/op_suite.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

void define_float_unary(Model& m, DType type) {
  using enum UnaryFn;
  const Shape shape = {odd_batch(m), 37};
  const Value wide = m.input(type, shape, {-6, 6}), unit = m.input(type, shape, {-0.95, 0.95});
  const Value above_one = m.input(type, shape, {1.1, 40});
  for (const UnaryFn fn : {kAbs,  kNeg,  kSign, kFloor, kCeil,  kRound,   kExp,      kErf,  kSin,  kCos,
                           kAtan, kSinh, kCosh, kTanh,  kAsinh, kSigmoid, kSoftplus, kRelu, kGelu, kGeluTanh}) {
    m.output(unary(m, fn, wide));
  }
  for (const UnaryFn fn : {kTan, kAsin, kAcos, kAtanh}) m.output(unary(m, fn, unit));
  for (const UnaryFn fn : {kSqrt, kReciprocal, kLog, kAcosh}) m.output(unary(m, fn, above_one));
}

void define_special_values(Model& m, DType type) {
  using enum UnaryFn;
  const Tensor values =
      Tensor::from_doubles(type, {11}, {NAN, INFINITY, -INFINITY, 0, -0.0, .5, 1.5, -2.5, 1, 200, -200});
  const Value x = m.input(values), y = m.input(values.reshaped({11, 1}));
  for (const UnaryFn fn : {kIsNan, kIsInf, kRound, kRelu, kSqrt, kLog, kReciprocal, kTanh, kErf, kSigmoid, kSoftplus}) {
    m.output(unary(m, fn, x));
  }
  using enum BinaryFn;
  for (const BinaryFn fn : {kAdd, kDiv, kMin, kMax, kEqual, kLess, kLessEqual}) m.output(binary(m, fn, x, y));
}

void define_float_binary(Model& m, DType type) {
  using enum BinaryFn;
  const Value x = m.input(type, {odd_batch(m), 5, 19}, {-8, 8}), y = m.input(type, {5, 1}, {0.5, 3});
  for (const BinaryFn fn : {kAdd, kSub, kMul, kDiv, kMin, kMax, kMod, kRem, kLess}) m.output(binary(m, fn, x, y));
  m.output(binary(m, kPow, y, x));
  for (const double exponent : {2.0, 3.0}) m.output(binary(m, kPow, x, exponent));
}

/// A division by zero is an error, which has tests of its own.
Value without_zeros(Model& m, Value y) { return where(m, equal_to(m, y, 0.0), scalar(m, y.dtype(), 2), y); }

void define_integer_arithmetic(Model& m, DType type) {
  const Value x = m.input(type, {odd_batch(m), 41}), y = m.input(type, {41}, {-3, 3}),
              count = m.input(type, {41}, {0, 7});
  using enum BinaryFn;
  for (const BinaryFn fn : {kAdd, kSub, kMul, kMin, kMax, kEqual, kLess, kLessEqual, kAnd, kOr, kXor}) {
    m.output(binary(m, fn, x, y));
  }
  for (const BinaryFn fn : {kDiv, kMod, kRem}) m.output(binary(m, fn, x, without_zeros(m, y)));
  for (const BinaryFn fn : {kPow, kShiftLeft, kShiftRight}) m.output(binary(m, fn, x, count));
  using enum UnaryFn;
  for (const UnaryFn fn : {kAbs, kNeg, kSign, kRelu, kNot}) m.output(unary(m, fn, x));
}

void define_integer_extremes(Model& m, DType type) {
  const std::int64_t top = type == kI32 ? INT32_MAX : INT64_MAX;
  const Tensor values = Tensor::from_ints(type, {7}, {top, top - 1, -top - 1, -1, 0, 1, top / 3});
  const Value x = m.input(values), y = m.input(values.reshaped({7, 1}));
  using enum BinaryFn;
  for (const BinaryFn fn : {kAdd, kMul, kMax, kEqual, kLess}) m.output(binary(m, fn, x, y));
  for (const BinaryFn fn : {kDiv, kMod, kRem}) m.output(binary(m, fn, x, without_zeros(m, y)));
}

void define_logic(Model& m) {
  const Value x = m.input(kBool, {odd_batch(m), 35}), y = m.input(kBool, {35});
  using enum BinaryFn;
  for (const BinaryFn fn : {kAnd, kOr, kXor, kEqual}) m.output(binary(m, fn, x, y));
  m.output(unary(m, UnaryFn::kNot, x));
}

void define_casts(Model& m, DType type) {
  const Value x = m.input(type, {odd_batch(m), 23}, {-300, 300});
  for (int to = 0; to <= static_cast<int>(DType::kFloat4E2M1FN); ++to) m.output(cast(m, x, static_cast<DType>(to)));
  m.tolerance = 0;
}

void define_broadcasts(Model& m) {
  const Dim rows = m.dynamic("rows", {5, 1, 5}), other_rows = m.dynamic("other_rows", {5, 5, 1});
  const Value x = m.input(kF32, {2, rows, 3});
  m.output(sub(m, x, m.input(kF32, {other_rows, 1})));
  m.output(mul(m, x, m.input(kF32, {})));
  m.output(add(m, m.input(kF32, {2, 1, 3, 1, 2, 1}), m.input(kF32, {3, 1, 2, 1, 5})));
  m.output(add(m, m.input(kF32, {}), 1.0));
  m.output(mul(m, m.input(kF32, {67, 1031}), m.weight(kF32, {1031})));
}

void define_quantization(Model& m, DType type) {
  // Steps that are powers of two make the division exact, so every device must round alike.
  const Value scale = m.literal(Tensor::from_doubles(kF32, {3, 1}, {0.125, 0.5, 0.0078125}));
  const Value zero = m.literal(Tensor::from_ints(type, {3, 1}, {0, 3, 7}));
  const Dim n = odd_batch(m);
  m.output(m.add(op::Quantize{}, {m.input(kF32, {n, 3, 21}, {-4, 4}), scale, zero}));
  m.output(m.add(op::Quantize{}, {m.input(Tensor::from_doubles(kF32, {5}, {.25, .75, -.25, 1e9, -1e9})), scale, zero}));
  m.output(m.add(op::Dequantize{}, {m.input(type, {n, 3, 21}), scale, zero}));
}

void define_fused_program(Model& m, DType type) {
  Program p;
  const int x = p.input(0, type), y = p.input(1, type), one = p.literal(kF32, 1);
  const int gated = p.binary(BinaryFn::kMul, x, p.unary(UnaryFn::kSigmoid, y));
  p.cast(p.where(p.binary(BinaryFn::kLess, x, y), gated, p.binary(BinaryFn::kAdd, y, one)), type);
  m.output(m.add(op::Map{p}, {m.input(type, {odd_batch(m), 4, 33}), transpose(m, m.input(type, {33, 4}), {1, 0})}));
}

}  // namespace

void add_elementwise_cases(OpCases& cases) {
  using enum DType;
  cases.add("Unary", {kF32, kF16, kBF16, kF64}, define_float_unary);
  cases.add("SpecialValues", {kF32, kF16}, define_special_values);
  cases.add("Binary", {kF32, kF16, kBF16, kF64}, define_float_binary);
  cases.add("Integers", {kI8, kU8, kInt16, kI32, kUInt32, kI64, kUInt64}, define_integer_arithmetic);
  cases.add("IntegerExtremes", {kI32, kI64, kUInt64}, define_integer_extremes);
  cases.add("Logic", define_logic);
  cases.add("Cast", {kF32, kF16, kF64, kI8, kU8, kI64, DType::kBool, kInt4, kFloat8E4M3FN}, define_casts);
  cases.add("Broadcast", define_broadcasts);
  cases.add("Quantize", {kI8, kU8, kInt4}, define_quantization);
  cases.add("Map", {kF32, kF16}, define_fused_program);
  cases.add("Where", {kF32, kF16, kI64, DType::kBool}, [](Model& m, DType type) {
    const Value condition = m.input(DType::kBool, {odd_batch(m), 1, 9}), x = m.input(type, {4, 9});
    m.output(where(m, condition, x, m.input(type, {})));
  });
}

}  // namespace kiln::harness
