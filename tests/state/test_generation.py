"""`Engine.generate`, against ONNX Runtime on whole texts."""

import numpy as np
import pytest
from tiny_decoders import POSITIONS, VOCABULARY, Oracle, decoder

import tensorkiln

PROMPTS = [[3, 1, 4, 1, 5, 9, 2], [6], [5, 3, 5]]
MODEL = decoder()


@pytest.fixture(scope="module")
def engine(device):
    return tensorkiln.build(MODEL, device=device)


@pytest.mark.parametrize(
    "form", [{}, {"start": "counted"}, {"start": "summed"}, {"start": "sliced"}, {"unfused": True}], ids=str
)
def test_greedy_tokens_alone_and_in_a_batch(device, form):
    model = decoder(**form)
    engine, expected = tensorkiln.build(model, device=device), [Oracle(model).greedy(each, 12) for each in PROMPTS]
    alone = list(engine.generate(PROMPTS[0], max_new_tokens=12))
    assert alone == expected[0] and {type(token) for token in alone} == {int}
    assert np.transpose(list(engine.generate(PROMPTS, max_new_tokens=12))).tolist() == expected


def test_a_text_longer_than_a_sliced_table_of_positions_is_refused(device):
    engine = tensorkiln.build(decoder("sliced"), device=device, optimization_level=0)
    state = engine.state()
    list(engine.generate([1] * (POSITIONS - 1), max_new_tokens=1, state=state))
    with pytest.raises(tensorkiln.InvalidError, match="table of positions"):
        list(engine.generate([1, 2], max_new_tokens=1, state=state))
    assert state.length == POSITIONS - 1


def test_a_stop_token_ends_its_own_text(engine):
    texts = [Oracle(MODEL).greedy(each, 10) for each in PROMPTS]
    stop = texts[0][3]
    cut = [text[: text.index(stop)] if stop in text else text for text in texts]
    assert list(engine.generate(np.array(PROMPTS[0]), max_new_tokens=10, stop=[stop])) == cut[0]
    steps = list(engine.generate(PROMPTS, max_new_tokens=10, stop=stop))
    assert steps == [[text[i] if i < len(text) else None for text in cut] for i in range(max(map(len, cut)))]
    assert list(engine.generate(PROMPTS[0], max_new_tokens=0)) == []


def test_a_prompt_longer_than_the_engine_takes_goes_in_parts(device):
    engine = tensorkiln.build(MODEL, device=device, dims={"new": (1, 2, 3)}, optimization_level=0)
    expected = [Oracle(MODEL).greedy(each, 4) for each in PROMPTS]
    assert np.transpose(list(engine.generate(PROMPTS, max_new_tokens=4))).tolist() == expected


def test_a_state_continues_a_text(engine):
    state, text = engine.state(max_length=16), list(PROMPTS[0])
    text += engine.generate(text, max_new_tokens=3, state=state)
    assert state.length == len(text) - 1
    text += [7, 8]
    made = []
    with pytest.raises(ValueError, match="max_length of 16"):
        made.extend(engine.generate(text[state.length :], max_new_tokens=9, state=state))
    assert made == Oracle(MODEL).greedy(text, 5)
    state.reset()
    assert list(engine.generate(PROMPTS[1], max_new_tokens=3, state=state)) == Oracle(MODEL).greedy(PROMPTS[1], 3)


@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [1, 1, 0, 0]])
def test_generation_goes_on_from_a_padded_run(engine, mask):
    masks, tokens = np.array([mask, [1] * 4]), np.array([[3, 1, 4, 1], [5, 9, 2, 6]])
    positions = np.maximum(masks.cumsum(1) - 1, 0)
    state = engine.state()
    engine.run({"input_ids": tokens, "attention_mask": masks, "position_ids": positions}, state=state)
    expected = [Oracle(MODEL).greedy([*row[shown == 1], 7], 6) for row, shown in zip(tokens, masks, strict=True)]
    for each in (state.copy(), state):
        assert np.transpose(list(engine.generate([[7], [7]], max_new_tokens=6, state=each))).tolist() == expected
    state.reset()
    steps = engine.generate(tokens, max_new_tokens=3, state=state)
    assert np.transpose(list(steps)).tolist() == [Oracle(MODEL).greedy(row, 3) for row in tokens]


def test_a_prompt_that_is_refused_in_a_later_part_leaves_the_state_as_it_was(device):
    engine = tensorkiln.build(MODEL, device=device, dims={"new": (1, 2, 300)}, optimization_level=0)
    state, text = engine.state(), list(PROMPTS[0])
    text += engine.generate(text, max_new_tokens=1, state=state)
    for prompt, cause in (([1] * POSITIONS, "out of range"), ([1] * 400 + [VOCABULARY], "vocabulary has only 50")):
        with pytest.raises(ValueError, match=cause):
            list(engine.generate(prompt, max_new_tokens=1, state=state))
    assert state.length == len(text) - 1
    assert list(engine.generate(text[-1:], max_new_tokens=5, state=state)) == Oracle(MODEL).greedy(text, 5)


def test_a_state_that_cannot_serve_is_refused_with_the_cause(engine):
    state = engine.state()
    tokens = engine.generate(PROMPTS[0], max_new_tokens=3, state=state)
    next(tokens)
    state.reset()
    with pytest.raises(ValueError, match="reset or run"):
        next(tokens)
    with pytest.raises(ValueError, match="`stop` may end them apart"):
        engine.generate([[1, 2], [3, 4]], max_new_tokens=3, stop=[5], state=state)


def shares(logits, temperature, top_k=VOCABULARY, top_p=1):
    order = np.argsort(-logits)[:top_k]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    order = order[np.cumsum(weights) - weights < top_p * weights.sum()]
    result = np.zeros(len(logits))
    result[order] = weights[: len(order)]
    return result / result.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 3, "top_k": 5},
        {"temperature": 2, "top_p": 0.6},
        {"temperature": 2, "top_k": 9, "top_p": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_softmax(engine, settings):
    count = 3000
    expected = shares(Oracle(MODEL).logits([6])[0, -1].astype(np.float64), **settings)
    (drawn,) = engine.generate([[6]] * count, max_new_tokens=1, seed=1, **settings)
    seen = np.bincount(drawn, minlength=VOCABULARY)
    assert not seen[expected == 0].any()
    assert np.all(np.abs(seen - count * expected) <= 4.5 * np.sqrt(count * expected) + 1)


def test_a_seed_repeats_a_text_on_every_device(engine):
    def text(made_by, **settings):
        return list(made_by.generate(PROMPTS[0], max_new_tokens=20, temperature=2, top_p=0.95, **settings))

    assert text(engine, seed=1) == text(tensorkiln.build(MODEL, device="reference"), seed=1) != text(engine, seed=2)
    assert text(engine) != text(engine)
    assert text(engine, top_k=1) == Oracle(MODEL).greedy(PROMPTS[0], 20)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5}, {"temperature": 2, "top_k": 7, "top_p": 0.8}], ids=str)
def test_a_large_vocabulary(device, text_model, settings):
    """On a GPU, several blocks then share each row."""
    table = np.random.default_rng(0).uniform(-9, 9, (6, 20008)).astype(np.float32)
    text = """(int64[n, 1] ids, float[1] kept) => (float[n, 1, 20008] logits, float[1] next) {
        logits = Gather(table, ids)  next = Abs(kept)
    }"""
    engines = [
        tensorkiln.build(text_model(text, table=table), device=each, state={"kept": "next"})
        for each in (device, "reference")
    ]
    drawn, expected = (
        next(each.generate(np.arange(6)[:, None], max_new_tokens=1, seed=3, **settings)) for each in engines
    )
    assert drawn == expected
    assert settings or drawn == table.argmax(1).tolist()


def test_bad_logits_and_positions_are_errors(device):
    engine = tensorkiln.build(MODEL, device=device, optimization_level=0)
    with pytest.raises(ValueError, match="out of range"):
        list(engine.generate([1] * POSITIONS, max_new_tokens=2))
    engine.refit({"head": np.full((32, VOCABULARY), np.nan, np.float32)})
    for temperature in (0, 1):
        with pytest.raises(ValueError, match="NaN"):
            next(engine.generate([1], max_new_tokens=1, temperature=temperature))


def test_other_inputs_come_from_the_caller(device, text_model):
    model = text_model(
        """(int64[1, n] ids, float[1, 5] shift, float[1, 5] sum) => (float[1, 5] scores, float[1, 5] total) {
            rows = Gather(table, ids)  added = ReduceSum<keepdims = 0>(rows, one)
            total = Add(sum, added)  scores = Sub(shift, total)
        }""",
        table=np.eye(5, dtype=np.float32),
        one=np.array([1]),
    )
    engine = tensorkiln.build(model, device=device, state={"sum": "total"})
    shifts = np.array([[0.1, 0.2, 0.3, 0.4, 0.5], [0.5, 0.4, 0.3, 0.2, 0.1]], np.float32)
    steps = engine.generate([[4, 2], [0]], max_new_tokens=3, inputs={"shift": shifts})
    assert list(steps) == [[3, 1], [1, 2], [0, 3]]
    with pytest.raises(ValueError, match="cannot fill the input 'shift'"):
        engine.generate([1], max_new_tokens=1)


@pytest.mark.parametrize(
    ("tokens", "settings", "cause"),
    [
        ([], {}, "at least one token"),
        ("hello", {}, "tokenise"),
        ([1.5], {}, "whole number"),
        ([-1], {}, "negative"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": -2}, "top_k"),
        ([1], {"inputs": {"attention_mask": np.ones((1, 1), np.int64)}}, "itself"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(tokens, settings, cause):
    with pytest.raises(ValueError, match=cause):
        tensorkiln.build(MODEL, device="reference").generate(tokens, max_new_tokens=1, **settings)


def test_a_model_without_a_cache_is_refused(lenet_engine):
    with pytest.raises(ValueError, match="keeps state"):
        tensorkiln.load(lenet_engine).generate([1], max_new_tokens=1)


def test_bench_times_the_first_token_and_the_rest(kiln, tmp_path):
    (model := tmp_path / "decoder.onnx").write_bytes(MODEL)
    report = kiln.json("bench", model, "--device=cpu", "--generate=4", "--prompt-length=9", "--iterations=2")
    assert (report["prompt_length"], report["new_tokens"]) == (9, 4)
    assert report["first_token_ms"] > 0 and report["tokens_per_second"] == pytest.approx(1000 / report["token_ms"])
