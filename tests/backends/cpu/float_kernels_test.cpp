// Products and convolutions of floats, at sizes that reach their blocking and threading.
#include <cmath>

#include "backends/cpu/kernels_fixture.hpp"
#include "support/format.hpp"

namespace kiln::harness {
namespace {

TEST_P(CpuKernels, MultiplyEveryStripHeightAndRaggedWidth) {
  const Engine engine = check_cpu([](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("rows", {1, 2, 3, 4, 5, 6, 7, 8, 43}), 37});
    for (const std::int64_t cols : {1, 7, 8, 16, 27, 48, 61}) {
      const Value weights = m.weight(kF32, {37, cols}), residual = m.input(kF32, {x.dim(0), cols});
      m.output(
          m.add(op::MatMul{false, activated(Activation::kClamp, 2)}, {x, weights, m.weight(kF32, {cols}), residual}));
    }
  });
  EXPECT_TRUE(uses_kernel(engine, format("matmul_{}", GetParam())));
}

TEST_P(CpuKernels, MultiplyInSeveralBlocksOfWeights) {
  check_cpu([](Model& m) {
    const Value x = m.input(kF32, {2, m.dynamic("rows", {90, 13, 1}), 700}), weights = m.weight(kF32, {700, 150});
    m.output(m.add(op::MatMul{false, activated(Activation::kSilu)}, {x, weights, m.weight(kF32, {2, 1, 150})}));
    m.output(m.add(op::MatMul{true}, {transpose(m, x, {0, 2, 1}), m.input(kF32, {3, 1, 21, x.dim(1)})}));
  });
}

TEST_P(CpuKernels, PairProducts) {
  if (!cpu::chosen_instruction_set().spare_adders) return SUCCEED() << "never chosen here";
  const Engine engine = check_cpu([](Model& m) {
    m.config.optimization_level = 1;
    const Value x = m.input(kF32, {m.dynamic("rows", {43, 1, 2, 3, 4, 5, 6, 7}), 397});
    const Value weights = m.weight(kF32, {397, 331});
    m.output(m.add(op::MatMul{false, activated(Activation::kSilu)}, {x, weights, m.weight(kF32, {331})}));
    const Value image = m.input(kF32, {1, 21, 21, 23}, {0, 1});
    m.output(biased_conv(m, image, 500, 3, sliding(2, 1), Activation::kClamp));
  });
  EXPECT_TRUE(uses_kernel(engine, "matmul_paired"));
  EXPECT_EQ(uses_kernel(engine, "conv_paired"), cpu::chosen_instruction_set().routines->pairing.repays_gathering);
}

TEST_P(CpuKernels, MultiplyOneRowBySeveralPanels) {
  check_cpu([](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("rows", {1, 2, 9}), 301});
    for (const std::int64_t cols : {128, 1301}) {
      const Value weights = m.weight(kF32, {301, cols});
      m.output(m.add(op::MatMul{false, activated(Activation::kSilu)}, {x, weights, m.weight(kF32, {cols})}));
      m.output(m.add(op::MatMul{}, {x, weights}));
    }
  });
}

TEST_P(CpuKernels, GiveTheSameBitsAtEveryThreadCount) {
  const Tensor input = random_tensor(kF32, {101, 200});
  const TensorView view = input.view();
  const auto result = [&](int threads) {
    const Engine engine = build_on("cpu", [&](Model& m) {
      m.config.optimization_level = 1;
      m.config.threads = threads;
      m.output(m.add(op::MatMul{}, {m.input(input), m.weight(kF32, {200, 330})}));
    });
    return engine.run({&view, 1})[0].to_doubles();
  };
  const std::vector<double> alone = result(1);
  for (const int threads : {2, 3, 16}) EXPECT_TRUE(result(threads) == alone) << threads << " threads";
}

constexpr std::int64_t kUnevenSize = 384, kUnevenRows = 9;

/// Holds each sum to the size of its own terms, as a plain product is, and returns whether it was paired.
bool expect_digits_kept(const std::vector<double>& x, const std::vector<double>& weights) {
  const Tensor input = Tensor::from_doubles(kF32, {kUnevenRows, kUnevenSize}, x);
  const Engine engine = build_on("cpu", [&](Model& m) {
    m.config.optimization_level = 1;
    const Value matrix = m.literal(Tensor::from_doubles(kF32, {kUnevenSize, kUnevenSize}, weights));
    m.output(m.add(op::MatMul{}, {m.input(input), matrix}));
  });
  const std::vector<double> actual = run_engine(engine, {input})[0].to_doubles();
  double worst = 0;
  for (std::int64_t i = 0; i < kUnevenRows * kUnevenSize; ++i) {
    double sum = 0, size = 0;
    for (std::int64_t k = 0; k < kUnevenSize; ++k) {
      const double term = x[i / kUnevenSize * kUnevenSize + k] * weights[k * kUnevenSize + i % kUnevenSize];
      sum += term;
      size += std::abs(term);
    }
    if (actual[i] != sum) worst = std::isnan(actual[i]) ? HUGE_VAL : std::max(worst, std::abs(actual[i] - sum) / size);
  }
  EXPECT_LE(worst, 3e-6);
  return uses_kernel(engine, "matmul_paired");
}

TEST_P(CpuKernels, KeepTheDigitsOfUnevenRowsFeaturesAndColumns) {
  constexpr std::int64_t kSize = kUnevenSize;
  const auto scale = [](std::int64_t i, std::int64_t span) { return std::pow(10.0, i * 7 % (2 * span + 1) - span); };
  const double row_scales[kUnevenRows] = {1, 0, 1e-22, 1e22, 1e-9, 1e9, 3, 0.1, 1e4};
  std::vector<double> x = random_tensor(kF32, {kUnevenRows, kSize}).to_doubles();
  std::vector<double> dense = random_tensor(kF32, {kSize, kSize}, {}, 1).to_doubles(), banded = dense;
  for (std::int64_t k = 0; k < kSize; ++k) {
    for (std::int64_t r = 0; r < kUnevenRows; ++r) x[r * kSize + k] *= row_scales[r] * scale(k, 4);
    for (std::int64_t c = 0; c < kSize; ++c) {
      dense[k * kSize + c] *= k == 5 || c == 9 ? 0 : scale(c, 5) / scale(k, 4);
      banded[k * kSize + c] *= c == k ? 1 : 0;
    }
  }
  EXPECT_EQ(expect_digits_kept(x, dense), cpu::chosen_instruction_set().spare_adders);
  EXPECT_FALSE(expect_digits_kept(x, banded));
}

TEST_P(CpuKernels, KeepTheDigitsOfAColumnThatAloneUsesAFeature) {
  for (const double others : {1e-3, 1e-6, 1e-10, 1e-20}) {
    std::vector<double> weights = random_tensor(kF32, {kUnevenSize, kUnevenSize}, {}, 1).to_doubles();
    for (std::int64_t c = 1; c < kUnevenSize; ++c) weights[5 * kUnevenSize + c] *= others;
    expect_digits_kept(random_tensor(kF32, {kUnevenRows, kUnevenSize}).to_doubles(), weights);
  }
}

TEST_P(CpuKernels, KeepTheDigitsOfColumnsThatIgnoreAHugeFeature) {
  std::vector<double> x = random_tensor(kF32, {kUnevenRows, kUnevenSize}).to_doubles();
  std::vector<double> weights = random_tensor(kF32, {kUnevenSize, kUnevenSize}, {}, 1).to_doubles();
  const double features[kUnevenRows] = {1, 1.7e9, 1e6, 1, 1e4, 1, 1, 1e3, 1e20};
  for (const std::int64_t k : {5, 77, 190}) {
    std::fill_n(&weights[k * kUnevenSize], kUnevenSize / 2, 0);
    for (std::int64_t r = 0; r < kUnevenRows; ++r) x[r * kUnevenSize + k] *= features[r];
  }
  EXPECT_EQ(expect_digits_kept(x, weights), cpu::chosen_instruction_set().spare_adders);
}

TEST_P(CpuKernels, ConvolveByWinograd) {
  // Many pixels suit the large tile, and few the small one.
  for (const std::int64_t side : {23, 2}) {
    const Engine engine = check_cpu([&](Model& m) {
      m.config.optimization_level = 1;
      m.tolerance = 5e-5;
      const Value x = m.input(kF32, {m.dynamic("n", {side > 2 ? 2 : 9, 1, 3}), m.dynamic("h", {side, 1, 6}),
                                     m.dynamic("w", {side, 5, 9}), 67});
      const Value y = biased_conv(m, x, 80, 3, sliding(1, 1), Activation::kSilu);
      m.output(m.add(op::Conv{sliding(1, 1), 1, 0, activated(Activation::kClamp, 2)},
                     {y, m.weight(kF32, {80, 3, 3, 80}, {-0.02, 0.02}), m.weight(kF32, {80}), y}));
    });
    EXPECT_TRUE(uses_kernel(engine, side > 2 ? "conv_winograd4" : "conv_winograd2"));
  }
}

TEST_P(CpuKernels, SkipThePaddingOfWidelyDilatedFilters) {
  check_cpu([](Model& m) {
    const Value x = m.input(kF32, {2, m.dynamic("h", {9, 30, 1}), m.dynamic("w", {14, 31, 5}), 20});
    m.output(biased_conv(m, x, 37, 3, sliding(1, 12, 12), Activation::kClamp));
    m.output(biased_conv(m, x, 6, 3, sliding(2, 25, 24), Activation::kSilu, 2));
    m.output(m.add(op::Conv{{{1}, {8}, {32}, {0}}}, {m.input(kF32, {3, x.dim(2), 20}), m.weight(kF32, {16, 5, 20})}));
  });
}

TEST_P(CpuKernels, ConvolveDepthwise) {
  check_cpu([](Model& m) {
    const Value x = m.input(kF32, {2, 9, m.dynamic("w", {14, 17, 3}), 21});
    for (const std::int64_t size : {3, 4, 5, 7}) {
      m.output(biased_conv(m, x, 21, size, sliding(1, size / 2), Activation::kClamp, 21));
      m.output(biased_conv(m, x, 21, size, sliding(2, size / 2), Activation::kSilu, 21));
    }
    for (const std::int64_t group : {2, 4, 8, 16}) {
      const Value grouped = m.input(kF32, {1, 5, x.dim(2), 5 * group});
      m.output(biased_conv(m, grouped, 5 * group, 3, sliding(group == 4 ? 2 : 1, 1), Activation::kClamp, 5));
      m.output(m.add(op::Conv{sliding(1, 1), 5, 9},
                     {m.input(kU8, grouped.shape()), m.weight(kI8, {5 * group, 3, 3, group})}));
    }
    const Value signal = m.input(kF32, {1, 700, 32});
    m.output(m.add(op::Conv{{{2}, {3}, {9}, {1}}, 32}, {signal, m.weight(kF32, {32, 5, 1})}));
  });
}

TEST_P(CpuKernels, RunExpandDepthwiseAndProjectAsOneLayer) {
  for (const Window& window : {sliding(1, 1), sliding(2, 1), sliding(1, 2, 2), sliding(3, 1, 2)}) {
    const Engine engine = check_cpu([&](Model& m) {
      const Dim side = m.dynamic("side", {window.strides[0] * 28 + 2, 7});
      const Value x = m.input(kF32, {2, side, side, 4});
      Value y = biased_conv(m, x, 72, 1, sliding(1, 0), Activation::kSilu);
      y = biased_conv(m, y, 72, 3, window, Activation::kClamp, 72);
      m.output(biased_conv(m, y, 4, 1, sliding(1, 0), Activation::kSilu));
    });
    EXPECT_EQ(engine.layers().size(), 1U);
  }
}

TEST_P(CpuKernels, GateChannelsInsideTheConvolutionThatReadsThem) {
  const Engine engine = check_cpu([](Model& m) {
    m.config.optimization_level = 1;
    const Value x = m.input(kF32, {3, 7, m.dynamic("w", {9, 1}), 301}), gate = m.input(kF32, {3, 1, 1, 301});
    m.output(biased_conv(m, mul(m, x, gate), 530, 1, sliding(1, 0), Activation::kSilu));
    m.output(biased_conv(m, sub(m, x, gate), 5, 1, sliding(1, 0), Activation::kClamp));
  });
  EXPECT_EQ(engine.layers().size(), 2U);
}

}  // namespace
}  // namespace kiln::harness
