// Floats as BF16 parts on AMX, and BF16 itself. Other instruction sets must give the same answers their own way.
#include <cmath>

#include "backends/cpu/kernels_fixture.hpp"

namespace kiln::harness {
namespace {

bool has_tiles() { return cpu::chosen_instruction_set().amx; }

TEST_P(CpuKernels, SplitFloatsOnBothSidesOfEveryEdge) {
  const Engine engine = check_cpu([](Model& m) {
    m.config.optimization_level = 1;
    const Dim rows = m.dynamic("rows", {601, 1, 16, 17, 33});
    for (const auto& [depth, cols] : {std::pair{380, 319}, {1000, 255}}) {
      const Value x = m.input(kF32, {rows, depth}), weights = m.weight(kF32, {depth, cols}, {-0.1, 0.1});
      m.output(m.add(op::MatMul{false, activated(Activation::kSilu)}, {x, weights, m.weight(kF32, {cols})}));
      m.output(m.add(op::MatMul{false, activated(Activation::kClamp, 2)},
                     {x, weights, m.weight(kF32, {cols}), m.input(kF32, {rows, cols})}));
    }
    m.output(m.add(op::MatMul{true}, {m.input(kF32, {2, rows, 255}), m.input(kF32, {2, 255, 255})}));
  });
  EXPECT_EQ(uses_kernel(engine, "matmul_split"), has_tiles());
}

TEST_P(CpuKernels, SplitTheWindowsOfConvolutions) {
  const Engine engine = check_cpu([](Model& m) {
    m.config.optimization_level = 1;
    const Dim width = m.dynamic("w", {61, 3});
    m.output(biased_conv(m, m.input(kF32, {1, 29, width, 42}), 384, 5, sliding(2, 4, 2), Activation::kSilu, 2));
    const Value x = m.input(kF32, {1, 7, width, 900}, {-0.1, 0.1});
    m.output(biased_conv(m, unary(m, UnaryFn::kRelu, x), 352, 1, sliding(1, 0), Activation::kClamp));
  });
  EXPECT_EQ(uses_kernel(engine, "conv_split"), has_tiles());
}

constexpr std::int64_t kSide = 416;

/// Of a square matrix by another.
std::vector<double> product_on_cpu(const std::vector<double>& x, const std::vector<double>& weights) {
  const Tensor input = Tensor::from_doubles(kF32, {kSide, kSide}, x);
  const Engine engine = build_on("cpu", [&](Model& m) {
    m.config.optimization_level = 1;
    m.config.threads = 1;
    m.output(m.add(op::MatMul{}, {m.input(input), m.literal(Tensor::from_doubles(kF32, {kSide, kSide}, weights))}));
  });
  EXPECT_EQ(uses_kernel(engine, "matmul_split"), has_tiles());
  return run_engine(engine, {input})[0].to_doubles();
}

TEST_P(CpuKernels, KeepEveryBitOfBothOperands) {
  std::vector<double> x = random_tensor(kF32, {kSide, kSide}).to_doubles(), identity(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::ldexp(x[i], static_cast<int>(i % 3) * 60 - 60);
  for (std::size_t i = 0; i < x.size(); i += (kSide + 1)) identity[i] = 1;
  EXPECT_TRUE(product_on_cpu(x, identity) == x);
  if (has_tiles()) {
    EXPECT_TRUE(product_on_cpu(identity, x) == x);
  }
}

TEST_P(CpuKernels, PassInfinitiesThroughSplitFloats) {
  if (!has_tiles()) return SUCCEED() << "never chosen here";
  std::vector<double> x(kSide * kSide, 0.5), weights(x.size(), -2);
  x[5] = weights[5 * kSide + 1] = INFINITY;
  weights[5 * kSide + 2] = x[kSide + 5] = 0;
  x[2 * kSide + 77] = NAN;
  const std::vector<double> actual = product_on_cpu(x, weights);
  for (std::size_t i = 0; i < x.size(); ++i) {
    double sum = 0;
    for (std::size_t k = 0; k < kSide; ++k) sum += x[i / kSide * kSide + k] * weights[k * kSide + i % kSide];
    ASSERT_TRUE(actual[i] == sum || (std::isnan(actual[i]) && std::isnan(sum))) << actual[i] << " at " << i;
  }
}

/// Inputs of 16 bits and sums in float32, so that nothing is lost to the type.
TEST_P(CpuKernels, MultiplyHalvesIntoFloats) {
  for (const DType type : {kBF16, kF16}) {
    const Engine engine = check_cpu([&](Model& m) {
      m.config.optimization_level = 1;
      const Program sums = activated(Activation::kClamp);
      const Dim rows = m.dynamic("rows", {70, 1, 17});
      for (const auto& [depth, cols] : {std::pair{33, 70}, {2801, 41}}) {
        const Value weights = m.weight(type, {depth, cols}, {-0.1, 0.1});
        m.output(m.add(op::MatMul{false, sums}, {m.input(type, {2, rows, depth}), weights, m.weight(kF32, {cols})}));
      }
      for (const auto& [channels, groups] : {std::pair{3, 1}, {38, 2}, {32, 1}}) {
        const Value filters = m.weight(type, {126, 5, 5, channels / groups}, {-0.1, 0.1});
        m.output(m.add(op::Conv{sliding(2, 2), groups, 0, sums},
                       {m.input(type, {1, 4, rows, channels}), filters, m.weight(kF32, {126})}));
      }
    });
    const auto rounded = std::ranges::count(engine.layers(), "bf16", &Layer::precision);
    EXPECT_EQ(rounded >= 4, type == kBF16 && cpu::chosen_instruction_set().bfloat_dots);
  }
}

TEST_P(CpuKernels, SplitAStemThatMakesBytes) {
  const Engine engine = check_cpu([](Model& m) {
    m.config.optimization_level = 1;
    m.integer_slack = 1;
    Program p = activated(Activation::kClamp);
    p.saturate(p.binary(BinaryFn::kMul, static_cast<int>(p.code.size()) - 1, p.input(2, kF32)), kU8);
    m.output(m.add(op::Conv{sliding(2, 3), 1, 0, p},
                   {m.input(kF16, {1, 67, m.dynamic("w", {70, 3}), 3}), m.weight(kF16, {64, 7, 7, 3}, {-0.3, 0.3}),
                    m.weight(kF32, {64}), scalar(m, kF32, 42)}));
  });
  EXPECT_EQ(uses_kernel(engine, "conv_split"), has_tiles());
}

/// Small whole numbers keep every sum exact in BF16, whether or not it is stored so.
TEST_P(CpuKernels, PassBFloatsFromConvolutionToConvolution) {
  for (const std::int64_t channels : {64, 40}) {
    check_cpu([&](Model& m) {
      m.tolerance = 1e-6;
      const auto whole = [&](const Ints& shape) { return m.literal(random_tensor(kI8, shape, {-1, 1}).cast(kBF16)); };
      const auto conv = [&](Value x, std::int64_t size, std::int64_t stride, std::vector<Value> addends,
                            bool has_tail) {
        addends.insert(addends.begin(), {x, whole({channels, size, size, channels}), cast(m, whole({channels}), kF32)});
        Program p = activated(Activation::kClamp, static_cast<int>(addends.size()) - 2);
        if (has_tail) p.unary(UnaryFn::kNeg, static_cast<int>(p.code.size()) - 1);
        p.cast(static_cast<int>(p.code.size()) - 1, kBF16);
        return m.add(op::Conv{sliding(stride, size / 2), 1, 0, p}, addends);
      };
      const Value x = cast(m, m.input(kI8, {2, 3, m.dynamic("w", {29, 14, 5}), channels}, {-1, 1}), kBF16);
      const Value first = conv(x, 3, 1, {}, false);
      const Value second = conv(conv(conv(first, 1, 1, {}, true), 3, 1, {}, false), 1, 1, {first}, false);
      m.output(conv(conv(second, 3, 2, {}, false), 1, 1, {conv(second, 1, 2, {}, false)}, false));
    });
  }
}

TEST_P(CpuKernels, SumBytesInPlaceOverLinesOfAnyLength) {
  for (const DType type : {kU8, kI8}) {
    check_cpu([&](Model& m) {
      const Value x = m.input(type, {2, 3, m.dynamic("w", {45, 11, 16, 23, 7}), 128});
      m.output(m.add(op::Conv{sliding(1, 1), 2, 7}, {x, m.weight(kI8, {70, 3, 3, 64})}));
      m.output(m.add(op::Conv{sliding(2, 0)}, {x, m.weight(kI8, {64, 1, 1, 128})}));
      m.output(m.add(op::Conv{sliding(2, 6, 2), 1, 7}, {x, m.weight(kI8, {33, 7, 7, 128})}));
      m.output(m.add(op::MatMul{}, {narrow(m, x, 1, 0, 2), m.input(kI8, {2, 1, 128, 20})}));
    });
  }
}

}  // namespace
}  // namespace kiln::harness
