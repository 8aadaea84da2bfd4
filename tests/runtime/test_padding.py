"""`padding_mask`, against ONNX Runtime on the real positions."""

import numpy as np
import onnx
import pytest
from onnx_models import normal, oracle, reloaded_and_exported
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


POOLINGS = {
    "maximum": "ReduceMax<keepdims = 0>(chosen, axis1)",
    "maximum after a sum": "ReduceMax<keepdims = 0>(lowered, axis1)",
    "softmax": "ReduceSum<keepdims = 0>(weighted, axis1)",
    "first": "Gather<axis = 1>(tokens, zero)",
    "last": "Gather<axis = 1>(tokens, minus_one)",
    "last real": "GatherND<batch_dims = 1>(tokens, last_real)",
}
BEFORE_POOLING = """spaces = Unsqueeze(low, axis2)  lowered = Add(tokens, spaces)
    is_real = Cast<to = 9>(shares)  chosen = Where(is_real, tokens, lowest)
    attention = Softmax<axis = 1>(lowered)  weighted = Mul(attention, tokens)
    zero = Constant<value_int = 0>()  minus_one = Constant<value_int = -1>()
    counts = ReduceSum(mask, axis1)  last_real = Add(counts, minus_one)"""


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling_is_right_wherever_the_padding_is(device, pooling):
    model = encoder(before_pooling=BEFORE_POOLING, pooling=POOLINGS[pooling])
    engine = tensorkiln.build(model, device=device, padding_mask="mask", optimization_level=0)
    for feed in map(feed_of, masks(WIDTH)):
        (tokens, pooled), actual = oracle(model).run(None, feed), engine.run(feed)
        is_real, has_tokens = feed["mask"][..., None], feed["mask"].any(axis=1)
        np.testing.assert_allclose(actual["tokens"], tokens * is_real, atol=2e-5)
        np.testing.assert_allclose(actual["pooled"][has_tokens], pooled[has_tokens], atol=2e-5)
        # All of a row with no token has had -10000 added, which leaves three decimals.
        np.testing.assert_allclose(actual["pooled"][~has_tokens], pooled[~has_tokens], rtol=1e-3, atol=1e-2)


MEAN = "ReduceMean<keepdims = 0>(tokens, axis1)"


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ({"pooling": MEAN}, {"dims": {"length": (1, 1, 64)}}),
        ({"pooling": MEAN, "shape": "1, 2", "mask_shape": "1, 2"}, {}),
        ({"before_pooling": "start = Slice(tokens, axis0, axis2, axis1)", "pooling": "Flatten(start)"}, {}),
        (
            {
                "before_pooling": f"all = ReduceSum<keepdims = 0>(kept, axis1)  huge = Mul(all, lowest) mean = {MEAN}",
                "pooling": "Concat<axis = 1>(huge, mean)",
            },
            {},
        ),
        (
            {
                "before_pooling": "late = Constant<value_ints = [20]>()  tail = Slice(tokens, late, count, axis1)",
                "pooling": "ReduceSum<keepdims = 0>(tail, axis1)",
            },
            {},
        ),
    ],
    ids=["tuned for one token", "two tokens", "the first two", "beside large values", "from the twentieth"],
)
def test_reads_of_padding_that_one_mask_would_miss_are_refused(form, settings):
    with pytest.raises(tensorkiln.Error, match="changes the output 'pooled'"):
        tensorkiln.build(encoder(**form), device="cpu", padding_mask="mask", **settings)


def test_tokens_may_be_on_any_axis_of_an_output():
    model, feed = encoder(pooling="Transpose<perm = [0, 2, 1]>(tokens)"), feed_of(masks(9)[2])
    turned = tensorkiln.build(model, device="cpu", padding_mask="mask").run(feed)["pooled"]
    np.testing.assert_allclose(turned, oracle(model).run(["pooled"], feed)[0] * feed["mask"][:, None], atol=2e-5)


def test_the_first_token_may_be_added_to_every_other():
    model = encoder(dense="first = Slice(n, axis0, axis1, axis1)  both = Add(n, first)  wide = MatMul(both, wd)")
    engine = tensorkiln.build(model, device="cpu", padding_mask="mask")
    for feed in map(feed_of, masks(9)):
        assert_real_positions_match(list(engine.run(feed).values()), model, feed)


def test_a_refit_is_refused_if_its_weights_read_the_padding():
    model = encoder(before_pooling=f"mean = {MEAN}", pooling="MatMul(mean, head)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((WIDTH, 8), np.float32), "head"))
    engine = tensorkiln.build(model, device="cpu", padding_mask="mask")
    with pytest.raises(tensorkiln.Error, match=r"with the new weights.* changes the output 'pooled'"):
        engine.refit({"head": normal(WIDTH, 8)})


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


def test_an_fp8_engine_exports_its_packing():
    feed = feed_of(masks(40)[0])
    data = [{**feed, "ids": np.random.default_rng(seed).integers(0, VOCABULARY, (4, 40))} for seed in range(12)]
    engine = tensorkiln.build(encoder(), device="cpu", padding_mask="mask", precision="fp8", calibration=data)
    assert "fp8" in "".join(layer.precision for layer in engine.layers)
    assert_real_positions_match(reloaded_and_exported(engine)[1].run(None, feed), encoder(), feed, atol=0.3)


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
