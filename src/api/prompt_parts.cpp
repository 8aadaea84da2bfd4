#include "api/prompt_parts.hpp"

#include <algorithm>
#include <cmath>

#include "api/loan.hpp"
#include "execute/feed.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// The logits of the last run, when `tokens` are read `step` at a time. Each row of the smallest batch gets them.
Tensor logits_after(const Engine& engine, Engine::Impl& impl, DecoderInputs& inputs,
                    std::span<const std::int64_t> tokens, std::int64_t step) {
  const auto compiled = impl.compiled();
  const Graph& graph = *compiled->model.graph;
  const State state = engine.state();
  Outputs results;
  for (std::int64_t past = 0; past < std::ssize(tokens); past += step) {
    TokenStep run{.past = past, .length = step};
    run.padding.resize(std::max<std::int64_t>(inputs.fewest_texts(), 1));
    for (std::size_t text = 0; text < run.padding.size(); ++text) {
      std::ranges::copy(tokens.subspan(past, step), std::back_inserter(run.tokens));
    }
    const auto views = inputs.fill(run);
    InputViews named;
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (views[i] != nullptr) named.emplace(graph.inputs()[i].name, *views[i]);
    }
    results = engine.run(named, state);
    engine.synchronize();
  }
  const Loan session(impl);
  session->queue().use_stream({});
  return host_copy(results[graph.outputs()[compiled->state.decoder->logits].name].view(), session->queue());
}

/// Whether a model gives other logits when it reads `tokens` one by one, as a prefix model does.
bool sees_later_tokens(const Engine& engine, Engine::Impl& impl, DecoderInputs inputs,
                       std::span<const std::int64_t> tokens) {
  constexpr double kBeyondRounding = 5e-2;
  const Tensor whole = logits_after(engine, impl, inputs, tokens, std::ssize(tokens));
  // The first position's change the most, but some models give only the last one's.
  const bool has_first = whole.shape().size() > 2 && whole.shape()[1] == std::ssize(tokens);
  const Tensor alone = logits_after(engine, impl, inputs, has_first ? tokens.first(1) : tokens, 1);
  const std::vector<double> before = whole.to_doubles(), after = alone.to_doubles();
  double squares = 0, changes = 0;
  for (std::int64_t i = 0; i < whole.shape().back(); ++i) {
    if (!std::isfinite(before[i])) continue;
    squares += before[i] * before[i];
    changes += (after[i] - before[i]) * (after[i] - before[i]);
  }
  return changes > kBeyondRounding * kBeyondRounding * squares;
}

/// A prompt may start with one token over and over, which would look causal.
Ints different_tokens(const Ints& prompt, std::int64_t count) {
  Ints tokens;
  for (auto next = prompt.begin(); next != prompt.end() && std::ssize(tokens) < count; ++next) {
    if (std::ranges::count(tokens, *next) == 0) tokens.push_back(*next);
  }
  tokens.resize(count, tokens[0] == 0 ? 1 : 0);
  return tokens;
}

}  // namespace

void choose_prompt_parts(const Engine& engine, Engine::Impl& impl, const std::vector<Ints>& prompts,
                         DecoderInputs& inputs) {
  constexpr std::int64_t kTriedTokens = 4;
  const Ints& longest = *std::ranges::max_element(prompts, {}, std::ranges::size);
  const std::int64_t tried = std::min(kTriedTokens, inputs.longest_input());
  if (std::ssize(longest) <= inputs.longest_step(0) || tried < 2) return;
  const DecoderInputs fewest =
      inputs.for_texts(0, std::max<std::int64_t>(inputs.fewest_texts(), 1), std::ssize(prompts));
  if (!sees_later_tokens(engine, impl, fewest, different_tokens(longest, tried))) return;
  if (std::ssize(longest) > inputs.longest_input()) {
    refuse(
        "this model is not causal, so it must read a prompt in one run, and the engine takes {} tokens, not {}. Build "
        "it for a larger length",
        inputs.longest_input(), longest.size());
  }
  inputs.read_prompts_whole();
}

}  // namespace kiln
