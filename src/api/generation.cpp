#include <algorithm>
#include <cmath>
#include <random>

#include "api/loan.hpp"
#include "api/prompt_parts.hpp"
#include "backends/reference/random.hpp"
#include "execute/decoder_inputs.hpp"
#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

void check_generation(const std::vector<Ints>& prompts, const GenerationOptions& options) {
  if (options.max_new_tokens < 0) refuse("max_new_tokens must not be negative, but is {}", options.max_new_tokens);
  if (!(options.temperature >= 0) || std::isinf(options.temperature)) {
    refuse("temperature must be a finite number from 0 up, not {}", options.temperature);
  }
  if (options.top_k < 0) refuse("top_k must not be negative, but is {}", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1)) refuse("top_p must be above 0 and at most 1, not {}", options.top_p);
  if (prompts.empty() || std::ranges::any_of(prompts, std::ranges::empty)) refuse("a prompt needs at least one token");
}

void check_sharing_a_state(bool is_padded, bool is_one_batch, bool stops) {
  if (!is_padded && is_one_batch && !stops) return;
  refuse("these prompts cannot share a state, because {}; give each a call and a state of its own",
         is_padded ? "a state holds texts of one length"
         : stops   ? "`stop` may end them apart, and a state holds texts of one length"
                   : "the engine takes no batch of so many");
}

/// For each row of a mask, the places of its zeros.
std::vector<Ints> padding_in(const Tensor& mask) {
  const std::vector<double> marks = mask.to_doubles();
  const std::int64_t length = mask.shape()[1];
  std::vector<Ints> padding(mask.shape()[0]);
  for (std::int64_t i = 0; i < std::ssize(marks); ++i) {
    if (marks[i] == 0) padding[i / length].push_back(i % length);
  }
  return padding;
}

}  // namespace

class Generation::Impl {
 public:
  Impl(const Engine& engine, std::shared_ptr<Engine::Impl> impl, std::vector<Ints> prompts, GenerationOptions options)
      : engine_(std::move(impl)), options_(std::move(options)), has_ended_(prompts.size()) {
    check_generation(prompts, options_);
    DecoderInputs inputs(*engine_->compiled(), options_.inputs);
    for (const Ints& prompt : prompts) {
      for (const std::int64_t token : prompt) inputs.check_token(token);
    }
    choose_prompt_parts(engine, *engine_, prompts, inputs);
    std::random_device entropy;
    seed_ = options_.seed ? *options_.seed : std::uniform_int_distribution<std::int64_t>()(entropy);

    const std::int64_t texts = std::ssize(prompts),
                       longest = std::ssize(std::ranges::max(prompts, {}, std::ranges::size));
    std::vector<Ints> padding;
    for (const Ints& prompt : prompts) padding.push_back(axis_range(0, longest - std::ssize(prompt)));
    const bool is_padded = !std::ranges::all_of(padding, std::ranges::empty);
    const bool is_one_batch = inputs.can_batch(texts, is_padded);
    if (options_.state && texts > 1) check_sharing_a_state(is_padded, is_one_batch, !options_.stop.empty());
    if (is_one_batch) {
      for (std::int64_t i = 0; i < texts; ++i) prompts[i].insert(prompts[i].begin(), padding[i].size(), prompts[i][0]);
      batches_.push_back({is_padded ? inputs.for_left_padding() : inputs,
                          options_.state ? *options_.state : engine.state(), 0, padding, std::move(prompts)});
      return;
    }
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      batches_.push_back(
          {inputs.for_texts(static_cast<std::int64_t>(i), 1, texts), engine.state(), i, {Ints()}, {prompts[i]}});
    }
  }

  Ints next() {
    if (step_ >= options_.max_new_tokens) return {};
    // After an error the batches may be out of step with each other, so it ends the generation.
    const std::int64_t step = std::exchange(step_, options_.max_new_tokens);
    Ints tokens(has_ended_.size(), kStopped);
    for (TextBatch& batch : batches_) {
      const auto first = has_ended_.begin() + static_cast<std::ptrdiff_t>(batch.first_text);
      if (std::find(first, first + std::ssize(batch.unread), false) == first + std::ssize(batch.unread)) continue;
      advance(batch, step, std::span(tokens).subspan(batch.first_text, batch.unread.size()));
    }
    for (std::size_t text = 0; text < tokens.size(); ++text) {
      has_ended_[text] = has_ended_[text] || std::ranges::count(options_.stop, tokens[text]) > 0;
      if (has_ended_[text]) tokens[text] = kStopped;
    }
    if (std::ranges::count(has_ended_, false) == 0) return {};
    step_ = step + 1;
    return tokens;
  }

 private:
  /// Texts that run as one batch.
  struct TextBatch {
    DecoderInputs inputs;
    State state;
    std::size_t first_text = 0;
    std::vector<Ints> padding;       ///< As in a TokenStep.
    std::vector<Ints> unread;        ///< For each text, as many tokens that the model has yet to see.
    std::int64_t state_changes = 0;  ///< After its last step.
  };

  struct NoResults final : OutputSink {
    Address reserve(std::size_t /*index*/, const Ints& /*shape*/, std::size_t /*bytes*/) override { return {}; }
  };

  reference::Draw draw_for(std::size_t text, std::int64_t step) const {
    const std::uint64_t bits = reference::philox(seed_, {static_cast<std::uint64_t>(step), text})[0];
    return {static_cast<float>(options_.temperature), static_cast<float>(options_.top_k),
            static_cast<float>(options_.top_p), static_cast<float>(bits >> 40) * 0x1p-24F};
  }

  /// Has the model read the batch's unread tokens, and pick the next ones.
  void advance(TextBatch& batch, std::int64_t step, std::span<std::int64_t> tokens) {
    draws_.clear();
    for (std::size_t row = 0; row < tokens.size(); ++row) draws_.push_back(draw_for(batch.first_text + row, step));
    const Loan session(*engine_);
    const StateTurn state(batch.state, *engine_, &*session);
    session->use_sampling(draws_, tokens);
    if (step == 0) {
      read_prompts(batch, *session, state);
    } else if (state->changes() == batch.state_changes) {
      read_unread(batch, *session, state);
    } else {
      refuse("the state was reset or run since this generation's last token; call `generate` again");
    }
    batch.state_changes = state->changes();
    for (std::size_t row = 0; row < tokens.size(); ++row) {
      if (tokens[row] < 0) refuse("the model's logits hold a NaN or an infinity at position {}", state->length() - 1);
      batch.unread[row] = {tokens[row]};
    }
  }

  /// All or nothing, also if they take several runs.
  void read_prompts(TextBatch& batch, Session& session, const StateTurn& state) {
    session.queue().use_stream({});
    const std::optional<Tensor> mask = state->kept_mask(session.queues());
    if (mask && mask->shape()[0] == std::ssize(batch.unread)) batch.padding = padding_in(*mask);
    if (options_.state) require_same_source(batch, session, state);
    const std::int64_t length = std::ssize(batch.unread[0]);
    if (length <= batch.inputs.longest_step(state->length())) return read_unread(batch, session, state);
    state->check_length(state->length() + length);
    StateStore before = state->checkpoint(session.queues());
    try {
      read_unread(batch, session, state);
    } catch (...) {
      state->roll_back(std::move(before));
      throw;
    }
  }

  /// An encoder runs once for each text, so a state that has begun would ignore a new input of its.
  static void require_same_source(const TextBatch& batch, Session& session, const StateTurn& state) {
    const std::optional<std::uint64_t> source = batch.inputs.first_step_fingerprint(session.queue());
    if (state->length() == 0) state->first_step_inputs = source;
    if (!state->first_step_inputs || state->first_step_inputs == source) return;
    refuse("the state holds a text that began with other encoder inputs; reset it, or use a new state");
  }

  void read_unread(TextBatch& batch, Session& session, const StateTurn& state) {
    const std::int64_t unread = std::ssize(batch.unread[0]);
    run_.padding = batch.padding;
    for (std::int64_t done = 0; done < unread; done += run_.length) {
      run_.past = state->length();
      run_.dropped = state->dropped_tokens();
      if (run_.dropped > 0 && !std::ranges::all_of(run_.padding, std::ranges::empty)) {
        refuse("generate cannot go on from a padded batch once its sliding window is full; give each text a state");
      }
      run_.length = std::min(unread - done, batch.inputs.longest_step(run_.past));
      run_.tokens.clear();
      for (const Ints& text : batch.unread) {
        run_.tokens.insert(run_.tokens.end(), text.begin() + done, text.begin() + done + run_.length);
      }
      NoResults none;
      const auto weights = engine_->hold_weights();
      run_session(session, batch.inputs.fill(run_), {}, none);
    }
  }

  std::shared_ptr<Engine::Impl> engine_;
  GenerationOptions options_;
  std::uint64_t seed_ = 0;
  std::vector<TextBatch> batches_;
  std::vector<bool> has_ended_;  ///< By text.
  std::int64_t step_ = 0;
  // Kept so that a step reuses their memory.
  TokenStep run_;
  std::vector<reference::Draw> draws_;
};

Generation Engine::generate(std::vector<Ints> prompts, GenerationOptions options) const {
  return Generation(std::make_unique<Generation::Impl>(*this, impl_, std::move(prompts), std::move(options)));
}

Generation::Generation(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Generation::Generation(Generation&& other) noexcept = default;
Generation& Generation::operator=(Generation&& other) noexcept = default;
Generation::~Generation() = default;

Ints Generation::next() { return impl_->next(); }

}  // namespace kiln
