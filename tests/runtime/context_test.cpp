#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "harness/harness.hpp"

namespace {
// Replacing operator new is the only way to see every allocation, and it needs a global.
std::atomic<long> allocation_count;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)
}  // namespace

#ifndef KILN_SANITIZED
void* operator new(std::size_t bytes) {
  ++allocation_count;
  if (void* memory = std::malloc(bytes + 1)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
#endif

namespace kiln::harness {
namespace {

void chain_of_products(Model& m, int length) {
  Value x = m.input(kF32, {m.dynamic("a_batch_with_a_long_name", {64, 1}), 32});
  for (int i = 0; i < length; ++i) x = softmax(m, matmul(m, x, m.weight(kF32, {32, 32})), 1);
  m.output(x);
}

class Allocations : public ::testing::TestWithParam<std::string> {};

TEST_P(Allocations, NoneAtAShapeSeenBefore) {
  SKIP_WITHOUT(GetParam());
  const Engine engine = build_on(GetParam(), [](Model& m) { chain_of_products(m, 3); });
  const Tensor x = engine.to_device(random_tensor(kF32, {64, 32}));
  const Tensor y = engine.to_device(Tensor::zeros(kF32, {64, 32}));
  Context context = engine.context();
  context.bind("y0", y.view());
  const auto allocations_at = [&](std::int64_t batch) {
    context.bind("x0", {x.data(), kF32, {batch, 32}, {}, x.memory()});
    const long before = allocation_count;
    context.enqueue();
    return allocation_count - before;
  };
  for (const std::int64_t batch : {64, 64, 5, 5}) allocations_at(batch);
  for (const std::int64_t batch : {64, 5, 5, 64}) EXPECT_EQ(allocations_at(batch), 0) << batch;
  context.synchronize();
}

// A GPU allocates a little to point a warmed graph at the caller's buffers.
TEST(Warmup, KeepsEveryShapeOnTheCpu) {
  const Engine engine = build_on("cpu", [](Model& m) { chain_of_products(m, 3); });
  const Tensor x = random_tensor(kF32, {64, 32}), y = Tensor::zeros(kF32, {64, 32});
  Context context = engine.context();
  context.bind("x0", x.view());
  context.bind("y0", y.view());
  context.enqueue();
  for (std::int64_t batch = 1; batch <= 40; ++batch) context.warmup({{"x0", {batch, 32}}});
  for (std::int64_t batch = 1; batch <= 40; ++batch) {
    context.bind("x0", {x.data(), kF32, {batch, 32}, {}, x.memory()});
    const long before = allocation_count;
    context.enqueue();
    EXPECT_EQ(allocation_count - before, 0) << batch;
  }
}

INSTANTIATE_TEST_SUITE_P(Context, Allocations, ::testing::Values("cpu", "cuda"));

TEST(Arena, HoldsOnlyWhatIsAliveAtOnce) {
  const Engine engine = build_on("cpu", [](Model& m) { chain_of_products(m, 20); });
  EXPECT_EQ(engine.memory_use().activations, sizeof(float) * 2 * 64 * 32);
}

}  // namespace
}  // namespace kiln::harness
