// Checks a graph on a device against the unoptimised reference back end.
//
//   TEST(Example, Relu) {
//     SKIP_WITHOUT("cuda");
//     check("cuda", [](Model& m) {
//       const Dim n = m.dynamic("n", {3, 1, 0});
//       m.output(unary(m, UnaryFn::kRelu, m.input(kF32, {n, 7})));
//     });
//   }
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/compose.hpp"
#include "kiln/engine.hpp"
#include "kiln/error.hpp"

/// Skips the test, saying why, if the device is missing.
#define SKIP_WITHOUT(device) \
  if (const auto why_missing = ::kiln::harness::missing_device(device)) GTEST_SKIP() << *why_missing

namespace kiln::harness {

constexpr DType kF64 = DType::kFloat64, kF32 = DType::kFloat32, kF16 = DType::kFloat16, kBF16 = DType::kBFloat16;
constexpr DType kI64 = DType::kInt64, kI32 = DType::kInt32, kI8 = DType::kInt8, kU8 = DType::kUInt8;
constexpr DType kBool = DType::kBool;

/// Where random elements lie, both ends included. The default is [-1, 1] for floats and [-128, 255] for integers;
/// either is narrowed to what the type holds.
struct Range {
  double low = 0, high = -1;
};

/// The same elements for the same seed, on every machine.
Tensor random_tensor(DType dtype, const Ints& shape, Range range = {}, std::uint64_t seed = 0);

/// A Builder that also knows what to feed its graph.
class Model : public Builder {
 public:
  Model();

  /// A dynamic size that takes each of `values` in turn, one a run. The engine is tuned for the first.
  Dim dynamic(const std::string& name, const Ints& values);
  /// An input that is fed random elements, or exactly `data`.
  Value input(DType dtype, const Shape& shape, Range range = {});
  Value input(const Tensor& data);
  /// A weight with random elements.
  Value weight(DType dtype, const Ints& shape, Range range = {});
  void output(Value value);
  using Builder::input, Builder::output, Builder::weight;

  /// The inputs of each run.
  std::vector<std::vector<Tensor>> feeds() const;

  /// For the engine under test. It starts with no timing and no timing cache; the oracle takes none of it.
  Config config;
  /// As `expect_close` takes them.
  std::optional<double> tolerance;
  std::int64_t integer_slack = 0;

 private:
  struct Feed {
    TensorType type;
    Range range;
    std::optional<Tensor> data;
  };
  std::vector<Feed> feeds_;
  std::vector<std::pair<std::string, Ints>> sizes_;
  int weight_count_ = 0, output_count_ = 0;
};

/// Builds a model. It is called more than once, and must do the same each time.
using Define = std::function<void(Model&)>;

/// Why `device` cannot be used here, or nothing if it can.
std::optional<std::string> missing_device(const std::string& device);

Engine build_on(const std::string& device, const Define& define);
/// On the reference back end, with no pass.
Engine build_oracle(const Define& define);
Engine save_and_load(const Engine& engine);
std::vector<Tensor> run_engine(const Engine& engine, const std::vector<Tensor>& inputs);
double finite_root_mean_square(const std::vector<double>& values);

/// Expects the oracle's answers from every run: through `Engine::run`, then through a Context into poisoned buffers,
/// twice, with nothing written past a result. After a save and a load it expects the same bits. Returns the engine, so
/// that a test can look at its layers.
Engine check(const std::string& device, const Define& define);

/// Expects one type and shape, NaN and infinities in the same places, integers within `integer_slack`, and each float
/// within `tolerance` times the sum of its expected magnitude and the expected root mean square. The default tolerance
/// is 1e-12 for float64, 2e-5 for float32, 2e-3 for float16, 1.6e-2 for bfloat16, and none for narrower floats.
void expect_close(const Tensor& actual, const Tensor& expected, std::optional<double> tolerance = {},
                  std::int64_t integer_slack = 0);

}  // namespace kiln::harness
