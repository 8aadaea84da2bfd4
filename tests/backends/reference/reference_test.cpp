// The oracle's own answers, worked by hand, for the rules that ONNX's test cases leave open.
#include "backends/reference/reference.hpp"
#include "kiln/error.hpp"

#include <cmath>

#include "harness/harness.hpp"
#include "kiln/error.hpp"

namespace kiln::harness {
namespace {

Tensor reals(const Ints& shape, const std::vector<double>& values, DType type = kF32) {
  return Tensor::from_doubles(type, shape, values);
}
Tensor wholes(const Ints& values, DType type = kI64) { return Tensor::from_ints(type, {std::ssize(values)}, values); }

void expect_result(const Op& op, const std::vector<Tensor>& operands, const Tensor& expected) {
  SCOPED_TRACE(to_string(op));
  const TensorType type{expected.dtype(), to_shape(expected.shape())};
  expect_close(reference::evaluate(op, operands, {&type, 1})[0], expected, 0);
}

TEST(Reference, IntegersAreExactAndNeverTrap) {
  const Tensor a = wholes({INT64_MIN, 7, -7, INT64_MAX}), b = wholes({-1, -2, 2, 1});
  expect_result(op::Binary{BinaryFn::kDiv}, {a, b}, wholes({INT64_MIN, -3, -3, INT64_MAX}));
  expect_result(op::Binary{BinaryFn::kMod}, {a, b}, wholes({0, -1, 1, 0}));
  expect_result(op::Binary{BinaryFn::kRem}, {a, b}, wholes({0, 1, -1, 0}));
  expect_result(op::Binary{BinaryFn::kAdd}, {a, b}, wholes({INT64_MAX, 5, -5, INT64_MIN}));
  for (const BinaryFn fn : {BinaryFn::kDiv, BinaryFn::kMod, BinaryFn::kRem}) {
    EXPECT_THROW(expect_result(op::Binary{fn}, {wholes({5}), wholes({0})}, wholes({0})), ValueError);
  }
  expect_result(op::Binary{BinaryFn::kPow}, {wholes({3, -1, 2}), wholes({39, -3, -1})},
                wholes({4052555153018976267, -1, 0}));
  expect_result(op::Binary{BinaryFn::kShiftRight}, {wholes({-8, -8, 8}), wholes({1, 64, 64})}, wholes({-4, -1, 0}));
  expect_result(op::Binary{BinaryFn::kLess}, {wholes({1}, DType::kUInt64), wholes({-1}, DType::kUInt64)},
                wholes({1}, kBool));
  expect_result(op::Reduce{ReduceFn::kSum, {0}}, {wholes({INT64_MAX - 1, 1})}, wholes({INT64_MAX}));
}

TEST(Reference, RoundsOnceAndToEven) {
  // Summed in float16, 2048 + 1 + 1 would stay 2048.
  expect_result(op::MatMul{}, {reals({1, 3}, {2048, 1, 1}, kF16), reals({3, 1}, {1}, kF16)},
                reals({1, 1}, {2050}, kF16));
  expect_result(op::Reduce{ReduceFn::kSum, {0}}, {reals({3}, {1e8, 1, -1e8})}, reals({1}, {1}));
  expect_result(op::Softmax{0}, {reals({3}, {900}, kF16)}, reals({3}, {1.0 / 3}, kF16));
  expect_result(op::Quantize{}, {reals({5}, {1, 3, -5, 999, NAN}), reals({}, {2}), wholes({0}, kI8)},
                wholes({0, 2, -2, 127, 0}, kI8));
}

TEST(Reference, ReducesNothingToTheIdentity) {
  expect_result(op::Reduce{ReduceFn::kMax, {0}}, {Tensor(kF32, {0})}, reals({1}, {-INFINITY}));
  expect_result(op::Reduce{ReduceFn::kMin, {0}}, {Tensor(kI8, {0})}, wholes({127}, kI8));
  expect_result(op::Reduce{ReduceFn::kMax, {0}}, {Tensor(kBool, {0})}, wholes({0}, kBool));
  expect_result(op::MatMul{}, {Tensor(kF32, {1, 0}), Tensor(kF32, {0, 2})}, reals({1, 2}, {0}));
}

TEST(Reference, PadsAfterCroppingAndBeyondOnePeriod) {
  const std::vector<Tensor> operands = {wholes({1, 2, 3}), wholes({9})};
  expect_result(op::Pad{PadMode::kReflect, {5}, {1}}, operands, wholes({2, 1, 2, 3, 2, 1, 2, 3, 2}));
  expect_result(op::Pad{PadMode::kSymmetric, {4}, {1}}, operands, wholes({3, 3, 2, 1, 1, 2, 3, 3}));
  expect_result(op::Pad{PadMode::kWrap, {-1}, {3}}, operands, wholes({2, 3, 2, 3, 2}));
  expect_result(op::Pad{PadMode::kConstant, {-4}, {3}}, operands, wholes({9, 9}));
}

TEST(Reference, WindowsTellPaddingFromOverhang) {
  const Tensor x = reals({1, 3, 1}, {2, 4, 12});
  expect_result(op::Pool{PoolFn::kAverage, {3}, {{2}, {1}, {1}, {0}}, {1}, true}, {x}, reals({1, 2, 1}, {2, 8}));
  expect_result(op::ConvTranspose{{{2}, {1}, {1}, {-1}}}, {x, reals({1, 2, 1}, {1, 10})},
                reals({1, 6, 1}, {20, 4, 40, 12, 120, 0}));
  expect_result(op::Conv{{{1}, {1}, {1}, {0}}, 1, 7}, {x.cast(kU8), reals({1, 2, 1}, {-1, 1}, kI8)},
                reals({1, 3, 1}, {-5, 2, 8}, kI32));
}

TEST(Reference, RefusesAnIndexOutOfRange) {
  EXPECT_THROW(expect_result(op::Gather{0}, {wholes({1, 2}), wholes({2})}, wholes({0})), ValueError);
  EXPECT_THROW(expect_result(op::ScatterElements{0}, {wholes({1}), wholes({-2}), wholes({1})}, wholes({0})),
               ValueError);
}

}  // namespace
}  // namespace kiln::harness
