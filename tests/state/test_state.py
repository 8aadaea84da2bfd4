"""`Engine.state`: caches that grow in place, and states of any other kind."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from tiny_decoders import VOCABULARY, Oracle, decoder, step_inputs

import tensorkiln

FORMS = {
    "masked": {},
    "unmasked": {"start": "counted"},
    "sliced": {"start": "sliced"},
    "unfused": {"unfused": True},
}
RECURRENT = """(float[n, 4] x, float[2, ?, 4] memory) => (float[?, 4] y, float[2, ?, 4] next) {
    product = MatMul(x, w)  sum = Add(memory, product)  next = Tanh(sum)  y = ReduceSum<keepdims = 0>(next, zero)
}"""
WINDOW = """(float[1, n] x, float[1, kept] recent) => (float[1, 1] y, float[1, ?] next) {
    all = Concat<axis = 1>(recent, x)  next = Slice(all, start, end, one)  y = ReduceSum(next, one)
}"""


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, shape)


def feed(engine, state, text):
    names = [spec.name for spec in engine.inputs]
    return engine.run(step_inputs(names, text, state.length), state=state)["logits"]


@pytest.fixture
def recurrent(text_model):
    w = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    return text_model(RECURRENT, w=w, zero=np.array([0]))


def by_hand(model, chunks, name, start):
    session, results = onnxruntime.InferenceSession(model), []
    for x in chunks:
        y, start = session.run(None, {"x": x, name: start})
        results.append(y)
    return results


@pytest.mark.parametrize("form", FORMS)
def test_a_cache_gives_the_logits_of_the_whole_text(device, form):
    model = decoder(**FORMS[form])
    engine = tensorkiln.build(model, device=device, optimization_level=0)
    text, state = tokens(2, 270), engine.state()
    # The cache outgrows its first capacity on the way.
    parts = [feed(engine, state, part) for part in np.split(text, [250, 251, 254, 258, 259, 260], axis=1)]
    np.testing.assert_allclose(np.concatenate(parts, 1), Oracle(model).logits(text), atol=2e-4)
    assert state.length == 270
    assert [layer.op for layer in engine.layers].count("Concat") == 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("form", FORMS)
def test_without_a_state_the_caller_gives_and_takes_the_cache(device, form, precision):
    model = decoder(**FORMS[form])
    oracle, engine = Oracle(model), tensorkiln.build(model, device=device, precision=precision, optimization_level=0)
    feeds = step_inputs(oracle.names, tokens(2, 3), 5)
    rng = np.random.default_rng(1)
    feeds |= {name: rng.normal(size=(2, 2, 5, 16)).astype(np.float32) for name in oracle.names if name not in feeds}
    results = engine.run(feeds)
    assert list(results) == [each.name for each in oracle.session.get_outputs()]
    for actual, expected in zip(results.values(), oracle.session.run(None, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 if precision == "fp32" else 0.05)


@pytest.mark.parametrize("form", ["masked", "unmasked"])
def test_a_long_half_precision_cache(device, form):
    """On a GPU, so many keys are split across blocks."""
    model, text = decoder(**FORMS[form]), tokens(1, 640)
    engine = tensorkiln.build(model, device=device, precision="fp16", strict_types=True)
    state = engine.state(max_length=2000)
    parts = [feed(engine, state, part) for part in np.split(text, [1, 2, 636, 637, 638], axis=1)]
    np.testing.assert_allclose(np.concatenate(parts, 1), Oracle(model).logits(text), atol=0.1)
    assert {layer.precision for layer in engine.layers if layer.op == "Attention"} == {"fp16"} or device == "cpu"


@pytest.mark.parametrize("form", ["masked", "unmasked", "sliced"])
def test_the_layers_do_not_depend_on_the_length_of_the_past(device, form):
    engine = tensorkiln.build(decoder(**FORMS[form]), device=device, optimization_level=0)
    prelude, rest = engine.segments
    assert not {"MatMul", "Attention"} & {layer.op for layer in engine.layers[: prelude.layer_count]}
    assert "length of the past" in rest.reason


@pytest.mark.parametrize("settings", [{}, {"exclude": ["LayerNormalization"], "min_segment_size": 0}])
def test_a_refused_run_changes_nothing(device, settings):
    model, text = decoder(), tokens(1, 8)
    engine = tensorkiln.build(model, device=device, optimization_level=0, **settings)
    state = engine.state(max_length=8)
    with pytest.raises(ValueError, match="max_length of 8"):
        feed(engine, state, tokens(3, 9))
    feed(engine, state, text[:, :6])
    for wrong, cause in ((tokens(1, 3), "max_length of 8"), ([[VOCABULARY]], "out of range"), (tokens(2, 1), "batch")):
        with pytest.raises(ValueError, match=cause):
            feed(engine, state, wrong)
    assert state.length == 6
    np.testing.assert_allclose(feed(engine, state, text[:, 6:]), Oracle(model).logits(text)[:, 6:], atol=1e-4)


def test_copies_part_and_a_reset_starts_again(device):
    model, text = decoder(), tokens(1, 9)
    engine, expected = tensorkiln.build(model, device=device, optimization_level=0), Oracle(model).logits(text)
    state = engine.state()
    feed(engine, state, text[:, :5])
    first, second = state.copy(), copy.deepcopy(state)
    feed(engine, state, tokens(1, 7, seed=1))
    for twin in (first, second):
        np.testing.assert_allclose(feed(engine, twin, text[:, 5:]), expected[:, 5:], atol=1e-4)
    state.reset()
    assert state.length == 0
    np.testing.assert_allclose(feed(engine, state, np.tile(text, (3, 1)))[2:], expected, atol=1e-4)


def test_many_states_run_from_many_threads(device):
    model, texts = decoder(), tokens(6, 20)
    engine = tensorkiln.load(tensorkiln.build(model, device=device, optimization_level=0).serialize())

    def stream(text):
        state = engine.state()
        return np.concatenate([feed(engine, state, [token]) for token in text], 1)

    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(
            np.concatenate(list(pool.map(stream, texts))), Oracle(model).logits(texts), atol=1e-4
        )


def test_a_state_outlives_a_refit(device):
    old, text = decoder(), tokens(1, 6)
    engine = tensorkiln.build(old, device=device, optimization_level=0)
    state = engine.state()
    feed(engine, state, text[:, :4])
    engine.refit({"head": np.zeros((32, VOCABULARY), np.float32)})
    assert not feed(engine, state, text[:, 4:]).any()
    assert state.length == 6


def test_a_recurrent_state_starts_as_zeros(device, recurrent):
    engine = tensorkiln.build(recurrent, device=device, state={"memory": "next"})
    engine = tensorkiln.load(engine.serialize())
    assert engine.state_pairs == {"memory": "next"}
    chunks = np.random.default_rng(1).normal(size=(5, 3, 4)).astype(np.float32)
    expected = by_hand(recurrent, chunks, "memory", np.zeros((2, 3, 4), np.float32))
    state = engine.state()
    for _ in range(2):
        results = [engine.run({"x": x} if i % 2 else [x], state=state) for i, x in enumerate(chunks)]
        assert [list(each) for each in results] == [["y"]] * 5
        np.testing.assert_allclose([each["y"] for each in results], expected, atol=1e-5)
        state.reset()


def test_a_context_runs_on_its_state(device, recurrent):
    engine = tensorkiln.build(recurrent, device=device, state={"memory": "next"})
    chunks = np.random.default_rng(1).normal(size=(4, 3, 4)).astype(np.float32)
    context = engine.context(state=(state := engine.state()))
    context.bind("x", x := np.empty((3, 4), np.float32))
    context.bind("y", y := np.empty((3, 4), np.float32))
    assert context.output_shape("y") == (3, 4)
    for turn, expected in enumerate(by_hand(recurrent, chunks, "memory", np.zeros((2, 3, 4), np.float32))):
        x[:] = chunks[turn]
        context.warmup({})
        if turn == 2:
            y[:] = engine.run([x], state=state)["y"]
        else:
            context.enqueue()
            context.synchronize()
        np.testing.assert_allclose(y, expected, atol=1e-5)
    for name in ("memory", "next"):
        with pytest.raises(ValueError, match="part of this context's state"):
            context.bind(name, np.zeros((2, 3, 4), np.float32))


def test_a_window_grows_until_it_slides(device, text_model):
    model = text_model(WINDOW, start=np.array([-5]), end=np.array([2**62]), one=np.array([1]))
    engine = tensorkiln.build(model, device=device, state={"recent": "next"})
    chunks, state = np.arange(8, dtype=np.float32).reshape(4, 1, 2), engine.state()
    lengths = []
    for x, expected in zip(chunks, by_hand(model, chunks, "recent", np.zeros((1, 0), np.float32)), strict=True):
        assert engine.run([x], state=state)["y"] == expected
        lengths.append(state.length)
    assert lengths == [2, 4, 5, 5]


def test_a_state_that_only_long_inputs_extend_starts_empty(device, text_model):
    model = text_model(
        """(float[1, n] x, float[1, kept] past) => (float[1, 1] y, float[1, ?] next) {
            tail = Slice(x, start, end, one)  next = Concat<axis = 1>(past, tail)  y = ReduceMean(next, one)
        }""",
        start=np.array([100]),
        end=np.array([2**62]),
        one=np.array([1]),
    )
    engine = tensorkiln.build(model, device=device, state={"past": "next"})
    assert engine.run([np.ones((1, 103), np.float32)], state=(state := engine.state()))["y"] == 1
    assert state.length == 3


def test_a_state_starts_at_the_size_that_every_run_gives_it(text_model):
    text = "(float[1, 3] x, float[1, k] past) => (int64[2] y, float[1, 3] next) { y = Shape(past)  next = Abs(x) }"
    engine = tensorkiln.build(text_model(text), device="cpu", state={"past": "next"})
    assert engine.run([np.ones((1, 3), np.float32)], state=engine.state())["y"].tolist() == [1, 3]


def test_a_first_shape_that_nothing_decides_is_refused(text_model):
    model = text_model(
        """(float[4] x, float[k] past) => (float[4] y, float[?] next) {
            y = Abs(x)  next = Slice(past, zero, end, zero, two)
        }""",
        zero=np.array([0]),
        end=np.array([2**62]),
        two=np.array([2]),
    )
    engine = tensorkiln.build(model, device="cpu", state={"past": "next"})
    with pytest.raises(ValueError, match="first shape of the state 'past'"):
        engine.run([np.ones(4, np.float32)], state=engine.state())


def test_what_is_refused(recurrent):
    for pairs, cause in (
        ({"memry": "next"}, "no input 'memry'"),
        ({"memory": "nxt"}, "no output 'nxt'"),
        ({"memory": "y"}, "cannot feed the input 'memory'"),
    ):
        with pytest.raises(ValueError, match=cause):
            tensorkiln.build(recurrent, device="cpu", state=pairs)
    with pytest.raises(ValueError, match="keeps no state"):
        tensorkiln.build(recurrent, device="cpu").state()
    engine, other = (tensorkiln.build(recurrent, device="cpu", state={"memory": "next"}) for _ in range(2))
    x, state = np.ones((1, 4), np.float32), other.state()
    for call in (lambda: engine.run([x], state=state), lambda: engine.context(state=state)):
        with pytest.raises(ValueError, match="another engine"):
            call()
    with pytest.raises(ValueError, match="comes from the state"):
        other.run({"x": x, "memory": np.zeros((2, 1, 4), np.float32)}, state=state)
    with pytest.raises(ValueError, match=r"Engine\.state"):
        other.run([x], state={})
    with pytest.raises(ValueError, match="at least 1"):
        other.state(max_length=0)
    assert other.run([x], state=state)["y"].shape == (1, 4)


def test_a_copy_holds_every_byte_of_a_state_that_has_filled_its_memory(device, text_model):
    model = text_model(WINDOW, start=np.array([-64]), end=np.array([2**62]), one=np.array([1]))
    engine = tensorkiln.build(model, device=device, state={"recent": "next"})
    chunks, state = np.random.default_rng(0).normal(size=(12, 1, 8)).astype(np.float32), engine.state()
    expected = by_hand(model, chunks, "recent", np.zeros((1, 0), np.float32))
    for turn, x in enumerate(chunks):
        np.testing.assert_allclose(engine.run([x], state=state)["y"], expected[turn], atol=1e-5)
        if turn == 1:
            state = state.copy()


BUFFERS = {
    "whole_frames": """length = Shape<start = 1>(all)  rest = Mod(length, four)  cut = Sub(length, rest)
        y = Slice(all, zero, cut, one)  next = Slice(all, cut, length, one)""",
    "last_chunk": "y = Identity(all)  next = Identity(x)",
    "by_data": """y = Identity(all)  least = ReduceMin<keepdims = 0>(x, one)  wide = Cast<to = 7>(least)
        cut = Mod(wide, four)  next = Slice(all, zero, cut, one)""",
    "same_length": "y = Identity(all)  cut = Shape<start = 1>(recent)  next = Slice(all, zero, cut, one)",
}


def buffer_model(text_model, kind):
    text = f"""(float[1, n] x, float[1, kept] recent) => (float[1, ?] y, float[1, ?] next) {{
        all = Concat<axis = 1>(recent, x)  {BUFFERS[kind]}
    }}"""
    return text_model(text, zero=np.array([0]), one=np.array([1]), four=np.array([4]))


@pytest.mark.parametrize("kind", ["whole_frames", "last_chunk", "by_data"])
def test_a_buffer_starts_empty_and_may_become_so_again(device, text_model, kind):
    model = buffer_model(text_model, kind)
    engine = tensorkiln.build(model, device=device, state={"recent": "next"})
    chunks, state = np.split(np.arange(1, 21, dtype=np.float32)[None], [3, 8, 8 + 3, 13], axis=1), engine.state()
    for x, expected in zip(chunks, by_hand(model, chunks, "recent", np.zeros((1, 0), np.float32)), strict=True):
        np.testing.assert_array_equal(engine.run([x], state=state)["y"], expected, strict=True)


def test_a_buffer_whose_length_nothing_gives_is_refused(text_model):
    engine = tensorkiln.build(buffer_model(text_model, "same_length"), device="cpu", state={"recent": "next"})
    with pytest.raises(ValueError, match="Fix its sizes"):
        engine.run([np.ones((1, 3), np.float32)], state=engine.state())
