// The op suite on every instruction set, and the kernels other than products at large sizes.
#include "backends/cpu/kernels_fixture.hpp"
#include "backends/op_suite.hpp"

namespace kiln::harness {
namespace {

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
