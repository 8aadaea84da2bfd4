"""Models with variables, in each way that TensorFlow saves them."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from recording import Feeder, generator, record
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

v1 = tf.compat.v1


def export_keras(folder, model, inputs):
    """Gives every weight, BatchNorm's statistics included, a value that matters."""
    folder.mkdir(parents=True)
    random = generator(folder.name)
    for weight in model.weights:
        if weight.name in ("gamma", "beta", "bias"):
            weight.assign(random.normal(weight.name == "gamma", 0.1, weight.shape))
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(list(inputs.values()) if len(inputs) > 1 else next(iter(inputs.values())), training=True)
    model.export(folder / "model", verbose=False)
    serve = tf.saved_model.load(folder / "model")
    record(folder, inputs, serve.signatures["serving_default"](**inputs))


def pictures(name, *shape):
    """Unlike each other on the whole too, so that pooled features differ."""
    random = generator(name)
    tint = random.uniform(-1, 1, (shape[0], 1, 1, shape[-1]))
    return (random.uniform(-1, 1, shape) + tint).astype(np.float32)


def keras_cnn(folder):
    picture = keras.Input((None, None, 3), name="picture")
    x = layers.Conv2D(8, 3, 2, name="stem")(layers.ZeroPadding2D(1)(picture))
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(layers.BatchNormalization()(x))))
    y = layers.ReLU(6)(layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same", use_bias=False)(x)))
    x = layers.Conv2D(8, 3, padding="same", dilation_rate=2, activation="swish")(y) + x
    x = layers.Dense(5, name="head")(layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(x)))
    export_keras(folder, keras.Model(picture, x), {"picture": pictures("cnn", 3, 20, 18, 3)})


def keras_decoder(folder):
    picture = keras.Input((6, 6, 4), name="picture")
    x = layers.PReLU("uniform")(layers.Conv2DTranspose(4, 3, 2, "same")(picture))
    x = layers.GroupNormalization(2)(layers.Concatenate()([x, layers.UpSampling2D()(picture)]))
    x = layers.SeparableConv2D(3, 3, activation="hard_swish")(layers.UpSampling2D(interpolation="bilinear")(x))
    x = layers.Dense(4, "softmax")(layers.Flatten()(layers.AveragePooling2D(4)(layers.Cropping2D(1)(x))))
    export_keras(folder, keras.Model(picture, x), {"picture": pictures("decoder", 2, 6, 6, 4)})


def keras_transformer(folder):
    ids, mask = keras.Input((None,), dtype="int32", name="ids"), keras.Input((None,), dtype="int32", name="mask")
    x = layers.LayerNormalization()(layers.Embedding(30, 16)(ids))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, attention_mask=mask[:, None, :]))
    x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
    model = keras.Model([ids, mask], {"states": x, "pooled": layers.Dense(4, "tanh")(x[:, 0])})
    words = generator("ids").integers(0, 30, (2, 7), np.int32)
    export_keras(folder, model, {"ids": words, "mask": (np.arange(7) < [[7], [4]]).astype(np.int32)})


def recurrent_model():
    line = keras.Input((None, 4), name="line")
    x = layers.Conv1D(6, 3, dilation_rate=2, padding="causal")(line)
    x = layers.GRU(5)(layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x))
    return keras.Model(line, x), pictures("line", 3, 1, 6, 4)[:, 0]


def keras_recurrent(folder):
    model, line = recurrent_model()
    export_keras(folder, model, {"line": line})


def frozen_recurrent(folder):
    """Freezing lowers each While to Enter, Merge, Switch and Exit."""
    folder.mkdir(parents=True)
    model, line = recurrent_model()
    traced = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, None, 4], name="line"))
    frozen = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    assert any(node.op == "Exit" for node in frozen.node)
    (folder / "model").write_bytes(frozen.SerializeToString())
    record(folder, {"line:0": line}, {"Identity:0": model(line)})


class Module(tf.Module):
    def __init__(self):
        random = generator("module")
        self.kernel = tf.Variable(random.normal(size=(4, 3)).astype(np.float32), name="dense/kernel")
        self.table = tf.Variable(random.normal(size=(9, 3)).astype(np.float32), name="table")
        self.calls = tf.Variable(0.0, name="calls")
        self.offset = tf.constant([1.0, 2.0, 3.0])

    @tf.function
    def dense(self, x):
        return tf.nn.relu(x @ self.kernel, name="hidden") + self.offset

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x"), tf.TensorSpec([None], tf.int64, name="ids")])
    def serve(self, x, ids):
        tf.debugging.assert_non_negative(ids)
        values, indices = tf.math.top_k(self.dense(x) + self.dense(-x) * tf.gather(self.table, ids), 2)
        return {"values": values, "indices": indices}

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")])
    def count(self, x):
        self.calls.assign_add(1.0)
        return {"y": x * self.calls}

    @tf.function(input_signature=[tf.TensorSpec([], name="x"), tf.TensorSpec([], tf.bool, name="learns")])
    def count_if(self, x, learns):
        if learns:
            self.calls.assign(x)
        return {"y": x + self.calls}

    @tf.function(input_signature=[tf.TensorSpec([], name="x")])
    def count_in_loop(self, x):
        for _ in tf.range(3):
            self.calls.assign_add(x)
        return {"y": x + self.calls}

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32, name="i")])
    def count_in_case(self, i):
        tf.switch_case(i, [lambda: self.calls.assign_add(1.0), lambda: 0.0])
        return {"y": self.calls + 1}

    @tf.function(input_signature=[tf.TensorSpec([None, 4], tf.string, name="text")])
    def parse(self, text):
        y = self.dense(tf.identity(tf.strings.to_number(tf.strings.strip(tf.strings.strip(text))), name="numbers"))
        return {"y": y, "label": tf.strings.as_string(y)}


def module(folder):
    folder.mkdir(parents=True)
    m = Module()
    others = {name: getattr(m, name) for name in ("count", "count_if", "count_in_case", "count_in_loop", "parse")}
    tf.saved_model.save(m, folder / "model", {"serving_default": m.serve, **others})
    inputs = {"x": pictures("module", 3, 1, 1, 4)[:, 0, 0], "ids": np.array([8, 0, 3])}
    record(folder, inputs, m.serve(**inputs))
    record(folder, {"x": inputs["x"]}, {"y": m.dense(inputs["x"])}, "dense")


def version1(folder):
    """A training graph with Switch and Merge, as a checkpoint, a frozen graph and a SavedModel of two graphs."""
    folder.mkdir(parents=True)
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph, v1.Session() as session:
        f = Feeder(folder.name)
        x, training = f(-2, 6, 6, 3), v1.placeholder(tf.bool, [], "is_training")
        keep = v1.placeholder(tf.float32, name="keep_prob")
        kernel = v1.Variable(f.weight(3, 3, 3, 4), name="conv/kernel", use_resource=False)
        mean = v1.Variable(f.weight(4), name="mean", use_resource=False, trainable=False)
        weights = v1.Variable(f.weight(4, 2), name="dense/kernel", use_resource=True)
        hidden = tf.nn.conv2d(x, kernel, 1, "SAME", name="conv")

        def train():
            with tf.control_dependencies([v1.assign(mean, tf.reduce_mean(hidden, [0, 1, 2]))]):
                return tf.nn.dropout(hidden, 1 - keep)

        hidden = tf.nn.relu(tf.cond(training, train, lambda: hidden - mean))
        gain = tf.cond(tf.logical_not(training), lambda: 2.0, lambda: 3.0)
        y = tf.matmul(tf.reduce_max(hidden, [1, 2]) * gain, weights, name="logits")
        session.run(v1.global_variables_initializer())
        record(folder, f.values, {y.name: session.run(y, f.values | {training: False, keep: 1})})

        builder = v1.saved_model.Builder(str(folder / "saved_model"))
        signature = v1.saved_model.predict_signature_def({"x": x, "training": training}, {"logits": y})
        builder.add_meta_graph_and_variables(session, ["serve"], {"predict": signature})
        builder.add_meta_graph(
            ["serve", "gpu"], {"features": v1.saved_model.predict_signature_def({"x": x}, {"y": -x})}
        )
        builder.save()
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y))
        saver = v1.train.Saver({"renamed": kernel, "mean": mean, "dense/kernel": weights}, save_relative_paths=True)
        saver.save(session, str(folder / "checkpoint" / "model.ckpt"), global_step=7)
        assert graph.get_operation_by_name("cond/Merge")
    v1.enable_control_flow_v2()


def application(name, scale):
    def export(folder):
        picture = keras.Input((224, 224, 3), name="picture")
        model = getattr(keras.applications, name)(weights=None, input_tensor=picture, classifier_activation=None)
        export_keras(folder, model, {"picture": (pictures(name, 4, 224, 224, 3) + 2) * scale})

    export.__name__ = name
    return export


SMALL = [keras_cnn, keras_decoder, keras_transformer, keras_recurrent, frozen_recurrent, module, version1]
LARGE = [application("ResNet50", 1), application("MobileNetV2", 1), application("EfficientNetB0", 64)]
