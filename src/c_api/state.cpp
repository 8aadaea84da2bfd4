// The functions of kiln.h for state and generation.
#include <algorithm>

#include "c_api/handles.hpp"

using namespace kiln::c_api;

kiln_status kiln_state_create(const kiln_engine* engine, int64_t max_length, kiln_state** state) {
  return status_of([&] {
    *required(state, "state") = nullptr;
    const auto limit = max_length == 0 ? std::nullopt : std::optional(max_length);
    *state = new kiln_state{.value = required(engine, "engine")->value.state(limit)};
  });
}

kiln_status kiln_state_copy(const kiln_state* state, kiln_state** copy) {
  return status_of([&] {
    *required(copy, "copy") = nullptr;
    *copy = new kiln_state{.value = required(state, "state")->value.copy()};
  });
}

kiln_status kiln_state_length(const kiln_state* state, int64_t* length) {
  return status_of([&] { *required(length, "length") = required(state, "state")->value.length(); });
}

kiln_status kiln_state_reset(kiln_state* state) {
  return status_of([&] { required(state, "state")->value.reset(); });
}

void kiln_state_destroy(kiln_state* state) { destroy(state); }

kiln_status kiln_context_create_with_state(const kiln_engine* engine, kiln_state* state, void* const* stream,
                                           kiln_context** context) {
  return status_of([&] {
    *required(context, "context") = nullptr;
    const kiln::Stream given = stream ? kiln::Stream(*stream) : std::nullopt;
    *context =
        new kiln_context{.value = required(engine, "engine")->value.context(required(state, "state")->value, given)};
  });
}

kiln_status kiln_generate(const kiln_engine* engine, const int64_t* const* prompts, const size_t* lengths, size_t count,
                          const kiln_generation_options* options, kiln_generation** generation) {
  return status_of([&] {
    *required(generation, "generation") = nullptr;
    const kiln::Engine& decoder = required(engine, "engine")->value;
    const kiln_generation_options& given = *required(options, "options");
    std::vector<kiln::Ints> texts;
    for (size_t i = 0; i < count; ++i) {
      const int64_t* prompt = required(required(prompts, "prompts")[i], kiln::format("prompts[{}]", i));
      texts.emplace_back(prompt, prompt + required(lengths, "lengths")[i]);
    }
    kiln::GenerationOptions settings{given.max_new_tokens, given.temperature, given.top_k,
                                     given.top_p == 0 ? 1 : given.top_p};
    if (given.seed) settings.seed = *given.seed;
    if (given.stop_count > 0) settings.stop.assign(required(given.stop, "stop"), given.stop + given.stop_count);
    if (given.input_count > 0) {
      required(given.input_names, "input_names");
      required(given.inputs, "inputs");
    }
    settings.inputs = named_tensors(decoder, given.input_names, given.inputs, given.input_count);
    if (given.state) settings.state = required(given.state, "state")->value;
    *generation = new kiln_generation{.value = decoder.generate(std::move(texts), std::move(settings)), .texts = count};
  });
}

kiln_status kiln_generation_next(kiln_generation* generation, int64_t* tokens, size_t count, int* has_tokens) {
  return status_of([&] {
    *required(has_tokens, "has_tokens") = 0;
    if (count != required(generation, "generation")->texts)
      kiln::refuse("there are {} texts, not {}", generation->texts, count);
    std::fill_n(required(tokens, "tokens"), count, kiln::Generation::kStopped);
    const kiln::Ints next = generation->value.next();
    std::ranges::copy(next, tokens);
    *has_tokens = next.empty() ? 0 : 1;
  });
}

void kiln_generation_destroy(kiln_generation* generation) { destroy(generation); }
