// The kernels on every instruction set that this processor has, at sizes that reach their blocking and threading.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "backends/cpu/machine.hpp"
#include "backends/op_suite.hpp"
#include "support/format.hpp"

namespace kiln::harness {
namespace {

Window sliding(std::int64_t stride, std::int64_t pad, std::int64_t dilation = 1) {
  return {{stride, stride}, {dilation, dilation}, {pad, pad}, {pad, pad}};
}

enum class Activation { kClamp, kSilu };

/// activation(sums + each further operand)
Program activated(Activation activation, int addends = 1) {
  Program p;
  int x = p.input(0, kF32);
  for (int i = 1; i <= addends; ++i) x = p.binary(BinaryFn::kAdd, x, p.input(i, kF32));
  if (activation == Activation::kSilu) {
    p.binary(BinaryFn::kMul, x, p.unary(UnaryFn::kSigmoid, x));
  } else {
    const int positive = p.binary(BinaryFn::kMax, x, p.literal(kF32, 0));
    p.binary(BinaryFn::kMin, positive, p.literal(kF32, 6));
  }
  return p;
}

Value biased_conv(Model& m, Value x, std::int64_t outputs, std::int64_t size, const Window& window,
                  Activation activation, std::int64_t groups = 1) {
  const Value filters = m.weight(kF32, {outputs, size, size, x.dim(3).value() / groups}, {-0.3, 0.3});
  return m.add(op::Conv{window, groups, 0, activated(activation)}, {x, filters, m.weight(kF32, {outputs})});
}

bool uses_kernel(const Engine& engine, std::string_view prefix) {
  const std::vector<Layer> layers = engine.layers();
  return std::any_of(layers.begin(), layers.end(),
                     [&](const Layer& layer) { return layer.kernel.starts_with(prefix); });
}

/// AMX and Arm's dot products multiply directly in less time than the transforms take.
bool has_integer_winograd() { return !cpu::chosen_instruction_set().amx && !cpu::chosen_instruction_set().sdot; }

class CpuKernels : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const std::vector<cpu::InstructionSet> sets = cpu::available_instruction_sets();
    if (std::none_of(sets.begin(), sets.end(), [](const auto& set) { return set.name == GetParam(); })) {
      GTEST_SKIP() << "this processor lacks " << GetParam();
    }
    setenv("KILN_MAX_ISA", GetParam().c_str(), 1);
  }
  void TearDown() override {
    saved_cap_.empty() ? unsetenv("KILN_MAX_ISA") : setenv("KILN_MAX_ISA", saved_cap_.c_str(), 1);
  }

  /// An odd thread count makes uneven shares.
  static Engine check_cpu(const Define& define) {
    const Engine engine = check("cpu", [&](Model& m) {
      m.config.threads = 3;
      define(m);
    });
    EXPECT_FALSE(uses_kernel(engine, "reference"));
    return engine;
  }

 private:
  std::string saved_cap_ = std::getenv("KILN_MAX_ISA") != nullptr ? std::getenv("KILN_MAX_ISA") : "";
};

INSTANTIATE_TEST_SUITE_P(On, CpuKernels, ::testing::ValuesIn(cpu::instruction_set_names()),
                         [](const auto& test) { return test.param; });

TEST_P(CpuKernels, PassTheOpSuite) {
  if (GetParam() == cpu::available_instruction_sets().back().name) return SUCCEED() << "Ops/cpu runs it";
  OpCases cases;
  for (const auto add : {add_elementwise_cases, add_movement_cases, add_reduction_cases, add_product_cases,
                         add_image_cases, add_packed_cases})
    add(cases);
  for (const OpCases::Case& each : cases.all()) {
    SCOPED_TRACE(each.name);
    check("cpu", each.define);
  }
}

/// Rows whose every 32 elements are whole multiples of one step, 127 at most, so that rounding them loses nothing.
Value rows_of_whole_steps(Model& m, const Dim& rows, std::int64_t depth) {
  const std::int64_t groups = (depth + 31) / 32;
  const Value steps = cast(m, m.input(kI8, {rows, groups, 31}, {-127, 127}), kF32);
  const Value peaked = concat(m, {full(m, kF32, {rows, groups, 1}, -127), steps}, 2);
  return narrow(m, reshape(m, mul(m, peaked, m.input(kF32, {rows, groups, 1})), {rows, 32 * groups}), 1, 0, depth);
}

TEST_P(CpuKernels, MultiplyRoundedRowsByPackedWeights) {
  const Engine engine = check_cpu([](Model& m) {
    const Dim rows = m.dynamic("rows", {1, 2, 3, 4, 5, 6, 13, 19, 270});
    const auto multiply = [&](int bits, std::int64_t block, std::int64_t depth, std::int64_t cols, DType scales,
                              std::optional<DType> zeros) {
      const Value weights = packed_weight(m, {bits, block, depth, kF32, true}, cols, scales, zeros);
      m.output(m.add(op::MatMul{true, activated(Activation::kSilu)},
                     {rows_of_whole_steps(m, rows, depth), weights, m.weight(kF32, {cols})}));
    };
    multiply(4, 32, 96, 300, kBF16, kU8);
    multiply(4, 128, 3000, 33, kF32, {});
    multiply(8, 32, 45, 70, kF16, {});
    multiply(8, 64, 128, 17, kF32, kU8);
    multiply(2, 32, 64, 40, kF32, {});
  });
  const std::vector<Layer> layers = engine.layers();
  EXPECT_EQ(std::ranges::count_if(layers, [](const Layer& layer) { return layer.precision.starts_with("int8 ("); }), 5);
}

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

TEST_P(CpuKernels, SumBytesExactlyAtTheEndsOfTheirRanges) {
  for (const DType type : {kU8, kI8}) {
    check_cpu([&](Model& m) {
      const Dim width = m.dynamic("width", {9, 1, 2, 3, 4, 5, 6, 7, 8});
      const Range extreme = type == kU8 ? Range{254, 255} : Range{-128, -127};
      for (const Value x : {m.input(type, {1, 1, width, 67}, extreme), m.input(type, {1, 3, width, 64})}) {
        const std::int64_t channels = x.dim(3).value(), pad = type == kU8 ? 255 : -128;
        for (const Range range : {Range{-128, -127}, Range{126, 127}, Range{-128, 127}}) {
          m.output(m.add(op::Conv{sliding(1, 1), 1, pad}, {x, m.weight(kI8, {41, 3, 3, channels}, range)}));
          m.output(m.add(op::Conv{sliding(2, 0)}, {x, m.weight(kI8, {48, 1, 1, channels}, range)}));
          m.output(m.add(op::Conv{sliding(1, 2), channels, pad}, {x, m.weight(kI8, {channels, 5, 5, 1}, range)}));
        }
      }
    });
  }
}

TEST_P(CpuKernels, SumBytesOnBothSidesOfATilesEdges) {
  for (const DType type : {kU8, kI8}) {
    check_cpu([&](Model& m) {
      const Dim rows = m.dynamic("rows", {97, 1, 16, 17, 32, 33});
      for (const std::int64_t depth : {31, 32, 63, 64, 68, 4400}) {
        const Value x = m.input(type, {2, rows, depth});
        m.output(m.add(op::MatMul{true}, {x, m.weight(kI8, {67, depth})}));
        if (depth < 100) m.output(m.add(op::MatMul{}, {x, m.input(kI8, {2, depth, 33})}));
      }
      const Value image = m.input(type, {1, rows, 5, 40});
      m.output(m.add(op::Conv{sliding(2, 2, 2), 2, 7}, {image, m.weight(kI8, {70, 3, 3, 20})}));
      m.output(m.add(op::Conv{sliding(1, 1), 4, 7}, {image, m.weight(kI8, {68, 3, 3, 10})}));
    });
  }
}

/// About one pair in a hundred is too large, alone or in a run.
Ints weights_with_large_pairs(const Ints& shape) {
  Ints values = random_tensor(kI8, shape, {-64, 64}).to_ints();
  for (std::size_t i = 0; i + 1 < values.size(); i += 173) {
    const std::int64_t pairs[][2] = {{127, 127}, {-128, -128}, {65, 64}, {-64, -65}, {64, 64}, {-128, 0}, {127, -128}};
    std::copy_n(pairs[i % 7], 2, &values[i]);
  }
  std::fill_n(values.begin() + shape.back() - 9, 20, 127);
  std::fill_n(values.end() - 5, 5, -128);
  return values;
}

TEST_P(CpuKernels, SumBytesExactlyWhereAFewPairsOfWeightsWouldSaturate) {
  for (const std::int64_t channels : {35, 64, 150}) {
    const Ints shape = {42, 3, 3, channels}, values = weights_with_large_pairs(shape);
    const Tensor weights = Tensor::from_ints(kI8, shape, values);
    for (const DType type : {kU8, kI8}) {
      check_cpu([&](Model& m) {
        const Value x = m.input(type, {1, 4, 5, 2 * channels}, type == kU8 ? Range{254, 255} : Range{126, 127});
        m.output(m.add(op::Conv{sliding(1, 1), 2}, {x, m.literal(weights)}));
        const Value matrix = m.literal(Tensor::from_ints(kI8, {42, 9 * channels}, values));
        m.output(m.add(op::MatMul{true}, {m.input(type, {7, 9 * channels}), matrix}));
      });
    }
  }
}

TEST_P(CpuKernels, RequantiseWithAResidualAndPoolBytes) {
  check_cpu([](Model& m) {
    const Value x = m.input(kU8, {2, 9, 10, 72});
    Program p;
    const int sums = p.cast(p.binary(BinaryFn::kAdd, p.input(0, kI32), p.input(1, kI32)), kF32);
    const int scaled = p.binary(BinaryFn::kAdd, p.binary(BinaryFn::kMul, sums, p.input(2, kF32)), p.input(3, kF32));
    const int residual = p.binary(BinaryFn::kMul, p.cast(p.input(4, kU8), kF32), p.input(5, kF32));
    p.saturate(p.unary(UnaryFn::kRelu, p.binary(BinaryFn::kAdd, scaled, residual)), kU8);
    for (const std::int64_t groups : {1, 72}) {
      const Value y =
          m.add(op::Conv{sliding(1, 1), groups, 0, p},
                {x, m.weight(kI8, {72, 3, 3, 72 / groups}), m.weight(kI32, {72}), m.weight(kF32, {72}, {1e-4, 1e-3}),
                 m.weight(kF32, {72}), x, m.weight(kF32, {}, {0.3, 0.6})});
      m.output(y);
      m.output(m.add(op::Pool{PoolFn::kMax, {3, 3}, sliding(2, 1), {0, 0}}, {y}));
    }
  });
}

TEST_P(CpuKernels, RequantiseInEveryEncoding) {
  struct Encoding {
    DType type;
    bool has_zero, by_channel;
  };
  for (const auto& [type, has_zero, by_channel] : {Encoding{kU8, false, false}, Encoding{kI8, false, true},
                                                   Encoding{kU8, true, true}, Encoding{kI8, true, false}}) {
    const Ints factors = by_channel ? Ints{53} : Ints{};
    Program p;
    const int sums = p.cast(p.input(0, kI32), kF32);
    int x = p.binary(BinaryFn::kMul, sums, p.input(1, kF32));
    x = p.binary(BinaryFn::kAdd, x, p.input(2, kF32));
    if (has_zero || by_channel) {
      x = p.binary(BinaryFn::kMul, x, p.input(5, kF32));
      if (has_zero) x = p.binary(BinaryFn::kAdd, x, p.input(6, kF32));
      x = p.cast(p.saturate(x, type), kF32);
      if (has_zero) x = p.binary(BinaryFn::kSub, x, p.input(6, kF32));
      x = p.binary(BinaryFn::kMul, x, p.input(4, kF32));
    }
    int steps = p.cast(p.input(3, type), kF32);
    if (has_zero) steps = p.binary(BinaryFn::kSub, steps, p.input(6, kF32));
    x = p.binary(BinaryFn::kAdd, x, p.binary(BinaryFn::kMul, steps, p.input(4, kF32)));
    x = p.binary(BinaryFn::kMul, x, p.input(5, kF32));
    if (has_zero) x = p.unary(UnaryFn::kRound, x);
    if (has_zero) x = p.binary(BinaryFn::kAdd, x, p.input(6, kF32));
    p.saturate(x, type);
    check_cpu([&, type = type, has_zero = has_zero](Model& m) {
      const Value image = m.input(type, {1, 5, 7, 53});
      for (const std::int64_t groups : {1, 53}) {
        std::vector operands = {
            image, m.weight(kI8, {53, 3, 3, 53 / groups}), m.weight(kF32, factors, {1e-4, 1e-3}), m.weight(kF32, {53}),
            image, m.weight(kF32, factors, {0.3, 0.6}),    m.weight(kF32, factors, {1, 3})};
        if (has_zero) operands.push_back(scalar(m, kF32, 17));
        m.output(m.add(op::Conv{sliding(1, 1), groups, has_zero ? 17 : 0, p}, operands));
      }
    });
  }
}

/// Appends a round trip through bytes, with the scale, its inverse and the zero point as inputs from `first` on.
int through_bytes(Program& p, int x, DType type, int first) {
  const int steps = p.unary(UnaryFn::kRound, p.binary(BinaryFn::kMul, x, p.input(first + 1, kF32)));
  const int codes = p.saturate(p.binary(BinaryFn::kAdd, steps, p.input(first + 2, kF32)), type);
  const int centred = p.binary(BinaryFn::kSub, p.cast(codes, kF32), p.input(first + 2, kF32));
  return p.binary(BinaryFn::kMul, centred, p.input(first, kF32));
}

TEST_P(CpuKernels, AddABiasAndActivateBetweenRoundTrips) {
  for (const DType type : {kU8, kI8}) {
    Program p;
    const int sums = p.cast(p.input(0, kI32), kF32);
    int x = through_bytes(p, p.binary(BinaryFn::kMul, sums, p.input(1, kF32)), type, 3);
    x = through_bytes(p, p.binary(BinaryFn::kAdd, x, p.input(2, kF32)), type, 3);
    p.saturate(p.binary(BinaryFn::kMul, x, p.unary(UnaryFn::kAbs, x)), type);
    check_cpu([&](Model& m) {
      const Value image = m.input(type, {1, m.dynamic("height", {5, 1}), 7, 43});
      for (const std::int64_t groups : {1, 43}) {
        m.output(m.add(op::Conv{sliding(1, 1), groups, 17, p},
                       {image, m.weight(kI8, {43, 3, 3, 43 / groups}), m.weight(kF32, {43}, {1e-5, 1e-4}),
                        m.weight(kF32, {43}), scalar(m, kF32, 0.1), scalar(m, kF32, 10), scalar(m, kF32, 61)}));
      }
    });
  }
}

TEST_P(CpuKernels, BoundWhatBecomesBytesAtAnyScale) {
  const Tensor values =
      Tensor::from_doubles(kF32, {12, 1}, {-INFINITY, -3e38, -9, -1.3, -0.2, 0, 0.26, 2, 5.9, 7, 3e38, NAN});
  for (const DType type : {kU8, kI8}) {
    check_cpu([&](Model& m) {
      const Value x = m.input(values);
      for (const double low : {-1.25, 0.0, 3.0}) {
        Program p;
        const int sums = p.binary(BinaryFn::kAdd, p.input(0, kF32), p.input(2, kF32));
        const int above = p.binary(BinaryFn::kMax, sums, p.literal(kF32, low));
        const int bounded = p.binary(BinaryFn::kMin, above, p.literal(kF32, 6));
        p.saturate(p.binary(BinaryFn::kMul, bounded, p.input(1, kF32)), type);
        for (std::int64_t cols = 1; const double scale : {10.0, 100.0, -10.0, 0.0, 1e30, 0.4}) {
          m.output(m.add(op::MatMul{false, p},
                         {x, m.weight(kF32, {1, cols}), scalar(m, kF32, scale), m.weight(kF32, {cols})}));
          cols += 5 + cols;
        }
      }
    });
  }
}

TEST_P(CpuKernels, RequantiseByChannelWithScalesOfEitherSign) {
  for (const Range inverses : {Range{20, 90}, Range{-3, 90}}) {
    check_cpu([&](Model& m) {
      for (const DType type : {kU8, kI8, kF32}) {
        const bool floats = type == kF32;
        Program p;
        int x = floats ? p.input(0, kF32) : p.binary(BinaryFn::kMul, p.cast(p.input(0, kI32), kF32), p.input(3, kF32));
        x = p.unary(UnaryFn::kRelu, p.binary(BinaryFn::kAdd, x, p.input(1, kF32)));
        p.saturate(p.binary(BinaryFn::kMul, p.binary(BinaryFn::kMin, x, p.literal(kF32, 6)), p.input(2, kF32)), kU8);
        // Whole numbers keep a sum of floats exact.
        const Value codes = m.input(floats ? kI8 : type, {1, 3, 19, 43}, floats ? Range{-2, 2} : Range{});
        for (const std::int64_t groups : {1, 43}) {
          const Value filters = m.weight(kI8, {43, 3, 3, 43 / groups}, floats ? Range{-1, 1} : Range{});
          std::vector operands = {floats ? cast(m, codes, kF32) : codes, floats ? cast(m, filters, kF32) : filters,
                                  m.weight(kF32, {43}), m.weight(kF32, {43}, inverses)};
          if (!floats) operands.push_back(m.weight(kF32, {43}, {1e-5, 3e-4}));
          m.output(m.add(op::Conv{sliding(groups == 1 ? 2 : 1, 1), groups, 0, p}, operands));
        }
      }
    });
  }
}

TEST_P(CpuKernels, RunAChainFromBytesToBytesAsOneLayer) {
  for (const DType type : {kU8, kI8}) {
    const Engine engine = check_cpu([&](Model& m) {
      const Value codes = m.input(type, {m.dynamic("rows", {90, 1}), 77});
      const Value x = mul(m, sub(m, cast(m, codes, kF32), 31.0), m.weight(kF32, {}, {0.04, 0.05}));
      Value y = x;
      for (int i = 0; i < 5; ++i) {
        Program p;
        const int one = p.input(0, kF32), other = p.input(1, kF32);
        through_bytes(p, p.binary(BinaryFn::kSub, p.unary(UnaryFn::kAbs, one), other), type, 2);
        y = m.add(op::Map{p}, {y, x, m.weight(kF32, {}, {0.05, 0.1}), m.weight(kF32, {}, {9, 11}), scalar(m, kF32, i)});
      }
      Program p;
      p.saturate(p.input(0, kF32), type == kU8 ? kI8 : kU8);
      m.output(m.add(op::Map{p}, {mul(m, y, 9.0)}));
    });
    EXPECT_EQ(engine.layers().size(), 1U);
  }
}

TEST_P(CpuKernels, LookUpBytesInWindowsButNeverDivideByAnAbsentZero) {
  check_cpu([](Model& m) {
    const Value x = m.input(kU8, {3, 9, 100}, {1, 255}), part = narrow(m, narrow(m, x, 2, 5, 70), 1, 1, 7);
    m.output(concat(m, {mul(m, part, part), add(m, part, m.input(kU8, {}))}, 2));
    m.output(divide(m, 200.0, x));
  });
}

TEST_P(CpuKernels, PoolAnyNumberOfChannels) {
  for (const DType type : {kU8, kI8, kF32}) {
    check_cpu([&](Model& m) {
      for (const std::int64_t channels : {1, 2, 3, 6, 13, 21, 37, 70}) {
        const Value x = m.input(type, {2, 5, 11, channels});
        m.output(m.add(op::Pool{PoolFn::kMax, {3, 3}, sliding(2, 1), {0, 0}}, {x}));
        m.output(m.add(op::Pool{PoolFn::kMax, {2, 3}, sliding(1, 1, 2), {0, 0}}, {x}));
      }
    });
  }
}

TEST_P(CpuKernels, SumBytesDepthwiseWithAnyPadding) {
  for (const DType type : {kU8, kI8}) {
    check_cpu([&](Model& m) {
      const Value x = m.input(type, {1, 4, m.dynamic("w", {28, 37, 3}), 203});
      for (const std::int64_t size : {3, 4, 5, 7}) {
        const Value filters = m.weight(kI8, {203, size, size, 1});
        m.output(m.add(op::Conv{sliding(1, size / 2), 203, 101}, {x, filters}));
        m.output(m.add(op::Conv{sliding(2, size - 1), 203, size == 3 ? 0 : 7}, {x, filters}));
      }
    });
  }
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

TEST_P(CpuKernels, SumBytesExactlyByWinograd) {
  // Large tiles give back only 26 bits, which the sums of large weights of one sign overflow.
  struct Case {
    Range weights;
    const char* kernel;
  };
  const bool takes_small_tiles = !cpu::chosen_instruction_set().vnni;
  for (const auto& [range, kernel] : {Case{{-128, 127}, "conv_winograd4"}, Case{{-128, -127}, "conv_winograd2"}}) {
    for (const DType type : {kU8, kI8}) {
      const Engine engine = check_cpu([&, range = range](Model& m) {
        m.config.optimization_level = 1;
        const Range extreme = type == kU8 ? Range{254, 255} : Range{-128, -127};
        const Dim height = m.dynamic("h", {15, 2});
        const Value weights = m.weight(kI8, {48, 3, 3, 118}, range);
        m.output(m.add(op::Conv{sliding(1, 1), 1, type == kU8 ? 255 : -128},
                       {m.input(type, {1, height, 11, 118}), weights}));
        m.output(m.add(op::Conv{sliding(1, 1)}, {m.input(type, {1, 2, 3, 118}, extreme), weights}));
      });
      EXPECT_EQ(uses_kernel(engine, kernel), has_integer_winograd() && (range.high > 0 || takes_small_tiles)) << kernel;
    }
  }
}

TEST_P(CpuKernels, ReachTheLimitsOfWinogradsIntegers) {
  // The signs that the transforms weigh most, and weights whose sums come within 1% of what large tiles give back.
  constexpr std::int64_t kSide = 12, kChannels = 114, kCols = 32;
  Ints pixels, filters;
  for (std::int64_t i = 0; i < 2 * kSide * kSide * kChannels; ++i) {
    const std::int64_t x = i / kChannels % kSide, y = i / kChannels / kSide;
    pixels.push_back(y >= kSide || (x % 4 < 2) == (y % 4 < 2) ? 255 : 0);
  }
  for (std::int64_t i = 0; i < kCols * 9 * kChannels; ++i) filters.push_back(i / 9 / kChannels % 2 == 0 ? 127 : -127);
  const Engine engine = check_cpu([&](Model& m) {
    m.config.optimization_level = 1;
    m.output(m.add(op::Conv{sliding(1, 1)}, {m.input(Tensor::from_ints(kU8, {2, kSide, kSide, kChannels}, pixels)),
                                             m.literal(Tensor::from_ints(kI8, {kCols, 3, 3, kChannels}, filters))}));
  });
  EXPECT_EQ(uses_kernel(engine, "conv_winograd4"), has_integer_winograd());
}

TEST_P(CpuKernels, RequantiseAfterWinograd) {
  const Engine engine = check_cpu([](Model& m) {
    m.config.optimization_level = 1;
    const Value x = m.input(kU8, {2, 11, 11, 80});
    Program p;
    const int sums = p.cast(p.input(0, kI32), kF32), scaled = p.binary(BinaryFn::kMul, sums, p.input(1, kF32));
    const int residual = p.binary(BinaryFn::kMul, p.cast(p.input(2, kU8), kF32), p.input(3, kF32));
    const int total = p.binary(BinaryFn::kAdd, scaled, residual);
    Program with_tail = p;
    p.saturate(p.binary(BinaryFn::kMul, total, p.input(3, kF32)), kU8);
    with_tail.unary(UnaryFn::kAbs, total);
    for (const Program& epilogue : {p, with_tail}) {
      m.output(m.add(
          op::Conv{sliding(1, 1), 1, 3, epilogue},
          {x, m.weight(kI8, {80, 3, 3, 80}), m.weight(kF32, {80}, {1e-4, 1e-3}), x, m.weight(kF32, {}, {0.3, 0.6})}));
    }
  });
  EXPECT_EQ(uses_kernel(engine, "conv_winograd"), has_integer_winograd());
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

TEST_P(CpuKernels, WriteConcatenatedPartsInPlace) {
  const Engine engine = check_cpu([](Model& m) {
    m.config.optimization_level = 1;
    const Value x = m.input(kF32, {2, 12, 13, 32});
    m.output(concat(m,
                    {biased_conv(m, x, 5, 1, sliding(1, 0), Activation::kClamp),
                     biased_conv(m, x, 32, 3, sliding(1, 1), Activation::kSilu),
                     biased_conv(m, x, 32, 3, sliding(1, 1), Activation::kClamp, 32), unary(m, UnaryFn::kTanh, x)},
                    3));
  });
  EXPECT_FALSE(uses_kernel(engine, "copy"));
}

TEST_P(CpuKernels, GrowADenseBlockInOneBuffer) {
  for (const bool nested : {false, true}) {
    const Engine engine = check_cpu([&](Model& m) {
      m.config.optimization_level = 1;
      const Value image = m.input(kF32, {m.dynamic("n", {2, 1}), m.dynamic("h", {13, 1}), 9, 37});
      std::vector parts = {m.add(op::Pool{PoolFn::kMax, {3, 3}, sliding(1, 1), {0, 0}}, {image})};
      Value all = parts[0];
      for (const std::int64_t width : {200, 19, 200}) {
        const Value scaled = mul(m, all, m.weight(kF32, {all.dim(3).value()}, {-0.3, 0.3}));
        const Value middle =
            biased_conv(m, unary(m, UnaryFn::kRelu, scaled), width, 1, sliding(1, 0), Activation::kClamp);
        parts.push_back(biased_conv(m, middle, 64, 3, sliding(1, 1), Activation::kClamp));
        all = nested ? concat(m, {all, parts.back()}, 3) : concat(m, parts, 3);
      }
      m.output(all);
      m.tolerance = 1e-4;
    });
    EXPECT_EQ(engine.layers().size(), 7U);
  }
}

TEST_P(CpuKernels, CopyThePartsThatCannotMoveIntoAConcat) {
  check_cpu([](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("n", {2, 1}), 5, 5, 20});
    const auto part = [&] { return biased_conv(m, x, 20, 1, sliding(1, 0), Activation::kSilu); };
    const Value twice = part(), turned = part(), summed = part(), shown = part(), sliced = part(), shared = part();
    m.output(concat(m, {twice, x, twice, turned, summed, shown, sliced, shared}, 3));
    m.output(unary(m, UnaryFn::kTanh, transpose(m, turned, {0, 2, 1, 3})));
    m.output(softmax(m, summed, 3));
    m.output(shown);
    m.output(biased_conv(m, split(m, sliced, 3, {3, 17})[1], 17, 3, sliding(1, 1), Activation::kClamp, 17));
    for (const int axis : {0, 1}) {
      const Value other = part();
      m.output(concat(m, {shared, other}, axis));
      m.output(biased_conv(m, other, 7, 3, sliding(2, 1), Activation::kClamp));
    }
  });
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

TEST_P(CpuKernels, SampleGridsAndBoxes) {
  check_cpu([](Model& m) {
    const Value x = m.input(kF32, {2, 19, 13, 83});
    m.output(m.add(op::GridSample{Interpolation::kCubic}, {x, m.input(kF32, {2, 9, 11, 2}, {-1.2, 1.2})}));
    const Value boxes = m.input(kF32, {31, 4}, {-9, 40}), images = m.input(kI64, {31}, {0, 1});
    m.output(m.add(op::RoiAlign{PoolFn::kAverage, 3, 5, 0, 0.5, true}, {x, boxes, images}));
    m.output(m.add(op::RoiAlign{PoolFn::kAverage, 2, 1, 3, 1, false}, {x, boxes, images}));
  });
}

TEST_P(CpuKernels, AttendOverAMergedProjection) {
  check_cpu([](Model& m) {
    const Dim length = m.dynamic("length", {70, 1, 33});
    const std::vector<Value> parts = split(m, m.input(kF32, {2, length, 8, 24}), 2, {4, 2, 2});
    m.output(m.add(op::Attention{0.3}, {parts[0], parts[1], parts[2], m.input(kF32, {2, 1, 1, length})}));
    m.output(m.add(op::Attention{0.3, true}, parts));
  });
}

TEST_P(CpuKernels, MapReduceAndMoveLargeTensors) {
  check_cpu([](Model& m) {
    const Value x = m.input(kF32, {2, 35, 21, 70}, {-9, 9});
    for (const UnaryFn fn : {UnaryFn::kExp, UnaryFn::kErf, UnaryFn::kTanh, UnaryFn::kGelu, UnaryFn::kSoftplus}) {
      m.output(unary(m, fn, transpose(m, x, {0, 3, 1, 2})));
    }
    m.output(transpose(m, x, {3, 1, 0, 2}));
    m.output(mul(m, x, m.input(kF32, {2, 1, 21, 1})));
    m.output(reduce(m, ReduceFn::kMean, x, {1, 2}, true));
    m.output(reduce(m, ReduceFn::kMax, x, {0, 2, 3}, true));
    m.output(softmax(m, x, 1));
    m.output(m.add(op::Norm{{1, 2, 4}},
                   {reshape(m, x, {2, 35, 21, 7, 10}), m.weight(kF32, {7, 10}), m.weight(kF32, {7, 10})}));
    m.output(m.add(op::Resize{{2, 50, 42, 70}, {0, 0, 0, 0}, Interpolation::kLinear}, {x}));
    m.output(m.add(op::ConvTranspose{sliding(2, 1), 1, activated(Activation::kSilu)},
                   {x, m.weight(kF32, {5, 4, 4, 70}), m.weight(kF32, {5})}));
  });
}

}  // namespace
}  // namespace kiln::harness
