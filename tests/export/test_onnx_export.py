"""Exported engines pass ONNX's checker, and ONNX Runtime's results on them are ours."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln


def tokens(*shape):
    return np.random.default_rng(shape).integers(0, 50, shape)


CONVOLUTIONS = parse(
    """g (float[n,8,h,w] x) => (float[n,10] y, float[n,4,?,?] mask) {
      a = Conv<pads=[1,1,1,1]>(x, w1, b1)  ar = Relu(a)
      b = Conv<pads=[1,1,1,1], group=16>(ar, w2)  bs = Sigmoid(b)  br = Mul(b, bs)
      c = Conv(br, w3, b1)  sum = Add(c, ar)  cr = Relu(sum)
      pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(cr)
      d = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(cr, w4)  dr = Relu(d)
      both = Concat<axis=1>(pooled, dr)
      large = Resize(both, "", twice)
      mask = Conv<pads=[1,1,1,1]>(large, w5)
      mean = GlobalAveragePool(both)  flat = Flatten(mean)
      y = Gemm<transB=1>(flat, w6, b6)
    }""",
    w1=normal(16, 8, 3, 3) * 0.1,
    b1=normal(16),
    w2=normal(16, 1, 3, 3) * 0.3,
    w3=normal(16, 16, 1, 1) * 0.2,
    w4=normal(16, 16, 3, 3) * 0.1,
    w5=normal(4, 32, 3, 3) * 0.1,
    w6=normal(10, 32) * 0.2,
    b6=normal(10),
    opset=21,
    twice=np.float32([1, 1, 2, 2]),
)

ENCODER = parse(
    """g (int64[n,s] ids) => (float[n,s,32] y) {
      x = Gather(table, ids)
      q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
      qh = Reshape(q, heads)  kh = Reshape(k, heads)  vh = Reshape(v, heads)
      qt = Transpose<perm=[0,2,1,3]>(qh)  kt = Transpose<perm=[0,2,3,1]>(kh)  vt = Transpose<perm=[0,2,1,3]>(vh)
      scores = MatMul(qt, kt)  scaled = Div(scores, four)  p = Softmax(scaled)  mixed = MatMul(p, vt)
      back = Transpose<perm=[0,2,1,3]>(mixed)  merged = Reshape(back, flat)
      sum = Add(merged, x)  normed = LayerNormalization(sum, gamma, beta)
      up = MatMul(normed, wq)  biased = Add(up, beta)  active = Gelu(biased)  y = MatMul(active, wk)
    }""",
    opset=21,
    table=normal(50, 32),
    **{name: normal(32, 32, seed=i) * 0.2 for i, name in enumerate(("wq", "wk", "wv"))},
    heads=[0, 0, 2, 16],
    flat=[0, 0, 32],
    four=np.float32(4),
    gamma=normal(32),
    beta=normal(32, seed=1),
)

MODELS = {
    "convolutions": (CONVOLUTIONS, [{"x": normal(4, 8, 12, 16)}, {"x": normal(1, 8, 6, 10)}]),
    "encoder": (ENCODER, [{"ids": tokens(*shape)} for shape in ((4, 30), (1, 3))]),
}


def exported(engine, folder):
    engine.export_onnx(folder / "out.onnx")
    model = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def assert_same_results(engine, model, feeds, error):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Its own 8-bit kernels saturate on some CPUs.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert [each.name for each in session.get_outputs()] == [spec.name for spec in engine.outputs]
    for feed in feeds:
        for ours, theirs in zip(engine.run(feed).values(), session.run(None, feed), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert np.linalg.norm(ours.astype(float) - theirs) <= error * np.linalg.norm(ours)


def allowed_error(engine, feed, source, **settings):
    """Runtimes round floats differently. In an INT8 model that moves a few values by a step, and deeper layers then
    round differently too, so the two differ as two draws of the quantisation noise do: by sqrt(2) of it."""
    exact = tensorkiln.build(source, device="cpu", optimization_level=0, **settings).run(feed)
    return 2**0.5 * max(np.linalg.norm(y - exact[name]) / np.linalg.norm(y) for name, y in engine.run(feed).items())


def weight_types(model):
    return {tensor.data_type for tensor in model.graph.initializer if np.prod(tensor.dims) > 300}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("fp16", 3e-3), ("int8", 3e-3)])
def test_each_precision(tmp_path, name, precision, error):
    source, feeds = MODELS[name]
    data = {"calibration": feeds[:1]} if precision == "int8" else {}
    engine = tensorkiln.build(source, device="reference", precision=precision, **data)
    model = exported(engine, tmp_path)
    if (name, precision) == ("encoder", "int8"):  # The convolutions have no FP16 between their layers.
        error = allowed_error(engine, feeds[0], source)
    assert_same_results(engine, model, feeds, error)
    wanted = {"fp32": onnx.TensorProto.FLOAT, "fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}
    assert wanted[precision] in weight_types(model)
    assert any(node.op_type == "Softmax" for node in model.graph.node) == (name == "encoder")


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("fp16", 1e-2), ("int8", None)])
@pytest.mark.parametrize(
    ("path", "name", "shape"),
    [
        ("tf_arm_kws/DS_CNN/DS_CNN_S.pb", "Mfcc", (1, 49, 10)),
        ("mxnet_mtcnn/det1", "data", (2, 3, 30, 41)),
        ("paddle_legacy_ocr/ch_ppocr_mobile_v2.0_cls_infer", "x", (16, 3, 48, 32)),
    ],
)
def test_the_other_source_formats(tmp_path, corpus, path, name, shape, precision, error):
    x = normal(*shape)
    data = {"calibration": [[x]]} if precision == "int8" else {}
    inputs = [tensorkiln.Input(name, shape=shape)]
    engine = tensorkiln.build(
        corpus / path, device="cpu", inputs=inputs, precision=precision, optimization_level=0, **data
    )
    error = error or allowed_error(engine, [x], corpus / path, inputs=inputs)
    assert_same_results(engine, exported(engine, tmp_path), [{engine.inputs[0].name: x}], error)


def test_int8_differs_only_where_a_value_moves_by_a_step(tmp_path):
    source, (feed, _) = MODELS["encoder"]
    engine = tensorkiln.build(source, device="reference", precision="int8", calibration=[feed])
    ours, (theirs,) = engine.run(feed)["y"], oracle(exported(engine, tmp_path)).run(None, feed)
    by_token = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(ours, axis=-1)
    assert np.median(by_token) < 1e-5


def test_int8_takes_the_form_that_tensorrt_reads(tmp_path):
    source, feeds = MODELS["convolutions"]
    engine = tensorkiln.build(source, device="reference", precision="int8", calibration=feeds[:1])
    graph = exported(engine, tmp_path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {name: node.op_type for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type.endswith("uantizeLinear"):
            assert constants[node.input[2]].dtype == np.int8
            assert not constants[node.input[2]].any()
        elif node.op_type != "Shape":
            assert "QuantizeLinear" not in map(producers.get, node.input)
    quantised = [node for node in graph.node if [*map(producers.get, node.input)] == ["DequantizeLinear"] * 2]
    layers = Counter((layer.op, layer.precision) for layer in engine.layers)
    assert sum(node.op_type == "Conv" for node in quantised) == layers["Conv", "int8"] > 0


def test_bfloat16_passes_the_checker_and_reads_back(tmp_path):
    source, feeds = MODELS["convolutions"]
    engine = tensorkiln.build(source, device="reference", precision="bf16")
    model = exported(engine, tmp_path)
    assert weight_types(model) == {onnx.TensorProto.BFLOAT16}
    again = tensorkiln.build(model, device="reference")
    np.testing.assert_allclose(again.run(feeds[0])["y"], engine.run(feeds[0])["y"], atol=0.05)


@pytest.mark.parametrize(("name", "largest"), [("FLOAT4E2M1", 6), ("FLOAT8E4M3FNUZ", 240), ("FLOAT8E5M2FNUZ", 57344)])
def test_small_floats_get_an_opset_in_which_they_saturate(tmp_path, name, largest):
    to = onnx.TensorProto.DataType.Value(name)
    source = parse(f"g (float[3] x) => (float[3] y) {{ small = Cast<to={to}>(x)  y = Cast<to=1>(small) }}", opset=24)
    engine = tensorkiln.build(source, device="reference")
    model = exported(engine, tmp_path)
    assert model.opset_import[0].version == (23 if name == "FLOAT4E2M1" else 24)
    feed = {"x": np.float32([1.5, np.inf, -np.inf])}
    for runner in (engine, tensorkiln.build(model, device="reference")):
        assert runner.run(feed)["y"].tolist() == [1.5, largest, -largest]


def test_a_bfloat16_top_k_passes_the_checker(tmp_path):
    source = parse("g (bfloat16[5] x) => (bfloat16[2] y, int64[2] at) { y, at = TopK(x, k) }", opset=24, k=[2])
    assert "TopK" in {
        node.op_type for node in exported(tensorkiln.build(source, device="reference"), tmp_path).graph.node
    }


def test_control_flow_and_sizes_found_at_run_time(tmp_path):
    source = parse(
        """g (float[n] x, bool c) => (float[?] y, int64[1,?] found) {
          r = Relu(x)
          found = NonZero(r)
          y = If(c) <then_branch = t () => (float[?] a) { a = Concat<axis=0>(x, r) },
                     else_branch = e () => (float[?] b) {
            b = Loop(three, "", x) <body = l (int64 i, bool go, float[n] v) => (bool on, float[n] u) {
              on = Identity(go)  u = Add(v, r) }> }>
        }""",
        three=3,
    )
    engine = tensorkiln.build(source, device="reference")
    feeds = [{"x": normal(n), "c": np.array(c)} for n in (3, 8) for c in (True, False)]
    assert_same_results(engine, exported(engine, tmp_path), feeds, 1e-6)


def test_a_loaded_and_refitted_engine_exports_its_new_weights(tmp_path):
    source, feeds = MODELS["convolutions"]
    engine = tensorkiln.load(tensorkiln.build(source, device="cpu", optimization_level=0).serialize())
    engine.refit({"w6": normal(10, 32, seed=1)})
    assert_same_results(engine, exported(engine, tmp_path), feeds, 1e-5)


def test_the_command(tmp_path, kiln, lenet):
    kiln("build", lenet / "lenet5.onnx", "-o", tmp_path / "lenet.kiln", "--precision", "fp16")
    kiln("export", tmp_path / "lenet.kiln", "--format", "onnx", "-o", tmp_path / "lenet.onnx")
    engine = tensorkiln.load(tmp_path / "lenet.kiln")
    feed = {
        spec.name: np.random.default_rng(0).random((2, *spec.shape[1:])).astype(spec.dtype) for spec in engine.inputs
    }
    assert_same_results(engine, onnx.load(tmp_path / "lenet.onnx"), [feed], 1e-2)


def test_an_op_with_no_onnx_form_leaves_no_file(tmp_path):
    source = parse("g (float[3] x) => (float[3] y) { [running] y = CumProd(x, axis) }", axis=0)
    with pytest.raises(tensorkiln.InvalidError, match="node 'running'"):
        tensorkiln.build(source, device="reference").export_onnx(tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())
