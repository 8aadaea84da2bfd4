"""A trained LeNet-5 checkpoint, and Gluon's pre-activation ResNet at batch 32."""

import gzip
import json

import numpy as np
import pytest
from recorded_exports import exports, recorded

import tensorkiln

LIMITS = [("fp32", 1e-4, 1e-4), ("fp16", 1e-2, 1e-1)]


@pytest.fixture
def resnet_v2():
    """A small one. tests/frameworks runs the same test on resnet50_v2."""
    return exports("mxnet") / "resnet_v2"


def test_lenet5_scores_as_in_mxnet(corpus, device):
    if device == "reference":
        pytest.skip("10,000 images take the reference back end a minute")
    images, labels = (
        np.frombuffer(gzip.decompress((corpus / "mnist" / name).read_bytes()), np.uint8, offset=header)
        for name, header in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    images = images.reshape(-1, 1, 28, 28).astype(np.float32) / 255
    folder = exports("mxnet") / "lenet5"
    inputs = [tensorkiln.Input("data", shape=(-1, 1, 28, 28))]
    engine = tensorkiln.build(folder / "model", device=device, inputs=inputs, max_batch_size=128)
    scores = [engine.run([images[start : start + 128]])["softmax_output"] for start in range(0, len(images), 128)]
    in_mxnet = json.loads((folder / "score.json").read_text())["correct"]
    assert in_mxnet > 9500
    assert abs((np.concatenate(scores).argmax(1) == labels).sum() - in_mxnet) <= 1


@pytest.mark.parametrize(("precision", "rtol", "atol"), LIMITS)
def test_resnet_v2(resnet_v2, device, precision, rtol, atol):
    inputs, expected = recorded(resnet_v2)
    shapes = [tensorkiln.Input("data", shape=inputs["data"].shape)]
    engine = tensorkiln.build(resnet_v2, device=device, precision=precision, inputs=shapes)
    ((name, logits),) = expected.items()
    assert len(logits) == 32
    assert not np.allclose(logits, logits.mean(0), rtol, atol)
    np.testing.assert_allclose(engine.run(inputs)[name], logits, rtol, atol)
