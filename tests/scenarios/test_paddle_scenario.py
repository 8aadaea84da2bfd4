"""Paddle's ResNets with shape ranges and in INT8, and two public OCR classifiers."""

import numpy as np
import pytest
from recorded_exports import assert_matches, error_against_spread, exports, recorded

import tensorkiln
from tensorkiln import Input


# Small ones, in both forms. tests/frameworks runs the same tests on ResNet-50 and ResNet-18.
@pytest.fixture(params=["paddle", "paddle2"])
def paddle_resnet(request):
    return exports(request.param) / "resnet"


@pytest.fixture
def paddle_resnet_ptq(paddle_resnet):
    return paddle_resnet.with_name("resnet_ptq")


def standardised(logits):
    return (logits - logits.mean()) / logits.std()


def ranged(x):
    return Input("x", min=x[:1].shape, opt=x[:1].shape, max=x.shape)


SETTINGS = {
    "range": lambda x: {"inputs": [ranged(x)]},
    "pass disabled": lambda x: {"inputs": [ranged(x)], "disable_passes": ["dead_code_elimination_pass"]},
    "no CUDA graph": lambda x: {"inputs": [ranged(x)], "cuda_graph": False},
    "collected shapes": lambda x: {"inputs": [Input("x", samples=[x[:1], x[:2], x[:4]])]},
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_resnet(paddle_resnet, settings, device):
    inputs, expected = recorded(paddle_resnet)
    ((name, logits),) = expected.items()
    engine = tensorkiln.build(paddle_resnet, device=device, **SETTINGS[settings](inputs["x"]))
    assert np.abs(standardised(logits[:1]) - standardised(logits[1:2])).max() > 0.01
    # A shape's second run is the one that a GPU replays.
    for batch in (1, 1, 2, 4, 4):
        result = engine.run([inputs["x"][:batch]])[name]
        np.testing.assert_allclose(standardised(result), standardised(logits[:batch]), rtol=0, atol=1e-3)


def test_post_training_quantisation_runs_in_int8(paddle_resnet_ptq, device):
    inputs, expected = recorded(paddle_resnet_ptq)
    engine = tensorkiln.build(paddle_resnet_ptq, device=device)
    assert {layer.precision for layer in engine.layers if layer.op in ("Conv", "MatMul")} == {"int8"}
    (result,) = engine.run(inputs).values()
    # A value on the edge between two codes may take either, and a deep model magnifies that. Paddle's own answer to an
    # input that differs in its last bits shows by how much.
    noise = error_against_spread(expected["nudged"], expected["logits"])
    assert error_against_spread(result, expected["logits"]) < max(1.5 * noise, 0.02)


@pytest.mark.parametrize(
    ("form", "path"),
    [
        ("pir", "paddle_pir_ocr/PP-LCNet_x0_25_textline_ori"),
        ("legacy", "paddle_legacy_ocr/ch_ppocr_mobile_v2.0_cls_infer"),
    ],
)
def test_ocr_classifier(corpus, form, path, device):
    inputs, expected = recorded(exports("paddle") / "corpus", form)
    shapes = [Input("x", shape=(-1, *inputs["x"].shape[1:]))]
    engine = tensorkiln.build(corpus / path, device=device, inputs=shapes)
    assert_matches(engine.run(inputs), expected, 2e-5)
