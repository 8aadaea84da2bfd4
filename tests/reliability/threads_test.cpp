// Many threads on one engine. `make test-threads` runs this under ThreadSanitizer.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <thread>
#include <vector>

#include "harness/harness.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

constexpr int kCallers = 8;
constexpr std::int64_t kChannels = 16, kClasses = 10, kLargestBatch = 4;

/// Each `edition` has other weights.
void small_network(Model& m, int edition) {
  const auto weight = [&](const std::string& name, const Ints& shape) {
    return m.weight(name, random_tensor(kF32, shape, {-0.2, 0.2}, edition + 1));
  };
  const Dim n = m.dynamic("n", {2, 1, kLargestBatch}), height = m.dynamic("height", {8, 3, 12});
  const Value x = m.input(kF32, {n, height, 8, kChannels});
  const Window same{{1, 1}, {1, 1}, {1, 1}, {1, 1}};
  const Value features = m.add(op::Conv{same}, {x, weight("kernel", {kChannels, 3, 3, kChannels})});
  const Value rows = reshape(m, add(m, unary(m, UnaryFn::kRelu, features), x), {n, height * 8, kChannels});
  const Value shares = softmax(m, matmul(m, rows, transpose(m, rows, {0, 2, 1})), 2);
  const Value pooled = reduce(m, ReduceFn::kMean, matmul(m, shares, rows), {1}, false);
  m.output(matmul(m, pooled, weight("dense", {kChannels, kClasses})));
  m.config.threads = 3;
  m.config.log = [](LogLevel, std::string_view) {};
}

std::map<std::string, Tensor> weights_of_edition(const Engine& engine, int edition) {
  std::map<std::string, Tensor> weights;
  for (const TensorSpec& spec : engine.weights())
    weights[spec.name] = random_tensor(kF32, spec.shape, {-0.2, 0.2}, edition + 1);
  return weights;
}

std::vector<Tensor> inputs_of_many_shapes() {
  std::vector<Tensor> inputs;
  for (std::int64_t i = 0; i < 20; ++i)
    inputs.push_back(random_tensor(kF32, {1 + i % kLargestBatch, 3 + i / 2, 8, kChannels}, {}, i));
  return inputs;
}

std::vector<Tensor> answers_of(const Engine& engine, const std::vector<Tensor>& inputs) {
  std::vector<Tensor> answers;
  answers.reserve(inputs.size());
  for (const Tensor& x : inputs) answers.push_back(run_engine(engine, {x})[0]);
  return answers;
}

std::vector<Tensor> right_answers(int edition, const std::vector<Tensor>& inputs) {
  return answers_of(build_oracle([&](Model& m) { small_network(m, edition); }), inputs);
}

bool is_near(const Tensor& actual, const Tensor& expected) {
  return actual.shape() == expected.shape() &&
         std::ranges::equal(actual.to_doubles(), expected.to_doubles(),
                            [](double a, double b) { return std::abs(a - b) < 1e-4; });
}

struct Answer {
  std::size_t input;
  Tensor result;
};

/// Has eight threads run `inputs`, half of them through a Context, until `meanwhile` is over. It is given a function
/// that waits for some more runs.
std::vector<Answer> answers_under_load(const Engine& engine, const std::vector<Tensor>& inputs,
                                       const std::function<void(const std::function<void()>&)>& meanwhile) {
  std::vector<std::vector<Answer>> answers(kCallers);
  std::atomic<int> runs = 0;
  const auto call = [&](const std::stop_token& stop, int caller) {
    Context context = engine.context();
    for (std::size_t turn = caller; !stop.stop_requested(); turn += 7, runs.fetch_add(1, std::memory_order_relaxed)) {
      const Tensor& x = inputs[turn % inputs.size()];
      const Tensor y = caller % 2 ? run_engine(engine, {x})[0] : Tensor(kF32, {x.shape()[0], kClasses});
      if (caller % 2 == 0) {
        context.bind("x0", x.view());
        context.bind("y0", y.view());
        context.enqueue();
        context.synchronize();
      }
      answers[caller].push_back({turn % inputs.size(), y});
    }
  };
  {
    std::vector<std::jthread> callers;
    callers.reserve(kCallers);
    for (int caller = 0; caller < kCallers; ++caller) callers.emplace_back(call, caller);
    // Relaxed, so that the test itself orders nothing that the engine should.
    meanwhile([&] {
      const int wanted = runs.load(std::memory_order_relaxed) + 5 * kCallers;
      while (runs.load(std::memory_order_relaxed) < wanted) std::this_thread::yield();
    });
  }
  std::vector<Answer> all;
  for (const auto& some : answers) all.insert(all.end(), some.begin(), some.end());
  return all;
}

constexpr std::int64_t kWords = 50, kDepth = 32, kNewTokens = 6;

/// One layer of attention with a cache. Its head is packed, and large enough for the pool's threads to share.
void small_decoder(Model& m) {
  const Dim n = m.dynamic("n", {1, 2}), length = m.dynamic("length", {4, 1, 300}),
            past = m.dynamic("past", {4, 0, 300});
  const Value tokens = m.input("input_ids", {kI64, {n, length}});
  const Value x = gather(m, m.weight(kF32, {kWords, kDepth}), tokens, 0);
  std::vector<Value> operands = {reshape(m, x, {n, length, 2, kDepth / 2})};
  for (const std::string kind : {"key", "value"}) {
    const Value fresh = reshape(m, matmul(m, x, m.weight(kF32, {kDepth, kDepth})), operands[0].shape());
    operands.push_back(concat(m, {m.input("past_" + kind, {kF32, {n, past, 2, kDepth / 2}}), fresh}, 1));
    m.output("present_" + kind, operands.back());
  }
  const Value mixed = reshape(m, m.add(op::Attention{0.25, true}, operands), x.shape());
  const Value hidden = unary(m, UnaryFn::kTanh, matmul(m, mixed, m.weight(kF32, {kDepth, 2048})));
  m.output("logits", matmul(m, hidden, m.weight(kF32, {2048, kWords})));
  m.config.weight_precision = "int8";
  m.config.threads = 3;
  m.config.log = [](LogLevel, std::string_view) {};
}

/// A prompt through a Context, and then a text from a copy of its state. One prompt's cache has to grow.
Ints continued_text(const Engine& engine, std::int64_t number) {
  const Tensor prompt = random_tensor(kI64, {1, number == 0 ? 254 : 1 + 3 * number}, {0, kWords - 1}, number);
  const Tensor logits(kF32, {1, prompt.size(), kWords});
  const State state = engine.state();
  Context context = engine.context(state);
  context.bind("input_ids", prompt.view());
  context.bind("logits", logits.view());
  context.enqueue();
  context.synchronize();
  Generation generation =
      engine.generate({{number}}, {.max_new_tokens = kNewTokens, .temperature = 1, .seed = 7, .state = state.copy()});
  Ints text;
  for (Ints step = generation.next(); !step.empty(); step = generation.next()) text.push_back(step[0]);
  return text;
}

class Threads : public ::testing::TestWithParam<std::string> {};

TEST_P(Threads, SeeTheOldWeightsOrTheNewWhileRefitsGoOn) {
  SKIP_WITHOUT(GetParam());
  const std::vector<Tensor> inputs = inputs_of_many_shapes();
  const std::vector<Tensor> right[] = {right_answers(0, inputs), right_answers(1, inputs)};
  Engine engine = build_on(GetParam(), [](Model& m) { small_network(m, 0); });

  const std::vector<Answer> answers = answers_under_load(engine, inputs, [&](const auto& await_runs) {
    const std::jthread rival([&] {
      for (int turn = 0; turn < 3; ++turn) {
        engine.refit(weights_of_edition(engine, turn % 2));
        EXPECT_FALSE(engine.summary().empty());
        const Tensor y = run_engine(load(engine.serialize()), {inputs[0]})[0];
        EXPECT_TRUE(is_near(y, right[0][0]) || is_near(y, right[1][0]));
      }
    });
    for (int turn = 0; turn < 16; ++turn) {
      engine.refit(weights_of_edition(engine, turn % 2));
      await_runs();
    }
  });

  int seen[2] = {};
  for (const auto& [input, result] : answers) {
    const bool is_first = is_near(result, right[0][input]);
    ASSERT_NE(is_first, is_near(result, right[1][input])) << "input " << input;
    ++seen[is_first ? 0 : 1];
  }
  EXPECT_GT(std::min(seen[0], seen[1]), 0);
}

TEST_P(Threads, SeeFp32AndThenInt8WhileLiveCalibrationEnds) {
  SKIP_WITHOUT(GetParam());
  const std::vector<Tensor> inputs = inputs_of_many_shapes(), wide = right_answers(0, inputs);
  for (const bool ends_by_itself : {true, false}) {
    Engine engine = build_on(GetParam(), [&](Model& m) {
      small_network(m, 0);
      m.config.precision = Precision::kInt8;
      m.config.calibration.path = "live";
      m.config.calibrator = "minmax";
      if (ends_by_itself) m.config.calibration_iters = std::ssize(inputs);  // Repeats do not count.
    });
    const std::vector<Answer> answers = answers_under_load(engine, inputs, [&](const auto& await_runs) {
      await_runs();
      if (!ends_by_itself) engine.finish_calibration();
      while (engine.calibrating()) await_runs();
      await_runs();
    });

    const std::vector<Tensor> narrow = answers_of(engine, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) expect_close(narrow[i], wide[i], 0.2);
    int seen[2] = {};
    for (const auto& [input, result] : answers) {
      const bool is_narrow = same_contents(result, narrow[input]);
      ASSERT_NE(is_narrow, is_near(result, wide[input])) << "input " << input;
      ++seen[is_narrow ? 1 : 0];
    }
    EXPECT_GT(std::min(seen[0], seen[1]), 0);
  }
}

TEST_P(Threads, GenerateTheTextsThatTheyWouldAloneWhileRefitsGoOn) {
  SKIP_WITHOUT(GetParam());
  Engine engine = build_on(GetParam(), small_decoder);
  std::vector<Ints> alone;
  alone.reserve(kCallers);
  for (int number = 0; number < kCallers; ++number)
    alone.push_back(continued_text(build_on(GetParam(), small_decoder), number));
  ASSERT_EQ(std::ssize(alone[0]), kNewTokens);
  ASSERT_NE(alone[0], alone[1]);

  std::vector<std::jthread> callers;
  callers.reserve(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) {
    callers.emplace_back([&, caller] {
      for (const int number : {caller, (caller + 3) % kCallers, caller})
        EXPECT_EQ(continued_text(engine, number), alone[number]);
    });
  }
  // The weights that the model has already, so that the texts stay the same.
  for (int turn = 0; turn < 4; ++turn) engine.refit({{"w1", random_tensor(kF32, {kDepth, kDepth}, {}, 1001)}});
}

TEST_P(Threads, ThatShareAStateAreServedOneAtATimeOrRefused) {
  SKIP_WITHOUT(GetParam());
  const Engine engine = build_on(GetParam(), small_decoder);
  const State state = engine.state();
  const Tensor token = Tensor::from_ints(kI64, {1, 1}, {3});
  std::atomic<int> served = 0;
  const auto call = [&] {
    for (int turn = 0; turn < 30; ++turn) {
      try {
        engine.run({{"input_ids", token.view()}}, state);
        served.fetch_add(1, std::memory_order_relaxed);
      } catch (const Error& error) {
        EXPECT_NE(std::string_view(error.what()).find("thread"), std::string_view::npos) << error.what();
      }
    }
  };
  {
    std::vector<std::jthread> callers(kCallers);
    for (std::jthread& caller : callers) caller = std::jthread(call);
  }
  EXPECT_GT(served, 0);
  EXPECT_EQ(state.length(), served);
}

INSTANTIATE_TEST_SUITE_P(OneEngine, Threads, ::testing::Values("cpu", "cuda"));

}  // namespace
}  // namespace kiln::harness
