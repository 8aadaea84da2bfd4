#include "backends/reference/random.hpp"

#include "harness/harness.hpp"

namespace kiln::harness {
namespace {

// The known answers that come with Random123.
TEST(Random, PhiloxGivesItsPublishedAnswers) {
  using Words = std::array<std::uint64_t, 2>;
  EXPECT_EQ(reference::philox(0, {0, 0}), (Words{0xe169c58d6627e8d5, 0x9b00dbd8bc57ac4c}));
  EXPECT_EQ(reference::philox(0x299f31d0a4093822, {0x85a308d3243f6a88, 0x0370734413198a2e}),
            (Words{0x94fdccebd16cfe09, 0x24126ea15001e420}));
}

void expect_the_references_numbers(const std::string& device) {
  const Define define = [](Model& m) {
    m.config.seed = 5;
    const Dim count = m.dynamic("count", {10001});
    m.output(m.input(kF32, {count}));
    for (const DType dtype : {kF32, kF64}) {
      for (const Distribution distribution : {Distribution::kUniform, Distribution::kNormal}) {
        m.output(m.add(op::Random{distribution, {dtype, {count}}}, {m.add(op::RandomState{m.fresh_number()})}));
      }
    }
  };
  const Engine engine = save_and_load(build_on(device, define)), oracle = build_on("reference", define);
  for (int run = 0; run < 4; ++run) {
    const std::vector<Tensor> feed{Tensor::zeros(kF32, {10001})};
    const std::vector<Tensor> actual = run_engine(engine, feed), expected = run_engine(oracle, feed);
    for (std::size_t i = 1; i < expected.size(); ++i) expect_close(actual[i], expected[i]);
  }
}

TEST(Random, TheCpuDrawsTheReferencesNumbers) { expect_the_references_numbers("cpu"); }

TEST(Random, TheGpuDrawsTheReferencesNumbers) {
  SKIP_WITHOUT("cuda");
  expect_the_references_numbers("cuda");
}

}  // namespace
}  // namespace kiln::harness
