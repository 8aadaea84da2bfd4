#include "cli/bench_generation.hpp"

#include <chrono>

#include "support/format.hpp"

namespace kiln::cli {

Result bench_generation(const Engine& engine, const Arguments& arguments, const TimingPlan& plan) {
  constexpr std::int64_t kMostTokens = 1 << 20;
  using Clock = std::chrono::steady_clock;
  const auto milliseconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  };
  const GenerationOptions options{.max_new_tokens = arguments.count("--generate", 1, kMostTokens),
                                  .inputs = read_feeds(engine, arguments)};
  // Every vocabulary has the token 1, and the time does not depend on which tokens they are.
  const Ints prompt(static_cast<std::size_t>(arguments.count("--prompt-length", 128, kMostTokens)), 1);
  std::vector<double> firsts, others;
  const auto generate = [&] {
    Clock::time_point start = Clock::now();
    Generation generation = engine.generate({prompt}, options);
    for (bool is_first = true; !generation.next().empty(); is_first = false, start = Clock::now()) {
      (is_first ? firsts : others).push_back(milliseconds_since(start));
    }
  };
  for (const Clock::time_point start = Clock::now(); milliseconds_since(start) < plan.warmup_ms;) generate();
  firsts.clear();
  others.clear();
  const std::int64_t texts = arguments.count("--iterations", 1);
  for (const Clock::time_point start = Clock::now();
       std::ssize(firsts) < texts || milliseconds_since(start) < 1000 * plan.seconds;) {
    generate();
  }

  const double first = percentile(firsts, 50);
  Result result{format("A prompt of {} tokens on {}: medians of {} text(s)\nFirst token: {:.3f} ms\n", prompt.size(),
                       engine.device(), firsts.size(), first),
                {{"device", engine.device()},
                 {"prompt_length", prompt.size()},
                 {"new_tokens", options.max_new_tokens},
                 {"first_token_ms", first}}};
  if (others.empty()) return result;
  const double each = percentile(others, 50);
  result.json["token_ms"] = each;
  result.json["tokens_per_second"] = 1000 / each;
  result.text += format("Then: {:.3f} ms a token, {:.1f} tokens/s\n", each, 1000 / each);
  return result;
}

}  // namespace kiln::cli
