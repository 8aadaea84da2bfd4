"""Functions that refuse some inputs, each saved and frozen. `refused.npz` holds an input on which TensorFlow raised."""

import numpy as np
import tensorflow as tf
from recording import generator, record
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

EYE = np.eye(16, dtype=np.float32)
GOOD = np.float32([[0.25, 0.5, 0.75, 1], [0.5, 0.125, 1, 0.75]])


def on_data(x):
    tf.debugging.assert_less(x, 9.0)
    tf.debugging.assert_positive(x)
    return x * 2


def on_sizes(x):
    tf.debugging.assert_less_equal(tf.shape(x)[1], 4)
    return x * 2


def numerics(x):
    return tf.debugging.check_numerics(tf.sqrt(x), "the root") + 1


def in_loop(x):
    for _ in tf.range(3):
        tf.debugging.assert_greater(x, -2.5)
        x = x - 1
    return x


def before_loop(x):
    tf.debugging.assert_positive(x)
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * 2), (0, x))[1]


def lengths(x):
    return tf.reverse_sequence(x, tf.cast(x[:, 3] * 4, tf.int32), seq_axis=1)


def boxes(x):
    image = tf.reshape(tf.range(25.0) / 25, [1, 5, 5, 1])
    return tf.image.crop_and_resize(image, tf.sqrt(x), tf.zeros(tf.shape(x)[:1], tf.int32), [2, 2])


def after_loop(x):
    """Frozen, its loop has a variable that only the assertion reads."""
    _, y, total = tf.while_loop(lambda i, *_: i < 3, lambda i, y, t: (i + 1, y * 2, t + tf.reduce_sum(y)), (0, x, 0.0))
    tf.debugging.assert_positive(total)
    return y


def exact(x):
    """Random inputs break it."""
    tf.debugging.assert_equal(x[0, 0], GOOD[0, 0])
    return x * 2


def export_features(folder):
    """One model for each signature, whose assertions must not stand in the way of an engine's features."""
    module, random = tf.Module(), generator("features")
    module.table = tf.Variable(random.normal(size=(50, 16)).astype(np.float32), name="table")
    module.gain = tf.Variable(np.full(16, 1e3, np.float32), name="gain")
    ids, tokens = np.int32([[3, 41, 17, 8]]), tf.TensorSpec([None, None], tf.int32)

    def large(ids):
        tf.debugging.assert_less(ids, 50)
        tf.debugging.assert_positive(module.gain)
        rows = tf.gather(module.table * (tf.range(50.0)[:, None] // 2), ids)
        hidden = tf.nn.relu(rows @ (tf.constant(EYE) * module.gain * 10))
        return {"y": hidden @ tf.constant(EYE) / 1e4}

    def unit(ids):
        y = tf.math.l2_normalize(tf.gather(module.table, ids) @ module.table[:16], -1)
        tf.debugging.assert_near(tf.norm(y, axis=-1), 1.0, atol=1e-5, rtol=0.0)
        return {"y": y}

    def stream(ids, past):
        tf.debugging.assert_less(ids, 50)
        present = tf.concat([past, tf.gather(module.table, ids)], 1)
        return {"present": present, "y": tf.reduce_sum(present, 1)}

    signatures = {each.__name__: tf.function(each).get_concrete_function(tokens) for each in (large, unit)}
    signatures["stream"] = tf.function(stream).get_concrete_function(tokens, tf.TensorSpec([None, None, 16]))
    tf.saved_model.save(module, str(folder / "model"), signatures)
    for name in "large", "unit":
        record(folder, {"ids": ids}, signatures[name](ids=tf.constant(ids)), name)


def record_both(folder, run, bad):
    """`run` gives the outputs by name."""
    key = "x" if (folder / "model").is_dir() else "x:0"
    record(folder, {key: GOOD}, run(GOOD))
    try:
        run(bad)
    except tf.errors.InvalidArgumentError:
        record(folder, {key: bad}, {}, "refused")
    else:
        raise AssertionError(f"TensorFlow ran {folder.name}")


def export(root, function, bad):
    module = tf.Module()
    module.serve = tf.function(lambda x: {"y": function(x)}, input_signature=[tf.TensorSpec([None, None], name="x")])
    saved, frozen = root / f"{function.__name__}_saved", root / f"{function.__name__}_frozen"
    tf.saved_model.save(module, str(saved / "model"), module.serve)
    record_both(saved, module.serve, bad)
    lowered = convert_variables_to_constants_v2(module.serve.get_concrete_function())
    frozen.mkdir()
    (frozen / "model").write_bytes(lowered.graph.as_graph_def().SerializeToString())
    record_both(frozen, lambda x: {"Identity:0": lowered(tf.constant(x))[0]}, bad)


def export_version1(folder):
    """TensorFlow 1's own forms of an assertion before a loop and inside one."""
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()

    def step(i, y):
        with tf.control_dependencies([v1.assert_greater(y, -1.5)]):
            return i + 1, y - 1

    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], name="x")
        with tf.control_dependencies([v1.assert_less(x, 9.0)]):
            y = tf.identity(tf.while_loop(lambda i, _: i < 2, step, (0, x))[1], name="y")
    v1.enable_control_flow_v2()
    with v1.Session(graph=graph) as session:
        for name, bad in ("before", GOOD * 10), ("inside", -GOOD):
            (folder / f"version1_{name}").mkdir()
            (folder / f"version1_{name}/model").write_bytes(graph.as_graph_def().SerializeToString())
            record_both(folder / f"version1_{name}", lambda given: {"y:0": session.run(y, {x: given})}, bad)


def export_all(parent):
    root = parent / "checked"
    export_features(parent / "checked_features")
    for function in after_loop, exact:
        export(parent / "checked_apart", function, -GOOD)
    for function in on_data, numerics, in_loop, before_loop, lengths, boxes:
        export(root, function, GOOD * np.float32([1, 1, 1, -1]))
    export(root, on_sizes, np.tile(GOOD, 2))
    export_version1(root)
