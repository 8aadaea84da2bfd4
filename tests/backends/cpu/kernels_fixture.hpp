// Runs a test on every instruction set that this processor has.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "backends/cpu/machine.hpp"
#include "harness/harness.hpp"

namespace kiln::harness {

inline Window sliding(std::int64_t stride, std::int64_t pad, std::int64_t dilation = 1) {
  return {{stride, stride}, {dilation, dilation}, {pad, pad}, {pad, pad}};
}

enum class Activation { kClamp, kSilu };

/// activation(sums + each further operand)
inline Program activated(Activation activation, int addends = 1) {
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

inline Value biased_conv(Model& m, Value x, std::int64_t outputs, std::int64_t size, const Window& window,
                         Activation activation, std::int64_t groups = 1) {
  const Value filters = m.weight(kF32, {outputs, size, size, x.dim(3).value() / groups}, {-0.3, 0.3});
  return m.add(op::Conv{window, groups, 0, activated(activation)}, {x, filters, m.weight(kF32, {outputs})});
}

inline bool uses_kernel(const Engine& engine, std::string_view prefix) {
  const std::vector<Layer> layers = engine.layers();
  return std::any_of(layers.begin(), layers.end(),
                     [&](const Layer& layer) { return layer.kernel.starts_with(prefix); });
}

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

}  // namespace kiln::harness
