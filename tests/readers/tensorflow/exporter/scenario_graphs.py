"""Frozen graphs with several inputs and outputs, built in every precision by tests/scenarios."""

import tensorflow as tf

nn = tf.nn


def conv_block(f, x, channels, stride=1):
    x = nn.conv2d(x, f.weight(3, 3, x.shape[-1], channels), stride, "SAME")
    statistics = f.positive(channels), f.weight(channels) / 4, f.weight(channels) / 4, f.positive(channels)
    return tf.compat.v1.nn.fused_batch_norm(x, *statistics, is_training=False)[0]


def two_towers(f):
    left = nn.relu(conv_block(f, f(-64, 6, 6, 16), 16, 2))
    right = nn.relu6(conv_block(f, f(-64, 3, 3, 16), 16))
    joined = nn.relu(conv_block(f, left + right, 16) + left)
    return joined, tf.reduce_mean(joined, [1, 2]) @ f.weight(16, 16)


def lookup(f):
    words, features, counts = f.ints(-64, 4, high=50), f(-64, 32), f.ints(-64, 1, high=9, dtype="int64")
    embedded = tf.reshape(tf.gather(f.weight(50, 8) * 7, words), [-1, 32])
    hidden = nn.relu(nn.bias_add(tf.concat([embedded, features], 1) @ f.weight(64, 32), f.weight(32)))
    return hidden @ f.weight(32, 16) + tf.cast(counts, tf.float32) / 8, counts * 100_000_007 + 1, words[:, ::-1]


def arithmetic(f):
    x, y, shift = f(-64, 16), f(-64, 16), f.ints(-64, 16, low=-2, high=3)
    product = (x * y + tf.cast(shift, tf.float32)) @ f.weight(16, 32)
    return tf.tanh(product), tf.sigmoid(x) - y, tf.abs(shift)


GRAPHS = [two_towers, lookup, arithmetic]
