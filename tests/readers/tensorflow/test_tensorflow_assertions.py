"""A model's Assert and CheckNumerics fail the runs that TensorFlow fails, and no others."""

import numpy as np
import pytest
from recorded_exports import assert_matches, exports, names_in, recorded

import tensorkiln

EXPORTS = exports("tensorflow")
FEATURES = EXPORTS / "checked_features"


def build_for(folder, **settings):
    return tensorkiln.build(folder / "model", outputs=list(recorded(folder)[1]), optimization_level=0, **settings)


@pytest.mark.parametrize("name", names_in("tensorflow", "checked"))
def test_a_run_that_tensorflow_refuses_is_an_error(name, device, caplog):
    engine = build_for(EXPORTS / name, device=device)
    assert "leaves out" not in caplog.text
    with pytest.raises(ValueError, match=r"assertion '.*' fails|found a NaN|not finite|out of range"):
        engine.run(recorded(EXPORTS / name, "refused")[0])
    inputs, expected = recorded(EXPORTS / name)
    assert_matches(engine.run(inputs), expected, 2e-5)


@pytest.mark.parametrize("name", ["on_data", "on_sizes", "numerics", "in_loop"])
def test_requests_may_still_be_joined(name):
    assert not build_for(EXPORTS / f"checked/{name}_saved", device="cpu").batching_problem


@pytest.mark.parametrize(("name", "count"), [("ops/idle_assertions", 2), ("checked_apart/after_loop_frozen", 1)])
def test_one_that_cannot_be_built_is_named(name, count, caplog):
    inputs, expected = recorded(EXPORTS / name)
    assert_matches(build_for(EXPORTS / name, device="cpu").run(inputs), expected)
    assert caplog.text.count("leaves out the assertion") == count


@pytest.mark.parametrize("signature", ["large", "unit"])
def test_fp16_takes_the_inputs_that_tensorflow_takes(signature, device):
    inputs, expected = recorded(FEATURES, signature)
    engine = tensorkiln.build(
        FEATURES / "model", signature=signature, device=device, precision="fp16", strict_types=True
    )
    np.testing.assert_allclose(engine.run(inputs)["y"], expected["y"], rtol=5e-3, atol=5e-3)


def test_a_weight_that_one_reads_can_be_refitted():
    inputs, expected = recorded(FEATURES, "large")
    engine = tensorkiln.build(FEATURES / "model", signature="large", device="cpu")
    engine.refit({"gain": np.full(16, 2e3, np.float32)})
    assert_matches(engine.run(inputs), {"y": 2 * expected["y"]})
    engine.refit({"gain": np.full(16, -1, np.float32)})
    with pytest.raises(ValueError, match="assert_positive"):
        engine.run(inputs)


def test_a_state_still_grows_in_place():
    engine = tensorkiln.build(FEATURES / "model", signature="stream", state={"past": "present"}, device="cpu")
    assert "Append" in [layer.op for layer in engine.layers]


@pytest.mark.parametrize("command", ["bench", "check"])
def test_a_command_says_that_the_refused_inputs_were_random(kiln, command):
    model = EXPORTS / "checked_apart/exact_saved/model"
    error = kiln(command, model, "--device=cpu", *["--against", model] * (command == "check"), status=1).stderr
    assert "random inputs" in error and "--input" in error
