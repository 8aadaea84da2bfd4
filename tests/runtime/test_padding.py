"""`padding_mask`, against ONNX Runtime on the real positions."""

import numpy as np
import onnx
import pytest
from onnx_models import reloaded_and_exported
from padded_encoder import FORMS, VOCABULARY, WIDTH, assert_real_positions_match, encoder, feed_of, masks

import tensorkiln


@pytest.mark.parametrize("form", FORMS)
def test_real_positions_keep_their_answers_and_padding_is_zero(device, form):
    model = encoder(**FORMS[form])
    built = tensorkiln.build(model, device=device, padding_mask="mask", optimization_level=0)
    engine, exported = reloaded_and_exported(built)
    for length in [WIDTH] if "shape" in FORMS[form] else [WIDTH, 7, 70]:
        for feed in map(feed_of, masks(length)):
            assert_real_positions_match(list(engine.run(feed).values()), model, feed)
            assert_real_positions_match(exported.run(None, feed), model, feed)


@pytest.mark.parametrize("form", ["plain", "flattened"])
def test_every_matmul_runs_on_the_packed_tokens(tmp_path, form):
    tensorkiln.build(encoder(**FORMS[form]), device="cpu", padding_mask="mask", dump_ir=tmp_path)
    lines = min(tmp_path.glob("device-*")).read_text().splitlines()
    shapes = [line.partition(" = ")[0] for line in lines if " = MatMul" in line]
    assert len(shapes) == 3 and all("max(" in shape for shape in shapes), shapes


@pytest.mark.parametrize(
    "form",
    [{"pooling": "ReduceMean<keepdims = 0>(tokens, axis1)"}, {"masking": "Identity(raw)"}],
    ids=["mean", "unmasked"],
)
def test_a_model_that_reads_its_padding_is_refused(form):
    with pytest.raises(tensorkiln.Error, match=r"changes the output .* Build without padding_mask"):
        tensorkiln.build(encoder(**form), device="cpu", padding_mask="mask")


def test_a_model_that_gives_only_nan_cannot_be_checked():
    form = {"embedding": "found = Gather(vocabulary, ids)  words = Log(found)"}
    with pytest.raises(tensorkiln.Error, match=r"'tokens' has no finite .* Build without padding_mask"):
        tensorkiln.build(encoder(**form), device="cpu", padding_mask="mask")


def test_a_mask_that_is_no_input_is_refused():
    with pytest.raises(tensorkiln.Error, match=r"no input 'masks'.*mask"):
        tensorkiln.build(encoder(), device="cpu", padding_mask="masks")


def test_a_mask_of_another_shape_than_the_tokens_is_refused():
    engine = tensorkiln.build(encoder(**FORMS["a mask with sizes of its own"]), device="cpu", padding_mask="mask")
    with pytest.raises(tensorkiln.Error, match="one entry for each token"):
        engine.run({"ids": np.zeros((2, 6), np.int64), "mask": np.ones((1, 6), np.int64)})


def test_a_refit_and_int8_skip_padding_too():
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in encoder(seed=9).graph.initializer}
    weights = {name: array for name, array in weights.items() if name.startswith("w")}
    feed = feed_of(masks(40)[0])
    engine = tensorkiln.build(encoder(), device="cpu", padding_mask="mask")
    engine.refit(weights)
    assert_real_positions_match(list(engine.run(feed).values()), encoder(seed=9), feed)

    data = [{**feed, "ids": np.random.default_rng(seed).integers(0, VOCABULARY, (4, 40))} for seed in range(12)]
    engine = tensorkiln.build(encoder(), device="cpu", padding_mask="mask", precision="int8", calibration=data)
    assert "int8" in [layer.precision for layer in engine.layers]
    assert_real_positions_match(list(engine.run(feed).values()), encoder(), feed, atol=0.2)
    engine.refit(weights, calibration=data)
    assert_real_positions_match(list(engine.run(feed).values()), encoder(seed=9), feed, atol=0.2)
