"""The execution provider inside ONNX Runtime, against that runtime's own CPU provider."""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_models import normal, oracle, parse

import tensorkiln
from tensorkiln.onnxruntime import PROVIDER, InferenceSession, library_path, register

QUICK = {"optimization_level": 0}


@pytest.fixture(scope="module", autouse=True)
def registered():
    try:
        library_path()
    except tensorkiln.Error as error:
        pytest.skip(str(error))
    register()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def session_options(**entries):
    options = onnxruntime.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(f"ep.{key}", str(value))
    return options


@pytest.fixture
def compare(tmp_path, device):
    """Checks the answers, and returns how many engines ran and which of ONNX Runtime's own ops."""

    def compare(model, *feeds, atol=2e-5, **settings):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        providers = [(PROVIDER, QUICK | {"device": device} | settings)]
        session = InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
        for feed in feeds:
            for actual, expected in zip(session.run(None, feed), oracle(model).run(None, feed), strict=True):
                if isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
                    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol, strict=True)
                else:
                    np.testing.assert_equal(actual, expected)
        events = json.loads(Path(session.end_profiling()).read_text())
        nodes = {event["name"]: event["args"] for event in events if event["name"].endswith("_kernel_time")}
        ran = [node for node in nodes.values() if not node["op_name"].startswith("Memcpy")]
        theirs = Counter(node["op_name"] for node in ran if node["provider"] != PROVIDER)
        return len(ran) - theirs.total(), dict(theirs)

    return compare


def test_a_whole_model_is_one_engine_at_every_batch(compare, lenet, images):
    feeds = [{"images": images[:count]} for count in (1, 7, 64)]
    assert compare(onnx.load(lenet / "lenet5.onnx"), *feeds, atol=1e-4) == (1, {})


def test_strings_and_trees_stay_with_onnx_runtime(compare):
    model = parse(
        """g (string[n, 4] text) => (float[n, 1] score, string[n, 1] label) {
            x = Cast<to = 1>(text)  a = MatMul(x, w)  b = Tanh(a)  c = Mul(b, x)
            leaf = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
                nodes_featureids = [1, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
                nodes_values = [0.0, 0.0, 0.0],
                nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
                target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [-1.0, 2.0]>(c)
            d = ReduceMax(c, one)  e = Add(d, leaf)  score = Sigmoid(e)  label = Cast<to = 8>(leaf) }""",
        w=normal(4, 4),
        one=np.array([1]),
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    feeds = [{"text": normal(rows, 4).astype(str).astype(object)} for rows in (1, 9)]
    assert compare(model, *feeds) == (2, {"Cast": 2, "TreeEnsembleRegressor": 1})


CHAIN = """g (float[n, 4] x) => (float[n, 4] y) {{
    a = MatMul(x, w)  b = Tanh(a)  c = Exp(b)  d = {}  e = Sin(d)  f = Add(e, a)  y = Abs(f) }}"""


def test_excluded_nodes_and_small_segments_are_left(compare):
    model, feed = parse(CHAIN.format("Cos(c)"), w=normal(4, 4)), {"x": normal(3, 4)}
    assert compare(model, feed, exclude="Cos", layer_precisions={"Tanh": "fp32"}) == (2, {"Cos": 1})
    assert compare(model, feed, exclude=["Cos", "Abs"]) == (1, {"Cos": 1, "Sin": 1, "Add": 1, "Abs": 1})
    assert compare(model, feed, exclude=["Cos", "Abs"], min_segment_size=1) == (2, {"Cos": 1, "Abs": 1})


def test_a_known_op_in_a_form_that_we_refuse_is_left(compare):
    text = CHAIN.format("CumSum(c, axis)").replace("x)", "x, int64 axis)", 1)
    model = parse(text, w=normal(4, 4))
    feeds = [{"x": normal(3, 4), "axis": np.array(axis)} for axis in (0, 1)]
    assert compare(model, *feeds)[0] >= 1


def test_an_input_of_unknown_rank_works_at_every_rank(compare):
    model = parse("g (float[] x) => (float[] y) { a = Tanh(x)  b = Exp(a)  y = Add(a, b) }")
    assert compare(model, {"x": normal(3)}, {"x": normal(2, 3)}) == (0, {"Tanh": 1, "Exp": 1, "Add": 1})
    assert compare(model, {"x": normal(3)}, inputs=[tensorkiln.Input("x", shape=[None])]) == (1, {})


def test_sizes_that_share_a_name_may_differ_as_they_may_in_onnx_runtime(compare):
    model = parse("g (float[n, n] x, float[n, n] z) => (float[?, ?] y) { a = Tanh(x)  b = Exp(z)  y = Add(a, b) }")
    assert compare(model, {"x": normal(2, 5), "z": normal(1, 5)}) == (1, {})


def test_control_flow_and_sizes_that_data_decide(compare):
    model = parse(
        """g (float[n] x, bool flag) => (float[n] y, int64[1, ?] where) {
            a = Tanh(x)
            y = If(flag)<then_branch = t () => (float[n] p) { p = Mul(a, w) }, else_branch = e () => (float[n] q) {
                two = Constant<value = float {2}>()  q = Add(x, two) }>
            b = Relu(y)  where = NonZero(b) }""",
        w=np.float32([3]),
    )
    feeds = [{"x": normal(size), "flag": np.array(flag)} for size in (0, 9) for flag in (True, False)]
    assert compare(model, *feeds) == (1, {})


def test_an_initializer_that_is_also_an_input_can_be_overridden(compare):
    model = parse(
        "g (float[n, 4] x, float[4, 4] w) => (float[n, 4] y) { a = MatMul(x, w) b = Tanh(a) y = Exp(b) }",
        w=normal(4, 4),
    )
    compare(model, {"x": normal(2, 4)}, {"x": normal(2, 4), "w": normal(4, 4, seed=1)})


DENSE = "g (float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, w) b = Tanh(a) c = Neg(b) y = Exp(c) }"


REPLACED = {
    "a weight": DENSE,
    "also an input": DENSE.replace("] x)", "] x, float[4, 4] w)"),
    "read in a branch": """g (float[n, 4] x) => (float[n, 4] y) {
        total = ReduceSum<keepdims = 0>(x)  same = Equal(total, total)
        a = If(same) <then_branch = t () => (float[n, 4] p) { p = MatMul(x, w) },
                      else_branch = e () => (float[n, 4] q) { q = Neg(x) }>
        b = Tanh(a) c = Neg(b) y = Exp(c) }""",
}


def new_weight():
    return onnxruntime.OrtValue.ortvalue_from_numpy(normal(4, 4, seed=1))


def assert_uses(session, text, weight):
    feed = {"x": normal(2, 4)}
    assert session.get_providers()[0] == PROVIDER
    expected = oracle(parse(text, w=weight.numpy())).run(None, feed)
    np.testing.assert_allclose(session.run(None, feed), expected, atol=2e-5)


@pytest.mark.parametrize("name", REPLACED)
def test_an_initializer_that_the_options_replace_has_the_given_value(name):
    model, options = parse(REPLACED[name], w=normal(4, 4)).SerializeToString(), onnxruntime.SessionOptions()
    options.add_initializer("w", value := new_weight())
    assert_uses(InferenceSession(model, options, enable_fallback=False), REPLACED[name], value)


def test_a_replaced_initializer_needs_none_of_our_python():
    """These are the calls of a program in C."""
    tensorkiln.onnxruntime.register()
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", value := new_weight())
    options.add_provider_for_devices([next(d for d in onnxruntime.get_ep_devices() if d.ep_name == PROVIDER)], {})
    session = onnxruntime.InferenceSession(parse(DENSE, w=normal(4, 4)).SerializeToString(), options)
    assert_uses(session, DENSE, value)


def test_an_external_initializer_that_the_options_replace_has_the_given_value(tmp_path):
    onnx.save(parse(DENSE, w=normal(4, 4)), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    options = session_options(context_enable=1)
    options.add_external_initializers(["w"], [value := new_weight()])
    assert_uses(InferenceSession(tmp_path / "model.onnx", options, enable_fallback=False), DENSE, value)
    assert_uses(InferenceSession(tmp_path / "model_ctx.onnx", enable_fallback=False), DENSE, value)

    options = onnxruntime.SessionOptions()
    options.add_external_initializers(["w"], [value])
    with pytest.raises(Exception, match="initializer"):
        InferenceSession(tmp_path / "model_ctx.onnx", options, enable_fallback=False)


@pytest.mark.parametrize("name", ["w", "order"])
def test_a_compiled_model_refuses_to_have_its_initializers_replaced(tmp_path, name):
    weights = {"w": normal(4, 4), "order": np.int64([3, 1, 2, 0])}
    onnx.save(parse(DENSE.replace("Neg(b)", "Gather<axis = 1>(b, order)"), **weights), tmp_path / "model.onnx")
    InferenceSession(tmp_path / "model.onnx", session_options(context_enable=1), enable_fallback=False)
    options = onnxruntime.SessionOptions()
    options.add_initializer(name, _kept := onnxruntime.OrtValue.ortvalue_from_numpy(weights[name][::-1].copy()))
    with pytest.raises(Exception, match=f"replace the initializer '{name}'"):
        InferenceSession(tmp_path / "model_ctx.onnx", options, enable_fallback=False)


def test_a_model_that_was_compiled_with_a_replaced_initializer_takes_it_again(tmp_path):
    onnx.save(parse(DENSE, w=normal(4, 4)), tmp_path / "model.onnx")
    value = new_weight()
    for file, options in (("model", session_options(context_enable=1)), ("model_ctx", onnxruntime.SessionOptions())):
        options.add_initializer("w", value)
        assert_uses(InferenceSession(tmp_path / f"{file}.onnx", options, enable_fallback=False), DENSE, value)


def test_a_compiled_model_keeps_initializers_that_were_inputs_too(tmp_path):
    model, feed = parse(DENSE.replace("] x)", "] x, float[4, 4] w)"), w=normal(4, 4)), {"x": normal(2, 4)}
    onnx.save(model, tmp_path / "model.onnx")
    InferenceSession(tmp_path / "model.onnx", session_options(context_enable=1), enable_fallback=False)
    session = InferenceSession(tmp_path / "model_ctx.onnx", enable_fallback=False)
    np.testing.assert_allclose(session.run(None, feed), oracle(model).run(None, feed), atol=2e-5)


def test_onnx_runtime_saves_its_optimised_model(tmp_path):
    model, feed, options = parse(DENSE, w=normal(4, 4)), {"x": normal(2, 4)}, onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], provider_options=[])
    assert session.get_providers()[0] == PROVIDER and options.optimized_model_filepath
    for each in (session, oracle((tmp_path / "optimised.onnx").read_bytes())):
        np.testing.assert_allclose(each.run(None, feed), oracle(model).run(None, feed), atol=2e-5)


def test_a_gpu_that_is_named_on_a_machine_with_none_is_dropped(lenet):
    if any(device.ep_metadata.get("tensors", "cpu") != "cpu" for device in onnxruntime.get_ep_devices()):
        pytest.skip("this machine has a GPU")
    session = InferenceSession(lenet / "lenet5.onnx", providers=[("CUDAExecutionProvider", {"device_id": 1})])
    assert session.get_providers()[0] == PROVIDER
    model, feed = parse("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=normal(64, 64)), normal(2, 64)
    session = InferenceSession(
        model.SerializeToString(), providers=[("TensorrtExecutionProvider", {"trt_fp16_enable": 1})]
    )
    np.testing.assert_allclose(session.run(None, {"x": feed}), oracle(model).run(None, {"x": feed}), atol=2e-5)


def test_onnx_runtime_runs_an_input_that_an_engine_refuses(caplog):
    model = parse("g (float[1, n, 1] x) => (float[1, n, 2] y) { a = Relu(x) b = DFT(a) y = Neg(b) }")
    feed = {"x": normal(1, 16384, 1)}
    with pytest.raises(Exception, match="longer than is supported"):
        InferenceSession(model.SerializeToString(), enable_fallback=False).run(None, feed)
    session = InferenceSession(model.SerializeToString())
    np.testing.assert_allclose(session.run(None, feed), oracle(model).run(None, feed), atol=1e-3)
    assert "an engine refused it" in caplog.text


def test_onnx_runtime_stands_in_only_with_the_sessions_own_model(tmp_path, monkeypatch, caplog):
    text = "g (float[1, n, 1] x) => (float[1, n, 2] y) { a = Relu(x) b = DFT(a) y = %s(b) }"
    feed = {"x": normal(1, 16384, 1)}
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(text % "Neg"), "model.onnx")
    moved, outdated = InferenceSession("model.onnx"), InferenceSession("model.onnx")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_allclose(moved.run(None, feed), oracle(parse(text % "Neg")).run(None, feed), atol=1e-3)
    onnx.save(parse(text % "Identity"), tmp_path / "model.onnx")
    with pytest.raises(Exception, match="longer than is supported"):
        outdated.run(None, feed)
    assert "model.onnx has changed" in caplog.text


@pytest.mark.parametrize("body", ["p = MatMul(x, w)", "old = Slice(x, first, end) p = Concat<axis = 0>(row, old)"])
def test_an_output_may_be_bound_to_an_inputs_buffer(device, body):
    model = parse(
        f"g (float[64, 512] x) => (float[64, 512] y) {{ {body} y = Relu(p) }}",
        w=normal(512, 512) / 22,
        row=normal(1, 512),
        first=[0],
        end=[63],
    )
    session = InferenceSession(model.SerializeToString(), providers=[(PROVIDER, QUICK | {"device": device})])
    state, binding = onnxruntime.OrtValue.ortvalue_from_numpy(normal(64, 512)), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(state.numpy(), oracle(model).run(None, {"x": normal(64, 512)})[0], atol=1e-4)


@pytest.mark.parametrize(("past", "mask"), [(3, [[1] * 4, [0, 0, 1, 1]]), (3, [[1] * 4, [1, 1, 0, 0]]), (8, [[1] * 4])])
def test_group_query_attention_takes_padded_caches(compare, past, mask):
    model = parse(
        """g (float[n, s, 64] x, float[n, 1, p, 16] keys, float[n, 1, p, 16] values, int64[n, t] mask)
            => (float[n, s, 32] y) {
        count = ReduceSum<keepdims = 0>(mask, one)  wide = Sub(count, one)  last = Cast<to = 6>(wide)
        size = Shape<start = 1>(mask)  total = Cast<to = 6>(size)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            x, "", "", keys, values, last, total)
    }""",
        one=[1],
    )
    caches = {name: normal(len(mask), 1, past, 16, seed=len(name)) for name in ("keys", "values")}
    assert compare(model, {"x": normal(len(mask), 1, 64), "mask": np.int64(mask)} | caches) == (1, {})


def test_weights_in_an_external_file(lenet, images, lenet_logits, tmp_path):
    onnx.save(onnx.load(lenet / "lenet5.onnx"), tmp_path / "model.onnx", save_as_external_data=True)
    session = InferenceSession(tmp_path / "model.onnx", providers=[(PROVIDER, QUICK)])
    np.testing.assert_allclose(session.run(None, {"images": images})[0], lenet_logits, atol=1e-3)


def test_provider_options_are_settings(lenet, images, lenet_logits, device):
    def logits(**settings):
        providers = [(PROVIDER, {"device": device, "optimization_level": "0"} | settings)]
        session = onnxruntime.InferenceSession(lenet / "lenet5.onnx", providers=providers, enable_fallback=False)
        assert session.get_providers()[0] == PROVIDER
        return session.run(None, {"images": images})[0]

    quantised = logits(precision="int8", calibration=lenet / "calibration.npz", calibrator="minmax")
    assert 1e-3 < np.linalg.norm(quantised - lenet_logits) / np.linalg.norm(lenet_logits) < 0.05
    with pytest.raises(Exception, match="from 1 to 8"):
        logits(max_batch_size=8)
    with pytest.raises(Exception, match="Did you mean 'precision'"):
        logits(precison="fp16")
    with pytest.raises(Exception, match="no input 'image'"):
        logits(inputs="image:1x1x28x28")


def test_many_threads_share_a_session(lenet, images, lenet_logits):
    session = InferenceSession(lenet / "lenet5.onnx", providers=[(PROVIDER, QUICK)])
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda count: session.run(None, {"images": images[:count]})[0], range(1, 60))
    for result in results:
        np.testing.assert_allclose(result, lenet_logits[: len(result)], atol=1e-3)


@pytest.mark.parametrize("embed", [0, 1])
def test_a_compiled_model_starts_without_a_build(embed, device, tmp_path, capfd):
    model = parse(CHAIN.format("Cos(c)"), w=normal(4, 4))
    helper.set_model_props(model, {"names": "a,b"})
    onnx.save(model, tmp_path / "model.onnx")
    providers = [(PROVIDER, QUICK | {"exclude": "Cos", "device": device})]

    def start(path, **entries):
        onnxruntime.set_default_logger_severity(1)
        try:
            session = InferenceSession(path, session_options(**entries), providers, enable_fallback=False)
        finally:
            onnxruntime.set_default_logger_severity(2)
        return session, capfd.readouterr().err.count("building an engine")

    (tmp_path / "first").mkdir()
    entries = {"context_enable": 1, "context_embed_mode": embed, "context_file_path": tmp_path / "first/compiled.onnx"}
    assert start(tmp_path / "model.onnx", **entries)[1] == 2
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert len(list(moved.glob("*.kiln"))) == (0 if embed else 2)
    assert sorted(node.op_type for node in onnx.load(moved / "compiled.onnx").graph.node) == [
        "Cos",
        "EPContext",
        "EPContext",
    ]
    session, builds = start(moved / "compiled.onnx")
    assert builds == 0 and session.get_modelmeta().custom_metadata_map["names"] == "a,b"
    feed = {"x": normal(5, 4)}
    np.testing.assert_allclose(session.run(None, feed)[0], oracle(model).run(None, feed)[0], atol=2e-5)


def test_a_compiled_model_names_no_file_outside_its_folder(lenet_engine, tmp_path):
    model = parse(
        f"""g (float[n, 1, 28, 28] images) => (float[n, 10] logits) {{ logits = com.microsoft.EPContext<
            source = "{PROVIDER}", embed_mode = 0, ep_cache_context = "{lenet_engine}">(images) }}"""
    )
    onnx.save(model, tmp_path / "compiled.onnx")
    with pytest.raises(Exception, match="outside"):
        InferenceSession(tmp_path / "compiled.onnx", enable_fallback=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "providers",
    [None, ["CPUExecutionProvider"], [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"], ["Odd"]],
    ids=str,
)
def test_our_session_takes_whatever_providers_are_named(lenet, providers):
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        session = InferenceSession(lenet / "lenet5.onnx", sess_options=options, providers=providers)
        assert session.get_providers() == [PROVIDER, "CPUExecutionProvider"]
    assert onnxruntime.InferenceSession(lenet / "lenet5.onnx", options).get_providers()[0] != PROVIDER


def test_patch_reaches_modules_that_imported_the_class_before(lenet):
    program = f"""
import onnxruntime
from onnxruntime import InferenceSession
import tensorkiln.onnxruntime; tensorkiln.onnxruntime.patch(optimization_level=0)
for make in (InferenceSession, onnxruntime.InferenceSession):
    print(make({str(lenet / "lenet5.onnx")!r}, providers=["CPUExecutionProvider"]).get_providers()[0])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.split() == [PROVIDER] * 2


def test_gpu_tensors_stay_on_the_gpu(cuda, lenet, images, lenet_logits):
    session = InferenceSession(lenet / "lenet5.onnx", providers=[(PROVIDER, QUICK)])
    assert session.get_input_memory_infos()[0].device_vendor_id == 0x10DE
    binding = session.io_binding()
    binding.bind_cpu_input("images", images)
    binding.bind_output("logits", "cuda")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], lenet_logits, atol=1e-3)


@pytest.mark.parametrize("providers", [["CPUExecutionProvider"], [(PROVIDER, QUICK | {"tensors": "cpu"})]])
def test_tensors_may_stay_on_the_host(lenet, images, lenet_logits, providers):
    session = InferenceSession(lenet / "lenet5.onnx", providers=providers, enable_fallback=False)
    assert session.get_providers()[0] == PROVIDER
    assert session.get_input_memory_infos()[0].device_vendor_id != 0x10DE
    np.testing.assert_allclose(session.run(None, {"images": images})[0], lenet_logits, atol=1e-3)
