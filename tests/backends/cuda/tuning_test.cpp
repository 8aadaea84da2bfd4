// What the tuner decides without a GPU: which routes are lowered, and which answers it accepts.
#include <cmath>

#include "backends/cuda/ops/lower.hpp"
#include "backends/cuda/tune/oracle.hpp"
#include "backends/cuda/tune/rivals.hpp"
#include "harness/harness.hpp"

namespace kiln::cuda {
namespace {

using namespace harness;

Bindings with_batch(std::int64_t size) {
  Bindings symbols;
  symbols.set("n", size);
  return symbols;
}

class GpuRoutes : public testing::Test {
 protected:
  /// One route takes `n`, and the other always `level`.
  std::vector<Step> lower(double level) {
    const Lowering lowering{graph_, shapes_, [](Value) { return true; }, [](const Tensor&) {}};
    const Region region(graph_.outputs()[0].value.node());
    const RegionJob job{region, lowering, library_};
    const auto step = [&] { return std::vector{lower_elementwise(elementwise_work(region.root())[0], job)}; };
    const auto batch = [&](const Bindings& symbols) { return region.root().output().dim(0).evaluate(symbols) * 1.0; };
    return lower_rivals(job, {{"rising", batch, step}, {"level", [=](const Bindings&) { return level; }, step}},
                        ChoiceCache(library_));
  }

  static Graph one_layer() {
    Model m;
    m.output(unary(m, UnaryFn::kRelu, m.input(kF32, {m.dynamic("n", {1, 100})})));
    return std::move(m).finish();
  }

 private:
  Graph graph_ = one_layer();
  std::vector<Bindings> shapes_ = {with_batch(1), with_batch(100)};
  KernelCache cache_;
  Library library_{std::nullopt, {"H100", 90, 132, 232448, 233472}, {{}, {}, &cache_}};
};

TEST_F(GpuRoutes, WinnersAtDifferentShapesTakeTurns) {
  const std::vector<Step> steps = lower(20);
  ASSERT_EQ(steps.size(), 2);
  for (const std::int64_t batch : {1, 9, 30, 100, 5000}) {
    EXPECT_EQ(steps[0].kernel->is_idle(with_batch(batch)), batch > 9);
    EXPECT_EQ(steps[1].kernel->is_idle(with_batch(batch)), batch <= 9);
  }
}

TEST_F(GpuRoutes, ALoserIsLeftOutAndTheCacheOverridesEstimates) {
  EXPECT_EQ(lower(1000).size(), 1);
  const std::vector<Step> steps = lower(20);
  ASSERT_EQ(steps.size(), 1);
  EXPECT_FALSE(steps[0].kernel->is_idle(with_batch(100)));
}

/// Whether the tuner accepts `got` for the only element of `define`'s result, when every input is `input`.
bool accepts(double got, double input, const std::function<Value(Model&)>& define) {
  Model m;
  const Value result = define(m);
  const auto inputs = [&](Value value, const Ints& offsets) -> std::optional<Tensor> {
    if (value.constant()) return reference::take(*value.constant(), offsets);
    if (!value.as<op::Input>()) return std::nullopt;
    return Tensor::from_doubles(value.dtype(), {std::ssize(offsets)}, {input});
  };
  const Bindings symbols;
  const Oracle oracle({{&result.node()}}, inputs, symbols, {});
  const double wanted = oracle.expected(whole(result), {0}).value().at(0);
  return oracle.are_close(got, wanted, std::abs(wanted), result.dtype()) ||
         oracle.is_within_reach(got, whole(result), 0, std::abs(wanted));
}

TEST(GpuOracle, LimitsFollowTheType) {
  const auto sum_in = [](DType dtype) {
    return [=](Model& m) { return reduce(m, ReduceFn::kSum, m.input(dtype, {1024}), {0}, true); };
  };
  EXPECT_TRUE(accepts(1024.1, 1, sum_in(kF32)));
  EXPECT_FALSE(accepts(1025, 1, sum_in(kF32)));
  EXPECT_TRUE(accepts(1028, 1, sum_in(kF16)));
  EXPECT_FALSE(accepts(1040, 1, sum_in(kF16)));
  EXPECT_TRUE(accepts(1040, 1, sum_in(kBF16)));
  EXPECT_FALSE(accepts(1025, 1, sum_in(kI32)));
  EXPECT_FALSE(accepts(NAN, 1, sum_in(kF16)));
}

TEST(GpuOracle, OnlyAnElementBesideAStepMayFallOnItsOtherSide) {
  const auto floor = [](Model& m) { return unary(m, UnaryFn::kFloor, m.input(kF32, {1})); };
  EXPECT_TRUE(accepts(2, 3.000001, floor));
  EXPECT_FALSE(accepts(2, 3.01, floor));
}

}  // namespace
}  // namespace kiln::cuda
