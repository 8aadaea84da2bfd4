"""`tensorkiln.tensorflow.convert`, tested as TF-TRT is: count the engine ops, and compare with the original."""

import subprocess
import sys

import numpy as np
import pytest

import tensorkiln

tf = pytest.importorskip("tensorflow", reason="needs TensorFlow: run make test-frameworks")
from tensorflow.core.protobuf import saved_model_pb2  # noqa: E402

from tensorkiln.tensorflow import convert  # noqa: E402

WORDS = ["red", "green", "blue", "cyan", "plum"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def pictures(count, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return tf.stack([tf.io.encode_jpeg(tf.cast(tf.image.resize(each, (40, 48)), tf.uint8)) for each in pixels])


def saved(path, function, module=None, **specs):
    module = module or tf.Module()
    named = {key: tf.TensorSpec(shape, dtype, key) for key, (shape, dtype) in specs.items()}
    tf.saved_model.save(module, str(path), tf.function(function).get_concrete_function(**named))
    return path


def engines_in(path):
    (graph,) = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs
    nodes = [node for function in graph.graph_def.library.function for node in function.node_def]
    return [tensorkiln.load(node.attr["engine"].s) for node in nodes if node.op == "TensorkilnEngine"]


def results(path, feed, key="serving_default"):
    model = tf.saved_model.load(str(path))
    return {
        name: tensor.numpy()
        for name, tensor in model.signatures[key](**tf.nest.map_structure(tf.constant, feed)).items()
    }


def converted(path, **settings):
    convert(path, path.with_name("converted"), **{"optimization_level": 0} | settings)
    return path.with_name("converted")


def assert_same(original, copy, *feeds, limit=1e-5, key="serving_default"):
    before, after = (tf.saved_model.load(str(path)).signatures[key] for path in (original, copy))
    assert after.structured_input_signature == before.structured_input_signature
    assert after.structured_outputs == before.structured_outputs
    for feed in feeds:
        actual = results(copy, feed, key)
        for name, expected in results(original, feed, key).items():
            assert actual[name].shape == expected.shape
            if expected.dtype.kind == "f":
                assert np.linalg.norm(actual[name] - expected) <= limit * np.linalg.norm(expected)
            else:
                np.testing.assert_array_equal(actual[name], expected)


def classifier(path, batch):
    """JPEG files in, and scores and the best one's name out."""
    module = tf.Module()
    module.filters = [tf.Variable(normal(3, 3, 3, 16) / 5), tf.Variable(normal(3, 3, 16, 16) / 12)]
    module.dense = tf.Variable(normal(16, 5))
    module.names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(5), WORDS), "?")

    @tf.function
    def network(x):
        for filters in module.filters:
            x = tf.nn.relu(tf.nn.conv2d(x, filters, 1, "SAME"))
        return tf.reduce_mean(x, (1, 2)) @ module.dense

    def serve(files):
        def decode(file):
            return tf.image.resize(tf.io.decode_jpeg(file, 3), (32, 32))

        logits = network(tf.map_fn(decode, files, fn_output_signature=tf.float32) / 127.5 - 1)
        return {"logits": logits, "name": module.names.lookup(tf.argmax(logits, 1))}

    return saved(path, serve, module, files=([batch], tf.string))


@pytest.mark.parametrize("batch", [4, None])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("fp16", 3e-3), ("int8", 3e-2)])
def test_a_network_between_a_jpeg_decoder_and_a_lookup(tmp_path, batch, precision, limit):
    original = classifier(tmp_path / "original", batch)
    data = {"calibration": lambda: ((pictures(4, seed),) for seed in range(1, 51))} if precision == "int8" else {}
    copy = converted(original, precision=precision, strict_types=precision == "fp16", **data)
    (engine,) = engines_in(copy)
    assert any(precision in layer.precision for layer in engine.layers if layer.op == "Conv")
    assert_same(original, copy, *({"files": pictures(count)} for count in ([batch] if batch else [1, 7])), limit=limit)


def test_another_process_needs_only_the_import(tmp_path):
    original = classifier(tmp_path / "original", None)
    copy = converted(original)
    np.savez(tmp_path / "case.npz", **results(original, {"files": pictures(1)}))
    (tmp_path / "picture.jpg").write_bytes(pictures(1)[0].numpy())
    program = f"""
import numpy as np, tensorkiln.tensorflow, tensorflow as tf
files, expected = [open("picture.jpg", "rb").read()], np.load("case.npz")["logits"]
model = tf.saved_model.load("{copy}")
np.testing.assert_allclose(model.signatures["serving_default"](files=tf.constant(files))["logits"], expected, atol=1e-5)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # As TensorFlow Serving loads it.
    signature = tf.compat.v1.saved_model.load(session, ["serve"], "{copy}").signature_def["serving_default"]
    wanted = [signature.outputs[key].name for key in ("logits", "name")]
    logits, _ = session.run(wanted, {{signature.inputs["files"].name: files}})
np.testing.assert_allclose(logits, expected, atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_text_with_a_vocabulary_file_and_an_embedding(tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(WORDS))
    module, index = tf.Module(), tf.lookup.TextFileIndex
    words = tf.lookup.TextFileInitializer(
        str(tmp_path / "words.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    module.table, module.vectors = tf.lookup.StaticVocabularyTable(words, 1), tf.Variable(normal(6, 8))

    def serve(text, scale):
        ids = module.table.lookup(tf.strings.split(text).to_tensor())
        return {"y": tf.tanh(tf.reduce_sum(tf.gather(module.vectors, ids), 1) @ normal(8, 3)) * scale, "text": text}

    original = saved(tmp_path / "original", serve, module, text=([None], tf.string), scale=([], tf.float32))
    copy = converted(original)
    (tmp_path / "words.txt").unlink()
    assert any("Gather" in layer.op for engine in engines_in(copy) for layer in engine.layers)
    assert_same(original, copy, {"text": ["red plum", "blue odd green"], "scale": 2.0})


def chain(x):
    a = tf.exp(tf.tanh(x @ normal(4, 4)))
    b = tf.strings.to_number(tf.strings.as_string(a, precision=6))
    return {"y": tf.abs(tf.sin(b) + a), "shape": tf.shape(b)}


@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 2), ({"min_segment_size": 4}, 0), ({"exclude": ["Abs"]}, 1), ({"min_segment_size": 1}, 3)],
    ids=str,
)
def test_each_segment_that_is_large_enough_is_one_op(tmp_path, settings, count):
    original = saved(tmp_path / "original", chain, x=([None, 4], tf.float32))
    copy = converted(original, **settings)
    assert len(engines_in(copy)) == count
    assert_same(original, copy, {"x": normal(3, 4)}, {"x": normal(0, 4)})


def test_each_segment_is_calibrated_on_what_the_original_feeds_it(tmp_path):
    def serve(x, scale):
        a = tf.nn.relu(x @ normal(32, 32)) * scale
        b = tf.strings.to_number(tf.strings.as_string(a, precision=6))
        c = tf.reshape(tf.nn.relu(b @ normal(32, 32, seed=1)), tf.shape(b)) @ normal(32, 8)
        return {"y": c, "count": tf.abs(tf.strings.length(tf.strings.as_string(scale)) * 2 + 1)}

    original = saved(tmp_path / "original", serve, x=([4, 32], tf.float32), scale=([], tf.float32))
    np.savez(tmp_path / "data.npz", x=normal(402, 32), scale=np.float32(100))
    copy = converted(
        original, precision="int8", calibration=tmp_path / "data.npz", calibration_cache=tmp_path / "cache"
    )
    assert sum("int8" in {layer.precision for layer in engine.layers} for engine in engines_in(copy)) == 2
    assert_same(original, copy, {"x": normal(4, 32), "scale": 100.0}, limit=5e-2)


def test_a_supported_op_in_a_form_that_we_refuse_stays(tmp_path):
    def serve(x, axes):
        return {"y": tf.exp(tf.abs(tf.sin(tf.transpose(tf.exp(tf.tanh(x * 2)), axes))))}

    original = saved(tmp_path / "original", serve, x=([2, 3], tf.float32), axes=([2], tf.int32))
    copy = converted(original)
    assert len(engines_in(copy)) == 2
    assert_same(original, copy, *({"x": normal(2, 3), "axes": axes} for axes in ([0, 1], [1, 0])))


def test_a_squeeze_whose_rank_depends_on_the_run_stays(tmp_path):
    def serve(x):
        return {"y": tf.exp(tf.abs(tf.sin(tf.squeeze(tf.exp(tf.tanh(x * 2))))))}

    original = saved(tmp_path / "original", serve, x=([None, 4], tf.float32))
    copy = converted(original)
    assert len(engines_in(copy)) == 1
    assert_same(original, copy, *({"x": normal(rows, 4)} for rows in (0, 1, 3)))


def test_a_loop_whose_variable_grows_and_a_reshape_by_data_are_converted(tmp_path):
    def serve(x, shape):
        invariants = tf.TensorShape([]), tf.TensorShape([None, 4])
        _, rows = tf.while_loop(lambda i, a: i < 2, lambda i, a: (i + 1, tf.concat([a, a * 2], 0)), (0, x), invariants)
        return {"y": tf.nn.softmax(tf.reshape(tf.tanh(rows), shape))}

    original = saved(tmp_path / "original", serve, x=([None, 4], tf.float32), shape=([2], tf.int32))
    copy = converted(original)
    (engine,) = engines_in(copy)
    assert "Loop" in {layer.op for layer in engine.layers}
    assert_same(original, copy, *({"x": normal(3, 4), "shape": shape} for shape in ([2, -1], [-1, 3], [6, 8])))


def test_an_input_of_unknown_rank_is_converted_once_it_is_described(tmp_path):
    original = saved(tmp_path / "original", lambda x: {"y": tf.exp(tf.tanh(x * 2))}, x=(None, tf.float32))
    assert engines_in(converted(original)) == []
    copy = converted(original, inputs=[tensorkiln.Input("x", min=(1, 4), opt=(2, 4), max=(8, 4))])
    assert engines_in(copy)[0].inputs[0].max == (8, 4)
    assert_same(original, copy, {"x": normal(5, 4)})
    with pytest.raises(tf.errors.InvalidArgumentError, match="from 1 to 8"):
        results(copy, {"x": normal(9, 4)})


def test_state_and_assertions_keep_working(tmp_path):
    module = tf.Module()
    module.weight, module.calls = tf.Variable(normal(4, 4)), tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")])
    def serve(x):
        tf.debugging.assert_less(x, 100.0, "too large")
        module.calls.assign_add(1.0)
        return {"y": tf.tanh(x @ module.weight) * 2 + module.calls}

    @tf.function(input_signature=[tf.TensorSpec([4, 4], name="weight")])
    def update(weight):
        module.weight.assign(weight)
        return {"calls": module.calls.read_value()}

    tf.saved_model.save(module, str(tmp_path / "original"), {"serving_default": serve, "update": update})
    copy = converted(tmp_path / "original", precision="fp16", validation=[normal(8, 4)], signature="serving_default")
    assert engines_in(copy)
    model, x = tf.saved_model.load(str(copy)), normal(2, 4)
    serve, update = model.signatures["serving_default"], model.signatures["update"]
    np.testing.assert_allclose(serve(x=x)["y"], np.tanh(x @ normal(4, 4)) * 2 + 1, atol=1e-2)
    assert update(weight=np.eye(4, dtype=np.float32))["calls"] == 1
    np.testing.assert_allclose(serve(x=x)["y"], np.tanh(x) * 2 + 2, atol=1e-2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        serve(x=x + 1000)


def test_a_keras_export_holds_its_engines_once(tmp_path):
    import keras

    layers = keras.layers
    words = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=4)
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            words,
            layers.Embedding(7, 8),
            layers.LSTM(8),
            layers.Dense(8, "relu"),
            layers.Dense(3),
        ]
    )
    model(tf.constant(["red"]))
    model.export(str(tmp_path / "original"), verbose=False)
    copy = converted(tmp_path / "original")
    engines = [engine.serialize() for engine in engines_in(copy)]
    assert 0 < len(engines) == len(set(engines))
    (name,) = tf.saved_model.load(str(copy)).signatures["serve"].structured_input_signature[1]
    for key in ("serve", "serving_default"):
        assert_same(tmp_path / "original", copy, {name: ["red plum odd", "blue"]}, key=key)


def test_signatures_that_wait_in_another_order_are_the_same(tmp_path):
    from tensorkiln.tensorflow import FlatSignature, _identity_of, control_inputs, data_inputs

    @tf.function(input_signature=[tf.TensorSpec([4], name="x")])
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 9.0), tf.debugging.assert_greater(x, -9.0)]):
            return {"y": tf.tanh(x)}

    tf.saved_model.save(tf.Module(), str(tmp_path), checked)
    model = tf.saved_model.load(str(tmp_path))
    first, second = (FlatSignature(model.signatures["serving_default"]) for _ in range(2))
    for node in second.nodes.values():
        node.input[:] = data_inputs(node) + control_inputs(node)[::-1]
    assert first.nodes != second.nodes
    assert _identity_of(first) == _identity_of(second)


def test_a_tf1_model_with_branches_and_a_loop(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.disable_control_flow_v2()
        try:
            x, flag = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.bool, [])
            a = tf.tanh(x @ v1.Variable(normal(4, 4), use_resource=False) + 1)
            b = tf.cond(flag, lambda: tf.exp(tf.sin(a * 2)), lambda: tf.abs(tf.cos(a - 1)))
            _, y = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h * a + 1)), (0, b))
        finally:
            v1.enable_control_flow_v2()
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "original"), {"x": x, "flag": flag}, {"y": y, "a": a})
    copy = converted(tmp_path / "original")
    assert len(engines_in(copy)) == 4
    assert [engine.weights[0].shape for engine in engines_in(copy) if engine.weights] == [(4, 4)]
    for flag in (True, False):
        feed = {"x": normal(3, 4), "flag": flag}
        np.testing.assert_allclose(results(copy, feed)["y"], results(tmp_path / "original", feed)["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"signature": "other"}, "it has: serving_default"),
        ({"exclude": ["Conv2D"]}, "matches no node"),
        ({"outputs": ["y"]}, "keeps the model's signatures"),
        ({"inputs": [tensorkiln.Input("z", shape=(1, 4))]}, "No signature has the input 'z'"),
        ({"precision": "int8", "calibration": [normal(2, 5)]}, "has the shape"),
    ],
    ids=str,
)
def test_wrong_settings_are_refused(tmp_path, settings, message):
    original = saved(tmp_path / "original", chain, x=([None, 4], tf.float32))
    with pytest.raises(tensorkiln.InvalidError, match=message):
        converted(original, **settings)
    with pytest.raises(tensorkiln.InvalidError, match="overwrite the original"):
        convert(original, original)
