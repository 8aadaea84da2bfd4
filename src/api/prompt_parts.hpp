// A long prompt is read in parts, which only a causal model allows.
#pragma once

#include <vector>

#include "execute/decoder_inputs.hpp"
#include "kiln/engine.hpp"

namespace kiln {

/// Has `inputs` read these prompts whole if they need parts and the model is not causal. Refuses if it cannot.
void choose_prompt_parts(const Engine& engine, Engine::Impl& impl, const std::vector<Ints>& prompts,
                         DecoderInputs& inputs);

}  // namespace kiln
