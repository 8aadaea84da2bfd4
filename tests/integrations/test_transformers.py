"""`build` takes a transformers model as it is, and `generate` then gives that model's own greedy tokens."""

import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import tensorkiln

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
PROMPTS = [[5, 9, 3, 44, 17], [8, 2]]
NEW_TOKENS = 14
SMALL = {"vocab_size": 120, "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
GROUPED = SMALL | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
SIZES_OF_WHISPER = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
DECODERS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 8, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": GROUPED | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": GROUPED | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": SMALL | {"initializer_range": 0.2},
}


@pytest.fixture(autouse=True)
def transformers():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield pytest.importorskip("transformers")


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def greedy(model, prompt, **encoder_inputs):
    """With no cache, no mask and none of transformers' generation settings."""
    import torch

    text, name = list(prompt), "decoder_input_ids" if encoder_inputs else "input_ids"
    given = {key: torch.as_tensor(value) for key, value in encoder_inputs.items()}
    for _ in range(NEW_TOKENS):
        text.append(int(model(**given, **{name: torch.tensor([text])}, use_cache=False).logits[0, -1].argmax()))
    return text[len(prompt) :]


def texts(engine, prompts, **settings):
    return np.transpose(list(engine.generate(prompts, max_new_tokens=NEW_TOKENS, **settings))).tolist()


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder(transformers, kind, place):
    config = transformers.AutoConfig.for_model(kind, **DECODERS[kind], tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    engine = tensorkiln.build(model, device=place, optimization_level=0)
    expected = [greedy(model, prompt) for prompt in PROMPTS]
    assert texts(engine, PROMPTS[:1]) == expected[:1]
    assert texts(engine, PROMPTS) == expected
    prelude, _ = engine.segments
    assert [layer.op for layer in engine.layers[prelude.layer_count :]].count("Attention") == 2
    assert "model.norm.weight" in {weight.name for weight in engine.weights} or kind == "gpt2"


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_positions_that_rescale_serve_up_to_the_trained_length(transformers, kind, place):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 24}
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0} | (factors if kind == "longrope" else {})
    length = 96 if kind == "longrope" else 24
    config = transformers.AutoConfig.for_model("llama", **GROUPED, rope_parameters=rope, max_position_embeddings=length)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    engine = tensorkiln.build(model, device=place, optimization_level=0)
    assert texts(engine, PROMPTS) == [greedy(model, prompt) for prompt in PROMPTS]
    with pytest.raises(ValueError, match="beyond 24 tokens"):
        texts(engine, [[3] * 20])


def test_a_tied_model_is_refitted_from_its_own_files(transformers, tmp_path):
    config = transformers.AutoConfig.for_model("llama", **GROUPED, tie_word_embeddings=True)
    old, new = (transformers.AutoModelForCausalLM.from_config(config).eval() for _ in range(2))
    engine = tensorkiln.build(old, device="cpu", optimization_level=0)
    new.save_pretrained(tmp_path)
    for model, weights in ((new, tmp_path / "model.safetensors"), (old, old.state_dict())):
        engine.refit(weights)
        assert texts(engine, PROMPTS) == [greedy(model, prompt) for prompt in PROMPTS]


def test_t5(transformers, place):
    config = transformers.T5Config(**SMALL, d_kv=16, d_ff=128, num_decoder_layers=2, initializer_factor=3.0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    engine = tensorkiln.build(model, device=place, optimization_level=0)
    sources = np.array([[4, 8, 15, 16, 23, 42], [7, 7, 9, 0, 0, 0]])
    inputs = {"encoder_input_ids": sources, "encoder_attention_mask": np.int64(sources > 0)}
    expected = [greedy(model, [0], input_ids=[source[source > 0].tolist()]) for source in sources]
    assert texts(engine, [[0], [0]], inputs=inputs) == expected

    state = engine.state()
    for _ in range(2):
        texts(engine, [[0], [0]], inputs=inputs, state=state)
    swapped = {name: array[::-1] for name, array in inputs.items()}
    with pytest.raises(ValueError, match="began with other encoder inputs"):
        texts(engine, [[0], [0]], inputs=swapped, state=state)
    state.reset()
    assert texts(engine, [[0], [0]], inputs=swapped, state=state) == expected[::-1]


def test_whisper(transformers, place):
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in SIZES_OF_WHISPER.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=120, d_model=64, max_source_positions=50, begin_suppress_tokens=None, init_std=0.2, **sizes, **tokens
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    engine = tensorkiln.build(model, device=place, optimization_level=0)
    clips = np.random.default_rng(0).normal(size=(2, 80, 100)).astype(np.float32)
    expected = [greedy(model, prompt, input_features=clip[None]) for prompt, clip in zip(PROMPTS, clips, strict=True)]
    assert texts(engine, PROMPTS, inputs={"input_features": clips}) == expected
    assert "Concat" not in [layer.op for layer in engine.layers]


def test_a_model_with_other_state_is_refused(transformers):
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1))
    with pytest.raises(tensorkiln.InvalidError, match="other state than keys and values"):
        tensorkiln.build(model)


def run_example(name, argument, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(argument)])
    return runpy.run_path(str(ROOT / "examples" / "generation" / name))


def test_pretrained_smollm2_writes_what_transformers_writes(transformers, monkeypatch, capsys):
    import torch

    names = run_example("chat.py", "What is the capital of France?", monkeypatch)
    model = transformers.AutoModelForCausalLM.from_pretrained(names["NAME"], dtype=torch.float32)
    expected = model.generate(torch.tensor([names["prompt"]]), max_new_tokens=100, do_sample=False)[0].tolist()
    assert [*names["prompt"], *names["tokens"], names["tokenizer"].eos_token_id][: len(expected)] == expected
    assert "Paris" in capsys.readouterr().out


def test_pretrained_whisper_hears_what_transformers_hears(transformers, monkeypatch, capsys, tmp_path):
    import torch
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", voice + suffix) for suffix in ("", ".json")]
    text = "The weather is lovely today, so we will walk to the river."
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        # With its usual noise, the voice is sometimes misheard.
        PiperVoice.load(*files).synthesize_wav(text, file, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    names = run_example("transcribe.py", tmp_path / "speech.wav", monkeypatch)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(names["NAME"])
    expected = model.generate(torch.from_numpy(names["features"]), language="en", task="transcribe")
    assert names["tokens"] == expected[0].tolist()
    assert "weather" in capsys.readouterr().out
