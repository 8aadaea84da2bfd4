// What the program around the library may have done to its process.
#include <sys/resource.h>

#include <locale>

#include "harness/harness.hpp"

namespace kiln::harness {
namespace {

TEST(HostProcess, MemoryThatRunsOutIsAnErrorWithItsSize) {
#ifdef KILN_SANITIZED
  GTEST_SKIP() << "a sanitizer ends the process when an allocation fails";
#endif
  const auto message_of = [](const std::function<void()>& work) -> std::string {
    try {
      work();
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  };
  // The cap is far above what any driver reserves, and the 8 TiB are never touched.
  constexpr std::int64_t kElements = std::int64_t{1} << 40;
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_AS, &before), 0);
  const rlimit capped{std::min<rlim_t>(before.rlim_cur, 4 * kElements), before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &capped), 0);
  const std::string of_a_tensor = message_of([&] { Tensor(kF64, {kElements}).data(); });
  const std::string of_a_vector = message_of([&] { Tensor(kU8, {kElements}, nullptr).to_doubles(); });
  setrlimit(RLIMIT_AS, &before);
  EXPECT_EQ(of_a_tensor, "out of host memory: 8.0 TiB more is needed");
  EXPECT_EQ(of_a_vector, of_a_tensor);
}

TEST(HostProcess, AGlobalLocaleWithDecimalCommasChangesNothing) {
  struct Commas : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };
  const auto everything = [] {
    const Engine engine = build_on("cpu", [](Model& m) {
      m.output(mul(m, matmul(m, m.input(kF32, {m.dynamic("n", {1500}), 8}), m.weight(kF32, {8, 8})), 1234.5));
    });
    const Config config = Config::from_json(R"({"tolerance": 0.25, "preprocess": "mean=0.5", "max_batch_size": 2000})");
    return std::pair(engine.summary() + config.to_json(), engine.serialize());
  };
  const auto expected = everything();
  const std::locale before = std::locale::global(std::locale(std::locale::classic(), new Commas));
  const auto actual = everything();
  std::locale::global(before);
  EXPECT_EQ(actual, expected);
}

}  // namespace
}  // namespace kiln::harness
