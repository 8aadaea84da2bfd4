"""The layout of one export: a folder with `model` (a file, folder or prefix) and `recorded.npz`."""

import zlib

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def record(folder, inputs, outputs, name="recorded"):
    arrays = {f"in {key}": value for key, value in inputs.items()}
    arrays |= {f"out {key}": np.asarray(value) for key, value in outputs.items()}
    np.savez(folder / f"{name}.npz", **arrays)


class Feeder:
    """Makes placeholders, random values for them, and random weights. A negative size is left open."""

    def __init__(self, name):
        self.random = generator(name)
        self.values = {}

    def _placeholder(self, value, shape):
        tensor = v1.placeholder(value.dtype, [None if n < 0 else n for n in shape], name=f"x{len(self.values)}")
        self.values[tensor.name] = value
        return tensor

    def __call__(self, *shape, low=-2, high=2):
        return self._placeholder(self.random.uniform(low, high, np.abs(shape).astype(int)).astype(np.float32), shape)

    def ints(self, *shape, low=0, high=3, dtype=np.int32):
        return self._placeholder(self.random.integers(low, high, np.abs(shape).astype(int), dtype), shape)

    def given(self, value, dtype=None):
        value = np.asarray(value, dtype)
        return self._placeholder(value, value.shape)

    def weight(self, *shape):
        fan_in = max(np.prod(shape[:-1]), 1)
        return tf.constant(self.random.normal(0, fan_in**-0.5, shape).astype(np.float32))

    def positive(self, *shape):
        return tf.constant(self.random.uniform(0.5, 1.5, shape).astype(np.float32))


def export_graph(folder, build):
    """Freezes what `build(feeder)` returns as the outputs y0, y1, ..."""
    folder.mkdir(parents=True)
    with tf.Graph().as_default() as graph:
        feeder = Feeder(folder.name)
        results = [tf.identity(y, name=f"y{i}") for i, y in enumerate(tf.nest.flatten(build(feeder)))]
        with v1.Session() as session:
            outputs = session.run({y.name: y for y in results}, feeder.values)
    (folder / "model").write_bytes(graph.as_graph_def().SerializeToString())
    record(folder, feeder.values, outputs)
