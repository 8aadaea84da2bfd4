"""Functions that refuse some inputs, each saved and frozen. `refused.npz` holds an input on which TensorFlow raised."""

import numpy as np
import tensorflow as tf
from recording import record
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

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


def export_all(root):
    for function in on_data, numerics, in_loop, before_loop, lengths, boxes:
        export(root, function, GOOD * np.float32([1, 1, 1, -1]))
    export(root, on_sizes, np.tile(GOOD, 2))
    export_version1(root)
