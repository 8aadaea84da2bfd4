// Faults in lower precisions that random graphs have found.
#include <algorithm>

#include "harness/harness.hpp"

namespace kiln::harness {
namespace {

/// Calibrates on the very inputs that the model is then run on.
Engine expect_close_in_8_bits(const Define& define, Precision precision = Precision::kInt8) {
  Model model;
  define(model);
  const std::vector<Tensor> feed = model.feeds()[0];
  Engine engine = build_on("reference", [&](Model& m) {
    define(m);
    m.config.precision = precision;
    m.config.calibrator = "minmax";
    m.config.calibration = Dataset::from_batches({{{"", feed[0]}}});
  });
  expect_close(run_engine(engine, feed)[0], run_engine(build_oracle(define), feed)[0], 0.05);
  return engine;
}

TEST(FoundFaults, CalibrationKeepsATimeAxisWhole) {
  expect_close_in_8_bits([](Model& m) {
    const Value steps = m.input(kF32, {m.dynamic("time", {40, 1}), 2, 16}, {0, 1});
    m.output(matmul(m, m.add(op::Cumulate{}, {steps}), m.weight(kF32, {16, 16})));
  });
}

TEST(FoundFaults, CalibrationTakesATensorThatIsAlwaysEmpty) {
  expect_close_in_8_bits(
      [](Model& m) { m.output(matmul(m, narrow(m, m.input(kF32, {3, 2, 17}), 1, 0, 0), m.weight(kF32, {17, 16}))); });
}

TEST(FoundFaults, UnscaledFp8SumsAreNotRoundedTo16Bits) {
  const Define define = [](Model& m) {
    m.config.disable_passes = {"epilogue_fusion"};
    m.output(matmul(m, m.input(kF32, {40, 64}, {0.5, 1}), m.weight(kF32, {64, 16}, {0.5, 1})));
  };
  const Engine engine = expect_close_in_8_bits(define, Precision::kFp8);
  EXPECT_TRUE(std::ranges::any_of(engine.layers(), [](const Layer& layer) {
    return layer.precision.starts_with("fp8");
  })) << engine.summary();
}

}  // namespace
}  // namespace kiln::harness
