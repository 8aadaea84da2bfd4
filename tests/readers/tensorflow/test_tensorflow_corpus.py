import gzip
import io
import tarfile
from collections import defaultdict

import numpy as np
import pytest

import tensorkiln
from tensorkiln import Input

UNSORTED = b"\n\x06sorted\x12\x02(\0"


def read_cases(corpus):
    """For each case: its graph, what its placeholders are fed, and its expected outputs."""
    names = [line.split("\t")[0] for line in (corpus / "tf_dl4j/index.tsv").read_text().splitlines()[1:]]
    files = defaultdict(dict)
    with tarfile.open(fileobj=io.BytesIO(gzip.decompress((corpus / "tf_dl4j/cases.tar.gz").read_bytes()))) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            path = member.name.removeprefix("cases/")
            case = max((name for name in names if path.startswith(name + "/")), key=len)
            files[case][path[len(case) + 1 :]] = archive.extractfile(member).read()
    return {
        case: (found["frozen_model.pb"], arrays_in(found, ".placeholder"), arrays_in(found, ".prediction"))
        for case, found in files.items()
    }


def arrays_in(files, kind):
    arrays = {}
    for path in (path for path in files if path.endswith(f"{kind}.csv")):
        stem = path.removesuffix(f"{kind}.csv")
        values = np.array([float({b"True": 1, b"False": 0}.get(word, word)) for word in files[path].split()])
        shape = [int(float(size)) for size in files[f"{stem}{kind}.shape"].split()]
        node, _, index = stem.rpartition(".")
        name = f"{node}:{index}" if index.isdigit() and node else f"{stem}:0"
        arrays[name] = values.reshape([] if shape == [0] and values.size == 1 else shape)
    return arrays


def constant_inputs(graph, device):
    """The values of the Const nodes that stand for a case's inputs."""
    values = {}
    for name in (f"{prefix}in_{i}:0" for prefix in ("", "import/") for i in range(4)):
        if b"\n%c%s\x12\x05Const" % (len(name) - 2, name[:-2].encode()) in graph:
            values |= tensorkiln.build(graph, device=device, outputs=[name]).run({})
    return values


def check(graph, feeds, expected, device):
    inputs = [Input(name, shape=value.shape) for name, value in feeds.items()]
    engine = tensorkiln.build(graph, device=device, inputs=inputs, outputs=list(expected), optimization_level=0)
    results = engine.run({spec.name: feeds[spec.name].astype(spec.dtype) for spec in engine.inputs})
    for name, value in expected.items():
        result = results[name].astype(float)
        assert result.shape == value.shape, name
        if UNSORTED in graph:  # TensorFlow leaves the order of such a TopK open, and ours is sorted.
            result, value = np.sort(result), np.sort(value)
        tolerance = 2e-3 if results[name].dtype == np.float16 else 1e-5
        # The recorded sums were rounded in float32, so their error follows the largest of them.
        rounding = 1e-6 * np.abs(value[np.isfinite(value)]).max(initial=0)
        np.testing.assert_allclose(result, value, rtol=tolerance, atol=max(tolerance, rounding), err_msg=name)


@pytest.mark.parametrize(("feed_constants", "target"), [(False, "reference"), (True, "cpu"), (True, "cuda")])
def test_dl4j_cases_pass_or_are_refused(corpus, feed_constants, target, request):
    """As saved, most cases fold to a constant. With their Const inputs fed, they reach the kernels."""
    device = request.getfixturevalue("cuda") if target == "cuda" else target
    cases, refused, wrong = read_cases(corpus), {}, {}
    for name, (graph, feeds, expected) in cases.items():
        try:
            check(graph, feeds | (constant_inputs(graph, "reference") if feed_constants else {}), expected, device)
        except tensorkiln.InvalidError as error:
            refused[name] = str(error)
        except AssertionError as error:
            wrong[name] = str(error)
    print(f"{len(cases) - len(refused) - len(wrong)} of {len(cases)} pass", refused)
    assert not wrong
    assert len(cases) == 471
    assert len(refused) <= 0.05 * len(cases), refused


@pytest.mark.parametrize(
    ("model", "offset"),
    [("two_cpu", 2), ("two_gpu_trt", 2), ("two_mkl", 2), ("two_tf2_cpu", 2), ("three", 3)],
)
def test_half_plus(corpus, model, offset):
    engine = tensorkiln.build(corpus / f"tf_serving/saved_model_half_plus_{model}")
    x = np.full([size if isinstance(size, int) else 3 for size in engine.inputs[0].shape], 5, np.float32)
    np.testing.assert_allclose(engine.run({"x": x})["y"].ravel(), 2.5 + offset)


def test_a_saved_model_without_variables(corpus):
    x = np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    engine = tensorkiln.build(corpus / "tf_serving/matrix_half_plus_two/1", inputs=[Input("x", shape=x.shape)])
    np.testing.assert_allclose(engine.run([x])["y"], x / 2 + 2)


def test_state_is_read_but_never_changed(corpus):
    model = corpus / "tf_serving/saved_model_counter"
    assert tensorkiln.build(model, signature="get_counter").run({})["output"] == 0
    with pytest.raises(ValueError, match="changes the variable"):
        tensorkiln.build(model, signature="incr_counter")


def test_signatures_are_listed_if_none_is_the_default(corpus):
    model = corpus / "tf_rust/regression_savedmodel"
    with pytest.raises(ValueError, match="one of: b, train, w"):
        tensorkiln.build(model)
    assert tensorkiln.build(model, signature="w").run({})["output"].shape == (1,)


def test_keras_3_classifier_reads_digits(corpus):
    images = np.frombuffer(
        gzip.decompress((corpus / "mnist/t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(
        gzip.decompress((corpus / "mnist/t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    (scores,) = (
        tensorkiln.build(corpus / "tf_mnist_espdl", optimization_level=0).run([images.reshape(-1, 784) / 255]).values()
    )
    assert (scores.argmax(1) == labels).mean() > 0.95


def test_an_old_placeholder_takes_the_users_shape(corpus):
    engine = tensorkiln.build(
        corpus / "tf_dl4j/lenet_frozen.pb", inputs=[Input("input", shape=(2, 784))], outputs=["output"]
    )
    assert engine.run([np.zeros((2, 784), np.float32)])["output:0"].shape[0] == 2


def test_audio_front_end_is_listed_and_cut_off(corpus):
    model = corpus / "tf_arm_kws/DS_CNN/DS_CNN_S.pb"
    with pytest.raises(ValueError, match=r"(?s)(?=.*DecodeWav)(?=.*AudioSpectrogram)(?=.*Mfcc)"):
        tensorkiln.build(model)
    engine = tensorkiln.build(model, inputs=[Input("Mfcc", shape=(1, 49, 10))])
    (scores,) = engine.run([np.ones((1, 49, 10), np.float32)]).values()
    assert scores.shape == (1, 12)
    assert scores.sum() == pytest.approx(1)
