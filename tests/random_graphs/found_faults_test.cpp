// Faults in lower precisions that random graphs have found.
#include "harness/harness.hpp"

namespace kiln::harness {
namespace {

/// Calibrates on the very inputs that the model is then run on.
void expect_close_in_int8(const Define& define) {
  Model model;
  define(model);
  const std::vector<Tensor> feed = model.feeds()[0];
  const Engine engine = build_on("reference", [&](Model& m) {
    define(m);
    m.config.precision = Precision::kInt8;
    m.config.calibrator = "minmax";
    m.config.calibration = Dataset::from_batches({{{"", feed[0]}}});
  });
  expect_close(run_engine(engine, feed)[0], run_engine(build_oracle(define), feed)[0], 0.05);
}

TEST(FoundFaults, CalibrationKeepsATimeAxisWhole) {
  expect_close_in_int8([](Model& m) {
    const Value steps = m.input(kF32, {m.dynamic("time", {40, 1}), 2, 16}, {0, 1});
    m.output(matmul(m, m.add(op::Cumulate{}, {steps}), m.weight(kF32, {16, 16})));
  });
}

TEST(FoundFaults, CalibrationTakesATensorThatIsAlwaysEmpty) {
  expect_close_in_int8(
      [](Model& m) { m.output(matmul(m, narrow(m, m.input(kF32, {3, 2, 17}), 1, 0, 0), m.weight(kF32, {17, 16}))); });
}

}  // namespace
}  // namespace kiln::harness
