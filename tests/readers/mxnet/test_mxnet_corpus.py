"""Public MXNet files, from before 0.9 to 1.9."""

import pytest
from recorded_exports import assert_matches, exports, recorded

import tensorkiln

CHECKPOINTS = ["mxnet_mtcnn/det1", "mxnet_mtcnn/det2"]
CHECKPOINTS += ["mxnet_mnist_mentalblood/mnist", "mxnet_mnist_mentalblood/fashion-mnist"]


@pytest.mark.parametrize("prefix", CHECKPOINTS)
def test_checkpoint_matches_mxnet(corpus, prefix, device):
    inputs, expected = recorded(exports("mxnet") / "corpus", prefix.split("/")[1])
    assert_matches(tensorkiln.build(corpus / prefix, device=device, optimization_level=0).run(inputs), expected, 5e-5)


def test_graphs_alone_lack_only_their_parameters(corpus):
    symbols = [*corpus.glob("mxnet_symbols/*/*.json"), corpus / "mxnet_upstream/save_000800.json"]
    assert len(symbols) == 6
    for symbol in symbols:
        with pytest.raises(ValueError, match="of its parameters, such as"):
            tensorkiln.build(symbol)


def test_arrays_without_names_are_refused(corpus):
    with pytest.raises(ValueError, match="6 arrays and 0 names"):
        tensorkiln.build(corpus / "mxnet_mtcnn/det1", params=corpus / "mxnet_upstream/legacy_ndarray.v0")
