// The kernels of src/backends/cuda/ops, on a GPU.
#include <algorithm>
#include <limits>

#include "backends/cuda/layer_cases.hpp"

namespace kiln::harness {
namespace {

class GpuLayerTest : public ::testing::Test {
 public:
  GpuLayerTest(Define define, int level) : define_(std::move(define)), level_(level) {}

  void TestBody() override {
    SKIP_WITHOUT("cuda");
    const AlwaysFusing fusing;
    check("cuda", [&](Model& m) {
      define_(m);
      m.config.optimization_level = level_;
    });
  }

 private:
  Define define_;
  int level_;
};

// Level 0 checks each kernel's first variant against the oracle, and at level 5 the build checks all others against it.
const bool kGpuLayerTestsRegistered = [] {
  const OpCases cases = gpu_layer_cases();
  for (const int level : {0, 5}) {
    for (const OpCases::Case& each : cases.all()) {
      ::testing::RegisterTest(
          level == 0 ? "GpuLayers/first" : "GpuLayers/all", each.name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
          [level, define = each.define]() -> GpuLayerTest* { return new GpuLayerTest(define, level); });
    }
  }
  return true;
}();

TEST(GpuLayers, IndicesOutOfRangeAreAnErrorThatLeavesTheEngineWorking) {
  SKIP_WITHOUT("cuda");
  const Engine engine = build_on("cuda", [](Model& m) {
    const Value data = m.input(kI32, {3}), indices = m.input(kI64, {6}), updates = m.input(kI32, {6});
    const Value tuples = reshape(m, indices, {6, 1});
    m.output(gather(m, data, indices, 0));
    m.output(m.add(op::GatherElements{}, {data, indices}));
    m.output(m.add(op::GatherND{}, {data, tuples}));
    m.output(m.add(op::ScatterElements{}, {data, indices, updates}));
    m.output(m.add(op::ScatterND{ScatterFn::kAdd}, {data, tuples, updates}));
  });
  const Tensor data = Tensor::from_ints(kI32, {3}, {7, 8, 9}),
               updates = Tensor::from_ints(kI32, {6}, {1, 2, 3, 4, 5, 6});
  const Tensor indices =
      Tensor::from_ints(kI64, {6}, {3, -4, std::int64_t{1} << 32, std::numeric_limits<std::int64_t>::min(), -1, 1});
  EXPECT_THROW(engine.run(std::vector{data.view(), indices.view(), updates.view()}), ValueError);

  const Tensor valid = Tensor::from_ints(kI64, {6}, {0, -3, 1, 2, -1, 1});
  const std::vector<Tensor> results = engine.run(std::vector{data.view(), valid.view(), updates.view()}).tensors;
  for (const std::size_t i : {0, 1, 2}) EXPECT_EQ(results[i].to_ints(), (Ints{7, 7, 8, 9, 9, 8}));
  EXPECT_EQ(results[3].to_ints(), (Ints{2, 6, 5}));
  EXPECT_EQ(results[4].to_ints(), (Ints{10, 17, 18}));
}

TEST(GpuLayers, IntegerDivisionNeverTraps) {
  SKIP_WITHOUT("cuda");
  check("cuda", [](Model& m) {
    for (const DType type : {kI32, kI64}) {
      const std::int64_t least = type == kI32 ? -(std::int64_t{1} << 31) : std::numeric_limits<std::int64_t>::min();
      const Value a = m.input(Tensor::from_ints(type, {4}, {5, 0, least, least}));
      const Value b = m.input(Tensor::from_ints(type, {4}, {-3, -1, -1, 1}));
      for (const BinaryFn fn : {BinaryFn::kDiv, BinaryFn::kMod, BinaryFn::kRem}) m.output(binary(m, fn, a, b));
    }
  });
}

}  // namespace
}  // namespace kiln::harness
