#include <cmath>

#include "passes/expect_ops.hpp"

namespace kiln::harness {
namespace {

Value row_mean(Model& m, Value x) { return reduce(m, ReduceFn::kMean, x, {-1}, true); }
Value deviation_of(Model& m, Value x) {
  return unary(m, UnaryFn::kSqrt, add(m, row_mean(m, binary(m, BinaryFn::kPow, x, 2.0)), 1e-3));
}

TEST(Recognition, Norms) {
  expect_ops("Norm Norm Norm", [](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("n", {2, 1}), 7}), gamma = m.weight(kF32, {7}), beta = m.weight(kF32, {7});
    const Value mean = row_mean(m, x), centred = sub(m, x, mean), deviation = deviation_of(m, centred);
    m.output(add(m, mul(m, divide(m, centred, deviation), gamma), beta));
    m.output(mul(m, gamma, mul(m, x, divide(m, 1.0, deviation_of(m, x)))));
    const Value k = mul(m, unary(m, UnaryFn::kReciprocal, deviation), beta);
    m.output(add(m, mul(m, x, k), sub(m, gamma, mul(m, mean, k))));
  });
}

TEST(Recognition, ANormThatA16BitModelWidens) {
  expect_ops("Norm", [](Model& m) {
    const Value x = cast(m, m.input(DType::kFloat16, {3, 7}), kF32);
    const Value normalised = cast(m, divide(m, x, deviation_of(m, x)), DType::kFloat16);
    m.output(mul(m, m.weight(DType::kFloat16, {7}), normalised));
  });
}

TEST(Recognition, NoLayerNormAcrossOtherAxes) {
  expect_ops("Reduce Binary Norm", [](Model& m) {
    const Value x = m.input(kF32, {5, 5}), centred = sub(m, x, reduce(m, ReduceFn::kMean, x, {0}, true));
    m.output(divide(m, centred, deviation_of(m, centred)));
  });
}

TEST(Recognition, LogOfASoftmax) {
  expect_ops("Softmax", [](Model& m) {
    m.output(unary(m, UnaryFn::kLog, m.add(op::Softmax{.axis = 1}, {m.input(kF32, {5, 5})})));
  });
}

TEST(Recognition, Softmax) {
  const auto spelled = [](std::int64_t peak_axis) {
    return [=](Model& m) {
      const Value x = m.input(kF32, {5, 5}), shifted = sub(m, x, reduce(m, ReduceFn::kMax, x, {peak_axis}, true));
      const Value powers = unary(m, UnaryFn::kExp, shifted), total = reduce(m, ReduceFn::kSum, powers, {1}, true);
      m.output(divide(m, powers, total));
      m.output(sub(m, shifted, unary(m, UnaryFn::kLog, total)));
    };
  };
  expect_ops("Softmax Softmax", spelled(1));
  EXPECT_EQ(working_ops(optimized(spelled(0))).find("Softmax"), std::string::npos);
}

TEST(Recognition, Gelu) {
  const auto by_erf = [](double divisor) {
    return [=](Model& m) {
      const Value x = m.input(kF32, {40}, {-4, 4});
      m.output(mul(m, mul(m, x, add(m, unary(m, UnaryFn::kErf, divide(m, x, divisor)), 1.0)), 0.5));
    };
  };
  expect_ops("Unary", by_erf(std::sqrt(2)));
  expect_ops("Map", by_erf(1.41));
  expect_ops("Unary", [](Model& m) {
    const Value x = m.input(kF32, {40}, {-4, 4});
    const Value inner = mul(m, add(m, x, mul(m, binary(m, BinaryFn::kPow, x, 3.0), 0.044715)), 0.7978845608);
    m.output(mul(m, mul(m, 0.5, x), add(m, 1.0, unary(m, UnaryFn::kTanh, inner))));
  });
}

/// Self-attention with two heads; `weigh` turns scores into weights, given a mask that may hide whole rows.
Define self_attention(const std::function<Value(Model&, Value scores, Value hidden)>& weigh) {
  return [=](Model& m) {
    const Dim n = m.dynamic("n", {6, 1}), s = m.dynamic("s", {2, 5});
    const Value x = m.input(kF32, {n, s, 8}), hidden = m.input(kBool, {n, 1, s, s});
    const auto heads = [&](const Ints& perm) {
      return transpose(m, reshape(m, dense_layer(m, x, 8), {n, s, 2, 4}), perm);
    };
    const Value q = heads({0, 2, 1, 3}), k = heads({0, 2, 3, 1}), v = heads({0, 2, 1, 3});
    const Value weights = weigh(m, matmul(m, mul(m, q, 0.7), mul(m, k, 0.6)), hidden);
    m.output(reshape(m, transpose(m, matmul(m, weights, v), {0, 2, 1, 3}), x.shape()));
  };
}

TEST(Recognition, Attention) {
  const std::string fused = "MatMul Slice Slice Slice Map Attention";
  expect_ops(fused, self_attention([](Model& m, Value scores, Value hidden) {
               return softmax(m, add(m, divide(m, scores, 2.0), mul(m, cast(m, hidden, kF32), -3.0)), -1);
             }));
  expect_ops(fused, self_attention([](Model& m, Value scores, Value hidden) {
               return softmax(m, mul(m, where(m, hidden, scalar(m, kF32, -1e9), scores), 0.5), -1);
             }));
  expect_ops("MatMul Slice Slice Slice Where Attention", self_attention([](Model& m, Value scores, Value hidden) {
               const Value p = softmax(m, where(m, hidden, scores, scalar(m, kF32, -HUGE_VAL)), -1);
               return where(m, unary(m, UnaryFn::kIsNan, p), scalar(m, kF32, 0), p);
             }));
}

TEST(Recognition, AttentionWithHeadsInTheBatch) {
  expect_ops("Transpose Transpose Transpose Attention Transpose", [](Model& m) {
    const Value q = m.input(kF32, {6, 3, 4}), k = m.input(kF32, {6, 5, 4}), v = m.input(kF32, {6, 5, 2});
    const Value scores = reshape(m, transpose(m, matmul(m, k, transpose(m, q, {0, 2, 1})), {0, 2, 1}), {2, 3, 3, 5});
    m.output(matmul(m, softmax(m, reshape(m, add(m, scores, m.input(kF32, {2, 1, 3, 5})), {6, 3, 5}), -1), v));
  });
}

TEST(Recognition, DeclinesWhatIsNoAttention) {
  const std::vector<Define> cases = {
      self_attention([](Model& m, Value scores, Value hidden) {
        return softmax(m, where(m, hidden, scalar(m, kF32, -2), scores), -1);
      }),
      self_attention([](Model& m, Value scores, Value) { return softmax(m, scores, -2); }),
      self_attention([](Model& m, Value scores, Value) {
        m.output(scores);
        return softmax(m, scores, -1);
      })};
  for (const Define& define : cases) {
    EXPECT_EQ(working_ops(optimized(define)).find("Attention"), std::string::npos);
    check("reference", define);
  }
}

}  // namespace
}  // namespace kiln::harness
