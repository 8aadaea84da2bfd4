// Prints the two texts that a decoder makes of two prompts, a step a line, and checks the functions for state.
#include "expect.h"

static void check_state(const kiln_engine* engine) {
  const int64_t prompt[] = {3, 1, 4}, *prompts[] = {prompt};
  const size_t lengths[] = {3};
  kiln_generation_options options = {.max_new_tokens = 9};
  kiln_generation* generation;
  kiln_state* copy;
  kiln_context* context;
  int64_t token, length;
  int has_tokens;
  REFUSED(kiln_state_create(engine, -1, &options.state), "at least 1");
  WORKS(kiln_state_create(engine, 4, &options.state));
  WORKS(kiln_generate(engine, prompts, lengths, 1, &options, &generation));
  WORKS(kiln_generation_next(generation, &token, 1, &has_tokens));
  WORKS(kiln_state_copy(options.state, &copy));
  WORKS(kiln_generation_next(generation, &token, 1, &has_tokens));
  REFUSED(kiln_generation_next(generation, &token, 1, &has_tokens), "max_length of 4");
  WORKS(kiln_state_length(options.state, &length));
  EXPECT(length == 4 && !has_tokens);
  WORKS(kiln_state_reset(options.state));
  WORKS(kiln_state_length(options.state, &length));
  EXPECT(length == 0);
  WORKS(kiln_state_length(copy, &length));
  EXPECT(length == 3);
  REFUSED(kiln_context_create_with_state(engine, NULL, NULL, &context), "`state` is null");
  WORKS(kiln_context_create_with_state(engine, copy, NULL, &context));
  kiln_state_destroy(copy);
  REFUSED(kiln_context_enqueue(context), "'input_ids' is not bound");
  kiln_context_destroy(context);
  kiln_generation_destroy(generation);
  kiln_state_destroy(options.state);
}

int main(int count, char** words) {
  const int64_t first[] = {3, 1, 4}, second[] = {6}, *prompts[] = {first, second};
  const size_t lengths[] = {3, 1};
  const kiln_generation_options options = {.max_new_tokens = 5};
  kiln_engine* engine;
  kiln_generation* generation;
  int64_t tokens[2];
  int has_tokens = 1;
  kiln_generation_options unnamed = options;
  EXPECT(count == 2);
  WORKS(kiln_build(words[1], NULL, &engine));
  check_state(engine);
  REFUSED(kiln_generate(engine, prompts, NULL, 2, &options, &generation), "`lengths` is null");
  REFUSED(kiln_generate(engine, prompts, lengths, 0, &options, &generation), "at least one token");
  unnamed.input_count = 2;
  REFUSED(kiln_generate(engine, prompts, lengths, 2, &unnamed, &generation), "`input_names` is null");
  WORKS(kiln_generate(engine, prompts, lengths, 2, &options, &generation));
  kiln_engine_destroy(engine);
  REFUSED(kiln_generation_next(generation, tokens, 1, &has_tokens), "2 texts");
  do {
    WORKS(kiln_generation_next(generation, tokens, 2, &has_tokens));
    if (has_tokens) printf("%d %d\n", (int)tokens[0], (int)tokens[1]);
  } while (has_tokens);
  kiln_generation_destroy(generation);
  return 0;
}
