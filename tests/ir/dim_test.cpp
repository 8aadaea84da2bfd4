#include "ir/dim.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "kiln/error.hpp"

namespace kiln {
namespace {

TEST(Dim, EqualSizesAreWrittenAlike) {
  const Dim h = Dim::symbol("h"), w = Dim::symbol("w");
  EXPECT_EQ((h + 1) * (w + 2), w * h + 2 * h + w + 2);
  EXPECT_EQ(floor_div(h + 2 - 3, 2) + 1, floor_div(h + 1, 2));
  EXPECT_EQ(floor_div(floor_div(h, 2), 4), floor_div(h, 8));
  EXPECT_EQ(floor_div((h + 1) * w * 12, (h + 1) * 3), 4 * w);
  EXPECT_EQ(min(min(h, 512), h), min(512, h));
  EXPECT_EQ(broadcast(broadcast(h, w), h), broadcast(w, h));
  EXPECT_EQ(mod(6 * h + 4, 3), 1);
  EXPECT_NE(floor_div(h, 2) * 2, h);
  EXPECT_EQ(to_string(floor_div(h + 1, 2) * w - 3), "w*floor((h + 1)/2) - 3");
}

TEST(Dim, RangesDecideExtremes) {
  const Dim length = Dim::symbol("length", 1, 256);
  EXPECT_EQ(min(length, 512), length);
  EXPECT_EQ(max(length - 1, 0), length - 1);
  EXPECT_TRUE(provably_less_equal(floor_div(length, 2) * 2, length));
  EXPECT_FALSE(provably_less_equal(length, 255));
}

TEST(Dim, OverflowIsRefused) {
  Bindings symbols;
  symbols.set("n", std::int64_t{1} << 40);
  const Dim n = Dim::symbol("n");
  EXPECT_THROW((n * n).evaluate(symbols), ValueError);
}

TEST(Dim, SimplificationKeepsEveryValue) {
  std::uint64_t state = 1;
  const auto random = [&](std::int64_t count) {
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return static_cast<std::int64_t>(state >> 33) % count;
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const std::int64_t x = random(12), y = 1 + random(6);
    Bindings symbols;
    symbols.set("x", x);
    symbols.set("y", y);
    using Pair = std::pair<Dim, std::int64_t>;
    const std::function<Pair(int)> make = [&](int depth) -> Pair {
      const std::int64_t choice = random(depth == 0 ? 3 : 10), constant = random(11) - 3;
      if (choice == 0) return {Dim::symbol("x"), x};
      if (choice == 1) return {Dim::symbol("y", 1, 6), y};
      if (choice == 2) return {constant, constant};
      const auto [a, u] = make(depth - 1);
      const auto [b, v] = make(depth - 1);
      if (choice == 3) return {a + b, u + v};
      if (choice == 4) return {a - b, u - v};
      if (choice == 5) return {a * b, u * v};
      if (choice == 6) return {min(a, b), std::min(u, v)};
      if (choice == 7 || v == 0) return {max(a, b), std::max(u, v)};
      return {floor_div(a, b), static_cast<std::int64_t>(std::floor(static_cast<double>(u) / static_cast<double>(v)))};
    };
    const auto [dim, expected] = make(4);
    ASSERT_EQ(dim.evaluate(symbols), expected) << to_string(dim) << " at x=" << x << " y=" << y;
    ASSERT_LE(dim.min(), expected) << to_string(dim);
    ASSERT_GE(dim.max(), expected) << to_string(dim);
  }
}

}  // namespace
}  // namespace kiln
