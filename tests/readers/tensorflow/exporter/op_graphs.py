"""Frozen graphs of a few ops each, for what public test files do not reach."""

import numpy as np
import tensorflow as tf

v1, raw, nn, image = tf.compat.v1, tf.raw_ops, tf.nn, tf.image
fake_quant = tf.quantization


def each(functions, *arguments):
    return [function(*arguments) for function in functions]


def unary(f):
    m = tf.math
    anywhere = [m.erf, m.erfc, m.expm1, m.asinh, m.atan, m.cosh, m.sinh, m.ceil, m.floor, m.round, m.softplus]
    activations = [nn.elu, nn.selu, nn.relu6, nn.leaky_relu, nn.softsign, nn.silu, nn.gelu, m.log_sigmoid]
    small = f(-3, 5, low=-1e-6, high=1e-6)
    return (
        each(anywhere + activations, f(-3, 5, low=-7, high=7)),
        each([m.acos, m.asin, m.atanh, m.log1p, m.tan], f(-3, 5, low=-0.9, high=0.9)),
        [m.log1p(small) * 1e6, m.expm1(small) * 1e6, nn.gelu(small * 1e6, approximate=True)],
    )


def binary(f):
    m = tf.math
    x, y = f.given([[-3.5, 0, 0, 2, 7, -0.0, -1]], np.float32), f.given([[2], [0], [-1.5]], np.float32)
    i, j = f.ints(-4, 3, low=-20, high=20), f.given([3, -4, 7], np.int32)
    bits = [tf.bitwise.bitwise_and, tf.bitwise.bitwise_or, tf.bitwise.bitwise_xor]
    return (
        each([m.atan2, m.divide_no_nan, m.multiply_no_nan, m.squared_difference], x, y),
        [m.xlogy(x, y + 2), m.xdivy(x, y + 3), m.xlog1py(x, y + 2), x // (y + 3), x % (y - 3), tf.add_n([x, x, x * x])],
        each([m.floordiv, m.floormod, tf.truncatediv, tf.truncatemod, m.greater_equal, *bits], i, j),
        [tf.bitwise.left_shift(i, 2), tf.bitwise.right_shift(i, 1), tf.bitwise.invert(i), tf.sign(i)],
        [raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=1.0), tf.where(x > 0, x, y)],
    )


def slicing(f):
    x, i = f(-3, -5, 4, 6), f.given(-2, np.int32)
    n = tf.shape(x)[1]
    return (
        [x[..., ::-2], x[:, None, -1, ..., None], x[-1, 1:-1, ::3], x[:, n - 1], x[:, : n // 2], x[:, 4:0:-1, 2]],
        [x[:, i], x[:, :i], x[None, ..., 1], x[:, 10:], tf.slice(x, [1, 0, 1, 2], [-1, n - 1, 2, -1])],
        [tf.split(x, [1, -1, 2], 3), tf.split(x, 2, 2), tf.unstack(x, axis=-2), tf.roll(x, [2, -1], [1, 3])],
    )


def shapes(f):
    x = f(-2, -3, 4)
    n, t = tf.shape(x)[0], tf.shape(x)[1]
    return (
        [tf.reshape(x, [n, -1]), tf.reshape(x, [-1, 2, 2]), tf.tile(x, [1, 2, n]), tf.fill([t, n], 1.5)],
        [tf.range(t), tf.range(1.0, 4.0, 0.7), tf.linspace(0.0, 1.0, 5), tf.size(x), tf.shape(x, tf.int64)],
        [tf.linalg.band_part(x, 1, 0), tf.linalg.band_part(x, -1, 1), tf.broadcast_to(x[:, :1], [n, 5, 4])],
        [tf.pad(x, [[0, 0], [1, 2], [t, 0]]), tf.pad(x, [[0, 0], [2, 1], [0, 3]], "REFLECT")],
        [tf.tensordot(x, f.weight(4, 5), 1), tf.ensure_shape(x, [None, 3, 4]), tf.repeat(x, 2, axis=1)],
        tf.broadcast_dynamic_shape(tf.shape(x), [7, 1, 1, 1]),
    )


def indexing(f):
    x, i = f(-2, 3, 4, 5), f.ints(-2, 6)
    rows, updates = f.given([[1, 2], [0, 0]], np.int64), f(2, 4, 5)
    scatters = [tf.tensor_scatter_nd_update, tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub]
    return (
        [tf.gather(x, i, axis=2), tf.gather(x, i, batch_dims=1), tf.gather(x, i, axis=3, batch_dims=1)],
        [tf.gather_nd(x, rows), tf.scatter_nd(rows, updates, [3, 3, 4, 5])],
        each([*scatters, tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min], x, rows, updates),
        [tf.one_hot(i - 1, 4, axis=1), tf.sequence_mask(i, 3), tf.math.unsorted_segment_sum(i, i - 1, 3)],
        [
            tf.reverse_sequence(x, f.given([4, 2], np.int64), 2, 0),
            tf.math.invert_permutation(f.given([2, 0, 1], np.int32)),
        ],
        [*tf.math.top_k(x, 2), tf.argsort(x), tf.argmin(x, 1, tf.int32), tf.math.cumprod(x, 2, True, True)],
    )


def lookups(f):
    x, first = f(3, 4), [0, 1]
    gathered, rows, scattered, segments = (f.given(first, np.int32) for _ in range(4))
    return [
        tf.gather(x, gathered),
        tf.gather_nd(x, rows[:, None]),
        tf.tensor_scatter_nd_add(x, scattered[:, None], x[:2]),
        tf.math.unsorted_segment_sum(x[:2], segments, 3),
    ]


def tails(f):
    return tf.math.log(tf.math.erfc(f.given([-3, 0.5, 1.9, 2, 2.1, 3, 4, 5, 9], np.float32)))


def einsums(f):
    a, b, c = f(-2, 3, 4), f(-2, 4, 5), f(4, 4)
    return [
        *(
            tf.einsum(equation, a, b)
            for equation in ["bij,bjk->bki", "...ij,...jk->...ik", "bij,bjk->", "bij,ckl->bijckl"]
        ),
        *(tf.einsum(equation, c) for equation in ["ii->i", "ii", "ij->j"]),
        tf.einsum("bij,jk,bkl->bil", a, c, b),
        tf.einsum("abc,cde->abde", a, f.weight(4, 2, 3)),
    ]


def convolutions(f):
    x = f(-2, -9, -8, 4)
    n, h, w = tf.unstack(tf.shape(x)[:3])
    return [
        nn.conv2d(x, f.weight(3, 2, 4, 5), 2, "SAME"),
        nn.conv2d(x, f.weight(3, 3, 4, 5), 1, [[0, 0], [2, 0], [1, 3], [0, 0]]),
        nn.conv2d(x, f.weight(3, 3, 2, 6), 1, "VALID"),
        nn.conv2d(x, f.weight(2, 3, 4, 3), 1, "SAME", dilations=[3, 2]),
        nn.depthwise_conv2d(x, f.weight(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
        nn.conv2d_transpose(x, f.weight(3, 4, 2, 4), [n, 2 * h - 1, 2 * w, 2], 2, "SAME"),
        nn.conv2d_transpose(x, f.weight(2, 2, 3, 4), [n, 3 * h + 1, 3 * w, 3], 3, "VALID"),
        nn.depthwise_conv2d_backprop_input([n, h, w, 2], f.weight(3, 3, 2, 2), x, [1, 1, 1, 1], "SAME"),
        nn.avg_pool2d(x, 3, 2, "SAME"),
        raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"),
        image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
    ]


def conv3d_transpose(f):
    return nn.conv3d_transpose(f(1, 2, 3, 2, 4), f.weight(2, 3, 3, 2, 4), [1, 4, 6, 4, 2], 2, "SAME")


def dilated(f):
    x = nn.atrous_conv2d(f(-2, -11, -10, 3), f.weight(3, 3, 3, 4), 2, "SAME")
    x = v1.nn.depthwise_conv2d(x, f.weight(3, 3, 4, 1), [1, 1, 1, 1], "VALID", rate=[3, 2])
    return x, nn.convolution(f(-2, -13, 3), f.weight(3, 3, 2), padding="SAME", dilations=4)


def blocks(f):
    x = f(-2, 4, -6, 8)
    batched = tf.space_to_batch(x, [2, 4], [[1, 1], [0, 2]])
    return (
        batched,
        tf.batch_to_space(batched, [2, 2], [[0, 1], [1, 0]]),
        nn.space_to_depth(x, 2),
        nn.depth_to_space(x, 2),
    )


def normalisation(f):
    x = f(-2, 3, 4, 5)
    scale, offset = f.positive(5), f.weight(5)
    return (
        v1.nn.fused_batch_norm(x, scale, offset, f.weight(5), f.positive(5), is_training=False)[0],
        v1.nn.fused_batch_norm(x, scale, offset),
        [nn.lrn(x, 1, 2, 0.3, 0.75), nn.l2_loss(x), tf.math.reduce_euclidean_norm(x, [1, -1]), nn.moments(x, [1, 2])],
    )


def keras2_layer_norms(f):
    x = f(-2, -3, 8)
    rows = tf.shape(x)[0] * tf.shape(x)[1]
    flat = tf.reshape(x, [1, rows, 8, 1])
    fused = v1.nn.fused_batch_norm(flat, tf.ones([rows]), tf.zeros([rows]), data_format="NCHW")[0]
    x = tf.reshape(fused, tf.shape(x)) * f.positive(8) + f.weight(8)
    return nn.batch_normalization(x, *nn.moments(x, [2], keepdims=True), f.weight(8), f.positive(8), 1e-12)


def resizes(f):
    x = f(-2, -5, 7, 3)
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    sizes = [[8, 4], tf.shape(x)[1:3] * 2]
    ops = [v1.image.resize_bilinear, v1.image.resize_nearest_neighbor, v1.image.resize_bicubic]
    wide = f(1, -14, 26, 1)  # At these sizes, the float32 ratio picks other neighbours than the exact one.
    nearest = [ops[1](wide, size, **mode) for size in ([46, 44], [1, 22]) for mode in modes]
    return [op(x, size, **mode) for op in ops for size in sizes for mode in modes] + nearest


def any_rank(f):
    return v1.image.resize_nearest_neighbor(v1.placeholder_with_default(f(1, 2, 2, 1), None, name="x"), [3, 3])


def edges(f):
    steps, small = f.given([0.01, 0.02, 0.2], np.float32), f.given([-128, -127, 127, -7], np.int8)
    y, x = f.given([np.inf, -np.inf, 0, 1], np.float32), f.given([np.inf, -np.inf, np.nan, np.inf], np.float32)
    scores = f.given([1, -np.inf, np.finfo(np.float32).min], np.float32)
    return [
        [tf.range(0.0, 1.0, 0.01) + steps[0], tf.range(0.0, 0.6, steps[2]), tf.range(0.0, steps[2] * 5, 0.02)],
        [small // 3, small // -5, tf.atan2(y, x)],
        image.non_max_suppression([[0.0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]], scores, 5),
        fake_quant.quantize_and_dequantize_v2(f(9), 0, 0, signed_input=False, range_given=False),
    ]


def detection(f):
    corners = f(-12, 2, low=-0.1, high=0.5)
    boxes, scores = tf.concat([corners, corners + 0.55], 1), f(-12)
    pictures, owners = f(2, 6, 7, 3), f.ints(-12, high=2)
    kept = image.non_max_suppression(boxes, scores, 8, 0.4, -1.0)
    thresholds = {"boxes": boxes, "scores": scores, "max_output_size": 11, "iou_threshold": 0.3, "score_threshold": 0.0}
    return (
        [kept, tf.gather(boxes, kept), tf.boolean_mask(boxes, scores > 0), tf.where(corners > 0.2)],
        list(raw.NonMaxSuppressionV4(**thresholds, pad_to_max_output_size=True)),
        list(raw.NonMaxSuppressionV5(**thresholds, soft_nms_sigma=0.0)),
        image.crop_and_resize(pictures, boxes, owners, [3, 4], extrapolation_value=9),
        image.crop_and_resize(pictures, boxes, owners, [1, 2], "nearest"),
    )


def quantisers(f):
    x, low, high = f(-6, 7, 3), [-1.0, -0.3, -1.7], [1.2, 0.9, 0.4]
    both, ties = fake_quant.quantize_and_dequantize_v2, f.given([-2.5, -1.5, 0.5, 2.5, 4.5, 300], np.float32)
    return [
        fake_quant.fake_quant_with_min_max_args(x, -1.1, 1.5),
        fake_quant.fake_quant_with_min_max_vars(x, 0.2, 1.5, num_bits=4),
        fake_quant.fake_quant_with_min_max_vars(x, -1.0, 1.3, num_bits=12),
        fake_quant.fake_quant_with_min_max_vars(x, 0.0, 0.0),
        fake_quant.fake_quant_with_min_max_vars_per_channel(x, low, high, narrow_range=True),
        both(x, -1.0, 1.4, range_given=True),
        both(x, 0.0, 1.4, signed_input=False, range_given=True),
        raw.QuantizeAndDequantizeV3(input=x, input_min=low, input_max=high, num_bits=8, narrow_range=True, axis=2),
        both(x, 0.0, 0.0, num_bits=5),
        fake_quant.fake_quant_with_min_max_args(ties, -128, 127),
        *(both(ties, -128.0, 127.0, range_given=True, round_mode=mode) for mode in ("HALF_UP", "HALF_TO_EVEN")),
        raw.QuantizeAndDequantizeV3(input=x, input_min=-1.5, input_max=0.5, num_bits=6),
    ]


def quantised_network(f):
    def snap(x, limit, **more):
        return fake_quant.quantize_and_dequantize_v2(x, -limit, limit, range_given=True, **more)

    x = fake_quant.fake_quant_with_min_max_args(f(-2, 8, 8, 16), -2, 2)
    x = nn.relu(
        nn.bias_add(nn.conv2d(x, snap(f.weight(3, 3, 16, 16), 0.3, narrow_range=True), 1, "SAME"), f.weight(16))
    )
    kernel = fake_quant.fake_quant_with_min_max_vars(f.weight(1, 1, 16, 16), -0.8, 0.8, narrow_range=True)
    return nn.conv2d(snap(x, 5.0), kernel, 1, "SAME")


def branches(f):
    x, w, flag = f(-3, 4), f.weight(4, 4), f.given(False)
    return (
        tf.cond(flag, lambda: x @ w, lambda: x * 2),
        tf.cond(tf.reduce_sum(x) < 99, lambda: x[:1], lambda: x),
        tf.cond(tf.shape(x)[1] > 9, lambda: tf.random.uniform(tf.shape(x)), lambda: -x),
    )


def loops(f):
    x, w, count = f(-2, 4), f.weight(4, 4), f.given(3, np.int32)
    steps = f(-5, -2, 4)
    return (
        tf.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, tf.tanh(h @ w + 1)), (0, x)),
        tf.while_loop(lambda i, _: i < 0, lambda i, h: (i + 1, h * 2), (count, x))[1],
        tf.map_fn(lambda row: row @ w, steps),
    )


class Cell:
    """The least that dynamic_rnn takes for a cell."""

    state_size = output_size = 4

    def __init__(self, f):
        self.kernel = f.weight(7, 4)

    def get_initial_state(self, inputs, batch_size, dtype):
        return tf.zeros([batch_size, 4], dtype)

    def __call__(self, x, state):
        return (tf.tanh(tf.concat([x, state], 1) @ self.kernel),) * 2


def version1_loops(f):
    v1.disable_control_flow_v2()
    lines, lengths, w = f(-3, -6, 3), f.given([5, 2, 4], np.int32), f.weight(3, 3)
    outputs, state = v1.nn.dynamic_rnn(Cell(f), lines, lengths, dtype=tf.float32)

    def inner(line):
        return tf.while_loop(lambda i, _: i < lengths[1], lambda i, h: (i + 1, tf.sin(h @ w)), (0, line))[1]

    # The variable that nothing reads must not have the model refused.
    _, doubled, _ = tf.while_loop(
        lambda i, *_: i < 3, lambda i, h, noise: (i + 1, h * 2, noise + tf.random.normal([])), (0, lines, 0.0)
    )
    results = outputs, state, tf.map_fn(inner, lines), doubled
    v1.enable_control_flow_v2()
    return results


def version1_branches(f):
    v1.disable_control_flow_v2()
    x, w, yes, no, count = f(-3, 4), f.weight(4, 4), f.given(True), f.given(False), f.given(4, np.int32)
    outside = tf.tanh(x @ w)

    def nested(first, second):
        return tf.cond(first, lambda: tf.cond(second, lambda: outside @ w, lambda: x[:1]), lambda: outside + 1)

    def alternate(i, h):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: tf.sin(h @ w), lambda: h * 2)

    def repeat():
        return tf.while_loop(lambda i, _: i < count, alternate, (0, x))[1]

    def by_hand(flag):
        if_not, if_so = tf.raw_ops.Switch(data=x, pred=flag)
        return list(tf.raw_ops.Merge(inputs=[if_so * outside, -if_not]))

    once = tf.cond(yes, lambda: x * 2, lambda: x)
    positive = tf.reduce_sum(x * x) > 0
    results = [
        [nested(yes, no), nested(yes, yes), nested(no, yes)],
        [tf.cond(flag, lambda: (x + 1, 2.0), lambda: (x, 3.0)) for flag in (yes, no, positive, tf.shape(x)[0] > 9)],
        tf.cond(yes, lambda: once @ w, lambda: once),
        [tf.cond(flag, repeat, lambda: x) for flag in (yes, no)],
        tf.case([(no, lambda: x), (positive, lambda: outside)], default=lambda: -x),
        [by_hand(yes), by_hand(no)],
    ]
    v1.enable_control_flow_v2()
    return results


def combined_suppression(f):
    corners, scores = f(-2, -9, 3, 2, low=-0.1, high=0.5), f(-2, -9, 3)
    boxes = tf.concat([corners, corners + 0.55], -1)
    return (
        list(image.combined_non_max_suppression(boxes[:, :, :1], scores, 2, 5, 0.4, -1.0)),
        list(image.combined_non_max_suppression(boxes, scores, 9, 30, 0.3, 0.1, clip_boxes=False)),
    )


def dropouts(f):
    """As TensorFlow 1.12 wrote it, and as later releases do."""
    x, keep = f(-2, 4), v1.placeholder_with_default(1.0, [], "keep_prob")
    draw = tf.random.uniform(tf.shape(x)) * (tf.constant(1.0) - 0.0) + 0.0
    return x / keep * tf.floor(keep + draw), nn.dropout(x, 1 - keep) @ f.weight(4, 3)


def idle_assertions(f):
    """One is about text, and one would fail if its branch were taken."""
    v1.disable_control_flow_v2()
    x = f(-2, 3)

    def checked():
        with tf.control_dependencies([v1.assert_greater(x, 5.0)]):
            return tf.identity(x)

    with tf.control_dependencies([v1.assert_equal(tf.strings.length(tf.as_string(tf.size(x))), 1)]):
        result = tf.cond(tf.reduce_max(x) > 5, checked, lambda: -x)
    v1.enable_control_flow_v2()
    return result


GRAPHS = [
    *(
        unary,
        binary,
        slicing,
        shapes,
        indexing,
        lookups,
        tails,
        einsums,
        convolutions,
        conv3d_transpose,
        dilated,
        blocks,
    ),
    *(normalisation, resizes, any_rank, edges, detection, quantisers, quantised_network, branches, loops),
    *(version1_loops, version1_branches, combined_suppression, dropouts, keras2_layer_norms, idle_assertions),
]
