#include "api/prompt_parts.hpp"

#include <algorithm>
#include <cmath>

#include "api/loan.hpp"
#include "execute/feed.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Whether the logits of a prompt's first tokens change with its later ones, as a prefix model's do.
bool sees_later_tokens(const Engine& engine, Engine::Impl& impl, DecoderInputs inputs, Ints tokens) {
  constexpr double kBeyondRounding = 5e-2;
  const auto compiled = impl.compiled();
  const Graph& graph = *compiled->model.graph;
  const std::int64_t length = std::ssize(tokens);
  const auto logits = [&] {
    const auto views = inputs.fill({.length = length, .tokens = tokens, .padding = {Ints()}});
    InputViews named;
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (views[i] != nullptr) named.emplace(graph.inputs()[i].name, *views[i]);
    }
    const Outputs results = engine.run(named, engine.state());
    engine.synchronize();
    const Loan session(impl);
    session->queue().use_stream({});
    return host_copy(results[graph.outputs()[compiled->state.decoder->logits].name].view(), session->queue());
  };
  const Tensor usual = logits();
  if (usual.size() < length * usual.shape().back()) return false;  // It gives the last position's alone.
  std::fill(tokens.begin() + 1, tokens.end(), tokens[1] == 0 ? 1 : 0);
  const std::vector<double> before = usual.to_doubles(), after = logits().to_doubles();
  double squares = 0, changes = 0;
  for (std::int64_t i = 0; i < usual.shape().back(); ++i) {
    if (!std::isfinite(before[i])) continue;
    squares += before[i] * before[i];
    changes += (after[i] - before[i]) * (after[i] - before[i]);
  }
  return changes > kBeyondRounding * kBeyondRounding * squares;
}

}  // namespace

void choose_prompt_parts(const Engine& engine, Engine::Impl& impl, const std::vector<Ints>& prompts,
                         DecoderInputs& inputs) {
  constexpr std::int64_t kTriedTokens = 4;
  const Ints& longest = *std::ranges::max_element(prompts, {}, std::ranges::size);
  const std::int64_t tried = std::min(kTriedTokens, inputs.longest_input());
  if (std::ssize(longest) <= inputs.longest_step(0) || tried < 2 || inputs.fewest_texts() > 1) return;
  if (!sees_later_tokens(engine, impl, inputs.for_text(0, std::ssize(prompts)),
                         {longest.begin(), longest.begin() + tried}))
    return;
  if (std::ssize(longest) > inputs.longest_input()) {
    refuse(
        "this model is not causal, so it must read a prompt in one run, and the engine takes {} tokens, not {}. Build "
        "it for a larger length",
        inputs.longest_input(), longest.size());
  }
  inputs.read_prompts_whole();
}

}  // namespace kiln
