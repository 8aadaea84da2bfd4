// Kernels of bytes, at sizes that reach their blocking and threading.
#include <cmath>

#include "backends/cpu/kernels_fixture.hpp"
#include "backends/op_suite.hpp"

namespace kiln::harness {
namespace {

/// AMX and Arm's dot products multiply directly in less time than the transforms take.
bool has_integer_winograd() { return !cpu::chosen_instruction_set().amx && !cpu::chosen_instruction_set().sdot; }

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

}  // namespace
}  // namespace kiln::harness
