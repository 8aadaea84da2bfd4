"""TensorFlow graphs in every precision, with fixed and open shapes, used at once and after saving."""

import numpy as np
import pytest
from recorded_exports import exports, recorded

import tensorkiln

EXPORTS = exports("tensorflow")
# For each graph: its convolutions and matrix products, and the most layers that it may end as at fixed shapes.
GRAPHS = {"two_towers": (4, 6), "lookup": (2, 8), "arithmetic": (1, 6)}
# The largest relative L2 error of a float output. Integer outputs are exact.
LIMITS = {"fp32": 1e-5, "fp16": 3e-3, "int8": 5e-2, "int8 live": 5e-2}
BATCH = 16


def products(engine):
    return [layer for layer in engine.layers if layer.op in ("Conv", "MatMul")]


def batches(arrays):
    return [{name: array[start : start + BATCH] for name, array in arrays.items()} for start in range(0, 64, BATCH)]


def assert_near(results, expected, limit):
    assert list(results) == list(expected)
    for name, value in expected.items():
        assert (results[name].dtype, results[name].shape) == (value.dtype, value.shape)
        if value.dtype.kind == "f":
            assert np.linalg.norm(results[name] - value) <= limit * np.linalg.norm(value), name
        else:
            np.testing.assert_array_equal(results[name], value)


@pytest.mark.parametrize("graph", GRAPHS)
def test_as_read_every_node_is_a_layer_of_its_own(graph, kiln):
    folder = EXPORTS / "scenarios" / graph
    inputs, expected = recorded(folder)
    passes = [entry["name"] for entry in kiln.json("passes")["passes"]]
    engine = tensorkiln.build(folder / "model", device="reference", disable_passes=passes)
    assert len(products(engine)) == GRAPHS[graph][0]
    assert len(engine.layers) > GRAPHS[graph][1]
    assert {len(layer.source_nodes) for layer in engine.layers} == {1}
    assert_near(engine.run(inputs), expected, LIMITS["fp32"])


@pytest.mark.parametrize("saved", [False, True], ids=["at once", "saved"])
@pytest.mark.parametrize("fixed", [True, False], ids=["fixed", "open"])
@pytest.mark.parametrize("mode", LIMITS)
@pytest.mark.parametrize("graph", GRAPHS)
def test_matches_tensorflow(graph, mode, fixed, saved, device, tmp_path):
    folder = EXPORTS / "scenarios" / graph
    inputs, expected = recorded(folder)
    feeds, answers = batches(inputs), batches(expected)
    precision = mode.split()[0]
    settings = {"int8": {"calibration": feeds}, "int8 live": {"calibration": "live", "calibration_iters": 9}}.get(
        mode, {}
    )
    settings["disable_passes"] = ["chain_fusion"]  # So that each product is a layer, and can be counted.
    if fixed:
        settings["inputs"] = [tensorkiln.Input(name, shape=array.shape) for name, array in feeds[0].items()]
    engine = tensorkiln.build(
        folder / "model", device=device, precision=precision, strict_types=True, optimization_level=0, **settings
    )

    if mode == "int8 live":
        for feed, answer in zip(feeds, answers, strict=True):
            assert engine.calibrating
            assert "int8" not in {layer.precision for layer in engine.layers}
            assert_near(engine.run(feed), answer, LIMITS["fp16"])
        engine.finish_calibration()
    assert not engine.calibrating
    if saved:
        engine.save(tmp_path / "engine.kiln")
        engine = tensorkiln.load(tmp_path / "engine.kiln")

    # Integers that become floats are never rounded to FP16. A CPU reports "fp32 (fp16 weights)".
    wanted = "fp32" if (graph, precision) == ("arithmetic", "fp16") else precision
    assert [wanted in layer.precision for layer in products(engine)] == [True] * GRAPHS[graph][0]
    assert "Transpose" not in {layer.op for layer in engine.layers}
    if precision == "fp32" and fixed:
        assert len(engine.layers) <= GRAPHS[graph][1]
    for feed, answer in zip(feeds, answers, strict=True):
        assert_near(engine.run(feed), answer, LIMITS[mode])
    if fixed:
        with pytest.raises(ValueError, match="64"):
            engine.run(inputs)
    else:
        assert_near(engine.run(inputs), expected, LIMITS[mode])


def test_fake_quantisation_gives_the_scales(device):
    folder = EXPORTS / "ops/quantised_network"
    inputs, expected = recorded(folder)
    engine = tensorkiln.build(folder / "model", device=device, precision="int8")
    assert [layer.precision for layer in products(engine)] == ["int8", "int8"]
    assert_near(engine.run(inputs), expected, 2e-3)
