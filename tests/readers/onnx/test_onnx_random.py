"""Random ops: their distributions, and what a seed repeats."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import one_node, parse, reloaded_and_exported

import tensorkiln

COUNT = 200_000
ZEROS = np.zeros(COUNT, np.float32)
NOISE = parse(
    """g (float[n] x) => (float[n] a, float[n] b, float[] rows) {
      a = RandomNormalLike(x)  b = RandomNormalLike(x)
      rows = Loop(two, "") <body = l (int64 i, bool c) => (bool d, float[] r) {
        d = Identity(c)  r = RandomUniform<shape=[5]>()
      }>
    }""",
    two=2,
)


def draws(engine, runs=3):
    return np.stack([np.concatenate([y.ravel() for y in engine.run([ZEROS[:5]]).values()]) for _ in range(runs)])


def assert_follows(numbers, cdf):
    """The Kolmogorov-Smirnov test, at a level of 1 in 10,000; and no correlation of neighbours."""
    assert np.abs(cdf(np.sort(numbers)) - np.arange(len(numbers)) / len(numbers)).max() < 2.23 / len(numbers) ** 0.5
    assert abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 4 / len(numbers) ** 0.5


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (11, np.float64), (10, np.float16)])
def test_the_distributions(device, code, dtype):
    model = parse(
        f"""g (float[n] x) => (float[] a, float[] b, float[] c, float[] d) {{
          a = RandomNormal<shape=[{COUNT}], mean=1.0, scale=2.0, dtype={code}>()
          b = RandomNormalLike<mean=1.0, scale=2.0, dtype={code}>(x)
          c = RandomUniform<shape=[{COUNT}], low=-1.0, high=3.0, dtype={code}>()
          d = RandomUniformLike<low=-1.0, high=3.0, dtype={code}>(x) }}"""
    )
    results = list(tensorkiln.build(model, device=device, seed=1).run([ZEROS]).values())
    assert {y.dtype for y in results} == {np.dtype(dtype)}
    for y in results[:2]:
        assert_follows(y.astype(float), np.vectorize(lambda v: (1 + math.erf((v - 1) / 2 / 2**0.5)) / 2))
    for y in results[2:]:
        assert_follows(y.astype(float), lambda v: (v + 1) / 4)


def assert_frequencies(counted, probabilities, count):
    assert np.all(np.abs(counted / count - probabilities) <= 4.5 * np.sqrt(probabilities * (1 - probabilities) / count))


def test_bernoulli_gives_one_with_its_probability(device):
    chances = np.float32([0, 0.1, 0.9, 1])
    x = np.tile(chances, (COUNT // 4, 1))
    y = tensorkiln.build(one_node("Bernoulli", x, dtype=9), device=device, seed=1).run([x])["y0"]
    assert y.dtype == bool
    assert_frequencies(y.sum(0), chances, len(x))


def test_multinomial_takes_unnormalised_log_probabilities(device):
    chances = np.float32([[0, 0.2, 0.5, 0.3], [0.01, 0.99, 0, 0]])
    with np.errstate(divide="ignore"):
        x = np.log(chances) + np.float32([[500], [-500]])
    y = tensorkiln.build(one_node("Multinomial", x, sample_size=50_000), device=device, seed=1).run([x])["y0"]
    assert (y.dtype, y.shape) == (np.int32, (2, 50_000))
    assert_frequencies(np.stack([np.bincount(row, minlength=4) for row in y]), chances, 50_000)


@pytest.mark.parametrize("seed", [None, 0])
def test_no_node_iteration_or_run_repeats_a_number(device, seed):
    numbers = draws(tensorkiln.build(NOISE, device=device, seed=seed), runs=5)
    assert len(np.unique(numbers)) >= numbers.size - (seed is None)


def test_a_seed_gives_one_sequence_on_every_device(device, tmp_path):
    expected = draws(tensorkiln.build(NOISE, device="reference", seed=7))
    engine = tensorkiln.build(NOISE, device=device, seed=7)
    engine.save(tmp_path / "engine")
    for same in engine, tensorkiln.load(tmp_path / "engine"), tensorkiln.load(tmp_path / "engine", seed=7):
        np.testing.assert_allclose(draws(same), expected, rtol=1e-6)
    assert not np.isin(draws(tensorkiln.load(tmp_path / "engine", seed=8)), expected).any()


def test_without_the_setting_only_a_nodes_own_seed_repeats():
    model = parse(
        "g (float[n] x) => (float[n] a, float[n] b) { a = RandomNormalLike<seed=3.0>(x)  b = RandomNormalLike(x) }"
    )
    first, second = (draws(tensorkiln.build(model)) for _ in range(2))
    np.testing.assert_array_equal(first[:, :5], second[:, :5])
    assert (first[:, 5:] != second[:, 5:]).all()


def test_threads_and_refits_draw_numbers_of_their_own(device):
    model = parse("g (float[n] x) => (float[n] y) { r = RandomNormalLike(x)  y = Mul(r, w) }", w=np.ones(5, np.float32))
    engine = tensorkiln.build(model, device=device, seed=1)
    with ThreadPoolExecutor(4) as pool:
        numbers = list(pool.map(lambda _: draws(engine), range(8)))
    engine.refit({"w": np.ones(5, np.float32)})
    assert len(np.unique(np.concatenate([*numbers, draws(engine)]), axis=0)) == 27


@pytest.mark.parametrize("warm_runs", [0, 3])
def test_each_replay_of_the_callers_cuda_graph_draws_anew(cuda, warm_runs):
    torch = pytest.importorskip("torch")
    model, x = one_node("RandomUniformLike", ZEROS), torch.from_numpy(ZEROS).cuda()
    engine, graph = tensorkiln.build(model, device=cuda, seed=1), torch.cuda.CUDAGraph()
    seen = [engine.run([x])["y0"].cpu() for _ in range(warm_runs)]
    with torch.cuda.graph(graph):
        y = engine.run([x])["y0"]
    for _ in range(3):
        graph.replay()
        seen.append(y.cpu())
    assert len(torch.stack(seen).unique(dim=0)) == warm_runs + 3


def test_an_export_draws_too():
    _, exported = reloaded_and_exported(tensorkiln.build(NOISE))
    a, _, rows = exported.run(None, {"x": ZEROS})
    assert (round(a.std(), 1), rows.shape) == (1, (2, 5))


def test_excluded_nodes_draw_numbers_of_their_own():
    model = parse("g (float[n] x) => (float[n] a, float[n] b) { a = RandomNormalLike(x)  b = RandomNormalLike(x) }")
    numbers = draws(tensorkiln.build(model, fallback="onnxruntime", exclude=["RandomNormalLike"]))
    assert (numbers[:, :5] != numbers[:, 5:]).all()
