#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "api/build.hpp"
#include "harness/harness.hpp"
#include "passes/passes.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

/// NaN in every IEEE type, and no valid bool.
constexpr std::uint8_t kPoison = 0xff;
constexpr std::int64_t kGuardElements = 64;

double default_tolerance(DType dtype) {
  return dtype == kF64 ? 1e-12 : dtype == kF32 ? 2e-5 : dtype == kF16 ? 2e-3 : dtype == kBF16 ? 1.6e-2 : 0;
}

/// Expects a run into poisoned buffers to write `wanted`, bit for bit, and nothing more.
void expect_same_from_context(const Engine& engine, Context& context, const std::vector<Tensor>& inputs,
                              const std::vector<Tensor>& wanted) {
  std::vector<Tensor> bound_inputs, buffers;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    context.bind(engine.inputs()[i].name, bound_inputs.emplace_back(engine.to_device(inputs[i])).view());
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Tensor poisoned(wanted[i].dtype(), {wanted[i].size() + kGuardElements});
    std::memset(poisoned.data(), kPoison, poisoned.bytes());
    context.bind(engine.outputs()[i].name, buffers.emplace_back(engine.to_device(poisoned)).view());
  }
  // A second run shows a kernel that depends on what its buffers held, and is the one that a GPU replays.
  context.enqueue();
  context.enqueue();
  context.synchronize();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    SCOPED_TRACE(format("output {}, through a Context", i));
    EXPECT_EQ(to_string(context.output_shape(engine.outputs()[i].name)), to_string(wanted[i].shape()));
    const Tensor written = engine.to_host(buffers[i]);
    const std::uint8_t *begin = written.as<std::uint8_t>(), *end = begin + wanted[i].bytes();
    EXPECT_TRUE(std::equal(begin, end, wanted[i].as<std::uint8_t>())) << "the bits differ from those of Engine::run";
    EXPECT_TRUE(std::all_of(end, begin + written.bytes(), [](auto byte) { return byte == kPoison; }))
        << "something was written past the result";
  }
}

}  // namespace

double finite_root_mean_square(const std::vector<double>& values) {
  long double squares = 0;
  for (const long double value : values) squares += std::isfinite(value) ? value * value : 0;
  return static_cast<double>(std::sqrt(squares / std::max<std::size_t>(values.size(), 1)));
}

Engine build_oracle(const Define& define) {
  Model model;
  define(model);
  Config config;
  config.device = "reference";
  config.dims = model.config.dims;
  for (const Pass& pass : all_passes()) config.disable_passes.emplace_back(pass.name);
  return build(std::move(model).finish(), config);
}

Engine save_and_load(const Engine& engine) {
  const std::string path = format("{}harness-{}.kiln", ::testing::TempDir(), getpid());
  engine.save(path);
  Config config;
  config.threads = engine.config().threads;
  Engine loaded = load(path, config);
  unlink(path.c_str());
  return loaded;
}

std::vector<Tensor> run_engine(const Engine& engine, const std::vector<Tensor>& inputs) {
  std::vector<TensorView> views;
  for (const Tensor& input : inputs) views.push_back(input.view());
  return engine.run(views).tensors;
}

void expect_close(const Tensor& actual, const Tensor& expected, std::optional<double> tolerance,
                  std::int64_t integer_slack) {
  ASSERT_EQ(to_string(TensorType{actual.dtype(), to_shape(actual.shape())}),
            to_string(TensorType{expected.dtype(), to_shape(expected.shape())}));
  std::int64_t wrong = 0;
  std::string examples;
  const auto report = [&](std::size_t i, auto got, auto wanted) {
    if (++wrong <= 4) examples += format("\n  element {} is {}, not {}", i, got, wanted);
  };
  if (is_float(expected.dtype())) {
    const std::vector<double> got = actual.to_doubles(), wanted = expected.to_doubles();
    const double limit = tolerance.value_or(default_tolerance(expected.dtype()));
    const double scale = finite_root_mean_square(wanted);
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
      const bool close = std::fabs(got[i] - wanted[i]) <= limit * (std::fabs(wanted[i]) + scale);
      if (!close || std::isinf(wanted[i])) report(i, got[i], wanted[i]);
    }
  } else {
    const Ints got = actual.to_ints(), wanted = expected.to_ints();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const std::uint64_t high = std::max(got[i], wanted[i]), low = std::min(got[i], wanted[i]);
      if (high - low > static_cast<std::uint64_t>(integer_slack)) report(i, got[i], wanted[i]);
    }
  }
  EXPECT_EQ(wrong, 0) << "of " << to_string(expected.dtype()) << to_string(expected.shape()) << examples;
}

std::optional<std::string> missing_device(const std::string& device) {
  if (!device.starts_with("cuda")) return std::nullopt;
  try {
    build_on(device, [](Model& m) { m.output(m.input(kF32, {1})); });
    return std::nullopt;
  } catch (const Error& error) {
    // Where there is a GPU, a failure to use it is the test's to report.
    if (access("/dev/nvidiactl", F_OK) == 0) return std::nullopt;
    return error.what();
  }
}

Engine build_on(const std::string& device, const Define& define) {
  Model model;
  define(model);
  Config config = model.config;
  config.device = device;
  return build(std::move(model).finish(), config);
}

Engine check(const std::string& device, const Define& define) {
  Model model;
  define(model);
  Engine engine = build_on(device, define);
  const Engine oracle = build_oracle(define), loaded = save_and_load(engine);
  Context context = engine.context();
  for (const std::vector<Tensor>& inputs : model.feeds()) {
    std::vector<std::string> shapes;
    for (const Tensor& input : inputs) shapes.push_back(to_string(input.shape()));
    SCOPED_TRACE(format("on {}, with inputs {}", device, join(shapes)));

    const std::vector<Tensor> expected = run_engine(oracle, inputs), actual = run_engine(engine, inputs);
    EXPECT_FALSE(expected.empty()) << "the model has no output";
    for (std::size_t i = 0; i < expected.size(); ++i) {
      SCOPED_TRACE(format("output {}", i));
      expect_close(actual.at(i), expected[i], model.tolerance, model.integer_slack);
    }
    // compute-sanitizer makes each launch slow, and learns nothing from the same ones again.
    if (std::getenv("KILN_RUN_ONCE") != nullptr) continue;
    EXPECT_TRUE(std::ranges::equal(run_engine(loaded, inputs), actual, same_contents))
        << "the loaded engine's bits differ";
    expect_same_from_context(engine, context, inputs, actual);
  }
  return engine;
}

}  // namespace kiln::harness
