"""One small graph for each family of ops. Each function takes a Feeder and returns its outputs."""

import mxnet as mx
import numpy as np

S = mx.sym


def unary(f):
    x, positive, small = f(2, 5), f(2, 5, low=1.1, high=3), f(2, 5, low=-0.9, high=0.9)
    ties = f.given([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 2.7])
    families = [
        (x, "abs negative sign exp erf sin cos arctan sinh cosh tanh arcsinh sigmoid relu square expm1 softsign"),
        (x, "hard_sigmoid zeros_like ones_like identity BlockGrad"),
        (positive, "sqrt rsqrt reciprocal log log2 log10 log1p arccosh cbrt rcbrt"),
        (small, "tan arcsin arccos arctanh degrees radians"),
        (ties, "floor ceil round rint trunc fix logical_not"),
    ]
    return [getattr(S, name)(operand) for operand, names in families for name in names.split()]


def binary(f):
    x, y, row = f(2, 3), f(2, 3, low=0.5), f(1, 3, low=0.5)
    a, b = f.whole(2, 3), f.whole(1, 3)
    arithmetic = "add sub mul div mod maximum minimum hypot"
    logic = "equal not_equal lesser lesser_equal greater greater_equal logical_and logical_or logical_xor"
    return [
        *(getattr(S, f"broadcast_{name}")(x, row) for name in arithmetic.split()),
        *(getattr(S, f"broadcast_{name}")(a, b) for name in logic.split()),
        *(x + y, x - y, x * y, x / y, y**x, x + 2, 2 - x, x * 0.3, x / 3, 2 / y, y**1.5, 2**x, x % -0.7, 2 % y),
        *(a == 1, a != 1, a < 1, a <= 1, a > 1, a >= 1, S.maximum(x, 0.5), S.minimum(x, y), S.clip(x, -1, 0.5)),
        *(S.add_n(x, y, x), S.where(a, x, y), S.where(f.given([1, 0]), x, y), S.cast(x * 3, "int32")),
        S.amp_multicast(S.amp_cast(x, dtype="float32"), y, num_outputs=2),
    ]


def activations(f):
    x = f(2, 3, 4)
    return [
        *(S.Activation(x, act_type=kind) for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign")),
        *(S.LeakyReLU(x, act_type=kind) for kind in ("leaky", "prelu", "elu", "selu", "gelu")),
        S.LeakyReLU(x, slope=0.1),
        S.Dropout(x, p=0.3),
    ]


def reductions(f):
    x = f(2, 3, 4)
    return [
        *(reduce(x, axis=(0, 2)) for reduce in (S.sum, S.mean, S.prod, S.max, S.min)),
        *(S.sum(x), S.sum(x, keepdims=True), S.mean(x, axis=1, exclude=True), S.max(x, axis=-1, keepdims=True)),
        *(S.norm(x), S.norm(x, ord=1, axis=1), S.cumsum(x, axis=1), S.cumsum(x)),
        *(S.argmax(x, axis=1), S.argmin(x, axis=-1, keepdims=True), S.argmax_channel(f(3, 4))),
        *(S.topk(x, k=2), S.topk(x, axis=1, k=2, ret_typ="both", is_ascend=True), S.topk(x, axis=None, k=3)),
        *(S.sort(x), S.sort(x, axis=1, is_ascend=False), S.argsort(x, axis=0, dtype="int32")),
    ]


def convolutions(f):
    x = f(2, 4, 7, 6)
    return [
        S.Convolution(x, kernel=(3, 3), num_filter=5),
        S.Convolution(x, kernel=(3, 2), num_filter=6, stride=(2, 1), pad=(1, 2), dilate=(1, 2), num_group=2),
        S.Convolution(x, kernel=(3, 3), num_filter=4, num_group=4, pad=(1, 1), no_bias=True),
        S.Convolution(f(2, 3, 8), kernel=(3,), num_filter=2, stride=(2,)),
        S.Convolution(f(1, 2, 3, 4, 4), kernel=(2, 2, 3), num_filter=2, pad=(0, 1, 1)),
    ]


def deconvolutions(f):
    x = f(2, 4, 7, 6)
    return [
        S.Deconvolution(x, kernel=(2, 2), num_filter=2, stride=(2, 2)),
        S.Deconvolution(x, kernel=(3, 3), num_filter=2, stride=(2, 2), pad=(1, 1), adj=(1, 0), num_group=2),
        S.Deconvolution(x, kernel=(3, 3), num_filter=1, stride=(2, 2), target_shape=(14, 12), no_bias=False),
    ]


def pools(f):
    x = f(2, 2, 7, 6)
    window = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}
    return [
        S.Pooling(x, kernel=(2, 2)),
        *(
            S.Pooling(x, pool_type=kind, pooling_convention=convention, **window)
            for kind in ("max", "avg", "sum")
            for convention in ("valid", "full")
        ),
        S.Pooling(x, pool_type="avg", count_include_pad=False, pooling_convention="full", **window),
        S.Pooling(x, pool_type="lp", p_value=2, **window),
        *(S.Pooling(x, kernel=(2, 2), global_pool=True, pool_type=kind) for kind in ("max", "avg", "sum")),
        S.Pooling(f(2, 2, 7), kernel=(3,), stride=(2,), pooling_convention="full"),
        S.Pooling(f(1, 2, 4, 4, 4), kernel=(2, 2, 2), stride=(2, 2, 2), pool_type="avg"),
        *(S.contrib.AdaptiveAvgPooling2D(x, output_size=size) for size in (1, (3, 4), (7, 3))),
    ]


def norms(f):
    x = f(2, 4, 3, 3)
    return [
        S.BatchNorm(x),
        S.BatchNorm(x, fix_gamma=False, eps=0.1, axis=3),
        *(S.LayerNorm(x), S.LayerNorm(x, axis=1, eps=0.01), S.InstanceNorm(x), S.GroupNorm(x, num_groups=2)),
        *(S.L2Normalization(x, mode=mode) for mode in ("instance", "channel", "spatial")),
        S.LRN(x, nsize=3, alpha=0.5),
    ]


def softmaxes(f):
    x = f(2, 3, 4)
    lengths = f.given([[1, 4, 2], [3, 2, 4]], np.int32)
    return [
        *(S.softmax(x), S.softmax(x, axis=1, temperature=2), S.log_softmax(x, axis=0), S.softmin(x)),
        S.softmax(x, length=lengths, use_length=True),
        *(S.SoftmaxActivation(x), S.SoftmaxActivation(x, mode="channel")),
        *(S.SoftmaxOutput(x), S.SoftmaxOutput(x, multi_output=True), S.SoftmaxOutput(x, preserve_shape=True)),
        *(S.LinearRegressionOutput(x), S.LogisticRegressionOutput(x), S.MakeLoss(x)),
    ]


def products(f):
    x, y = f(2, 3, 4), f(2, 5, 4)
    return [
        S.FullyConnected(x, num_hidden=5),
        S.FullyConnected(x, num_hidden=5, flatten=False, no_bias=True),
        *(S.dot(x, f(4, 2)), S.dot(x, y, transpose_a=True), S.dot(x, y, transpose_b=True), S.dot(f(3), f(3))),
        *(S.batch_dot(x, y, transpose_b=True), S.linalg.gemm2(x, x, transpose_a=True, alpha=0.5)),
    ]


def reshapes(f):
    x = f(2, 3, 4)
    codes = [(4, 0, 2), (-1, 0), (-2,), (2, -2, 1), (-3, 0), (0, -3), (-4, 1, -1, -2), (0, 0, -4, -1, 2)]
    return [
        *(S.reshape(x, shape) for shape in codes),
        *(S.reshape(x, (-1, 0), reverse=True), S.reshape_like(x, f(6, 4)), S.flatten(x), S.expand_dims(x, -1)),
        S.reshape_like(x, f(5, 2, 2), lhs_begin=-1, rhs_begin=1),
        *(S.transpose(x), S.transpose(x, (1, 0, 2)), S.swapaxes(x, 1, 2), S.squeeze(f(2, 1, 3), axis=1)),
        *(S.shape_array(x), S.size_array(x), S.space_to_depth(f(1, 2, 4, 2), 2), S.depth_to_space(f(1, 8, 1, 2), 2)),
    ]


def slices(f):
    x, y = f(2, 4, 6), f(2, 1, 6)
    image = f(1, 2, 5, 6)
    return [
        *(S.concat(x, y), S.stack(x, x, axis=-1), S.split(x, 2), S.split(x, 2, axis=0, squeeze_axis=True)),
        *(S.split_v2(x, (1, 4), axis=2), S.split_v2(x, 3, axis=2), S.slice_axis(x, axis=-1, begin=-4, end=None)),
        S.slice(x, begin=(None, 1, 5), end=(1, None, 0), step=(None, 2, -2)),
        *(S.slice_like(x, y), S.slice_like(x, f(1, 3, 2), axes=(0, -1)), S.reverse(x, axis=(0, 2))),
        *(S.tile(y, (2, 1)), S.repeat(y, 2, axis=0), S.repeat(y, 2), S.broadcast_to(y, (0, 3, 0))),
        *(S.broadcast_axis(y, axis=1, size=2), S.broadcast_like(y, x)),
        *(S.Crop(image, h_w=(2, 3), offset=(1, 2)), S.Crop(image, f(1, 1, 2, 3), center_crop=True)),
        *(S.pad(image, mode, (0, 0, 0, 0, 1, 2, 2, 0), 1.5) for mode in ("constant", "edge", "reflect")),
    ]


def indexing(f):
    x, ids = f(4, 3), f.whole(2, 3, low=-1, high=6)
    return [
        *(S.take(x, ids), S.take(x, ids, axis=1, mode="wrap"), S.one_hot(ids, 4, on_value=2, off_value=-1)),
        *(S.Embedding(f.whole(2, 3), input_dim=3, output_dim=4), S.gather_nd(x, f.whole(2, 5))),
        *(S.pick(x, f.whole(4, high=5)), S.pick(x, f.whole(3), axis=0, keepdims=True)),
        *(S.arange(1, 4, 0.5, repeat=2), S.contrib.arange_like(x, axis=0), S.contrib.arange_like(x, 2, 0.5)),
        S.broadcast_add(x, S.ones((1, 3)) + S.full((1, 3), 2.5) + S.zeros((1, 3))),
    ]


def resampling(f):
    x = f(1, 2, 3, 4)
    return [
        S.UpSampling(x, scale=2, sample_type="nearest"),
        S.UpSampling(x, f(1, 1, 6, 8), scale=2, sample_type="nearest"),
        S.UpSampling(x, S.var("up_weight"), scale=2, sample_type="bilinear", num_filter=2, num_args=2),
        S.contrib.BilinearResize2D(x, height=5, width=7),
        S.contrib.BilinearResize2D(x, scale_height=2, scale_width=1.5),
        S.contrib.BilinearResize2D(x, f(1, 1, 4, 3), mode="like"),
        S.BilinearSampler(x, f(1, 2, 3, 3, low=-1.2, high=1.2)),
        S.GridGenerator(f(1, 6), "affine", (3, 2)),
        S.SpatialTransformer(x, f(1, 6, low=-0.6, high=0.6), (3, 2), "affine", "bilinear"),
    ]


def recurrent(f):
    x, state, cell = f(3, 2, 4), f(4, 2, 3), f(4, 2, 3)
    deep = {"state_size": 3, "num_layers": 2, "bidirectional": True, "state_outputs": True}
    first = S.slice_axis(state, axis=0, begin=0, end=1)
    return [
        S.RNN(x, state=state, state_cell=cell, mode="lstm", **deep),
        S.RNN(x, state=state, mode="gru", **deep),
        *(S.RNN(x, state=first, mode=mode, state_size=3, num_layers=1) for mode in ("rnn_tanh", "rnn_relu")),
    ]


def sequences(f):
    x, lengths, packed = f(4, 2, 3), f.given([2, 4]), f(3, 2, 12)
    scores = S.contrib.interleaved_matmul_selfatt_qk(packed, heads=2)
    return [
        *(op(x, lengths, use_sequence_length=True) for op in (S.SequenceMask, S.SequenceLast, S.SequenceReverse)),
        S.SequenceMask(f(2, 4, 3), lengths, use_sequence_length=True, axis=1, value=-1),
        *(S.SequenceLast(x), S.SequenceReverse(x), S.contrib.div_sqrt_dim(x), scores),
        S.contrib.interleaved_matmul_selfatt_valatt(packed, S.softmax(scores), heads=2),
    ]


def detection(f):
    corner = f.random.uniform(0, 1, (2, 12, 2))
    boxes = np.concatenate([corner, corner + f.random.uniform(0.5, 1, (2, 12, 2))], -1)
    rows = f.given(np.concatenate([f.random.integers(0, 3, (2, 12, 1)), f.random.random((2, 12, 1)), boxes], -1))
    regions = f.given([[0, 1, 1, 6, 5], [1, 0, 2, 9, 9]])
    features = f(2, 2, 5, 5)
    return [
        S.contrib.box_nms(rows, overlap_thresh=0.3, valid_thresh=0.1, id_index=0),
        S.contrib.box_nms(rows, overlap_thresh=0.3, id_index=0, background_id=1, topk=6, force_suppress=True),
        S.contrib.box_nms(rows, in_format="center", out_format="corner"),
        S.contrib.box_decode(f(2, 12, 4), f.given(boxes[:1]), std0=0.1, std1=0.1, std2=0.2, std3=0.2, format="corner"),
        S.contrib.ROIAlign(features, regions, pooled_size=(2, 3), spatial_scale=0.5),
        S.contrib.ROIAlign(features, regions, pooled_size=(2, 2), spatial_scale=0.5, sample_ratio=2, aligned=True),
    ]


def far_boxes(f):
    """A decoded box can be of any size, whatever its score."""
    near = [[3, 0.9, 10, 10, 30, 30], [3, 0.8, 11, 11, 31, 31], [1, 0.75, 11, 11, 31, 31], [3, 0.7, 40, 10, 60, 30]]
    far = [[3, 0.001, 0, 0, 1e9, 1e9], [1e9, 0.001, 0, 0, np.inf, np.inf], [7, 0.5, 0, 0, 1e9, 1e9]]
    rows = f.given([[*near, row] for row in far])
    return [S.contrib.box_nms(rows, overlap_thresh=0.45, valid_thresh=least, id_index=0) for least in (0.01, 0.95)]


def edges(f):
    image, old = (
        f(1, 2, 6, 7, high=1),
        {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1), "pooling_convention": "full"},
    )
    boxes = f.given([[0, 0.9, 2, 0, 0, 2], [0, 0.8, 0, 0, 2, 2], [0, 0.7, -9, 7, 2, 9]])
    return [
        *(S.Pooling_v1(image, pool_type=kind, **old) for kind in ("max", "avg", "sum")),
        S.Pooling(image, kernel=(2, 2), pool_type="lp", p_value=3),
        S.contrib.BilinearResize2D(image, height=1, width=3, align_corners=False),
        *(S.contrib.box_nms(boxes, **formats) for formats in ({}, {"in_format": "center"}, {"out_format": "center"})),
        S.linalg.gemm2(f(2, 3, 4, 5), f(2, 6, 4, 5), transpose_b=True, axis=1),
        S.broadcast_mod(f.given([5, -5, 5]), f.given([0, 3, -3])),
        S.rint(f.given([-0.49999997, 8388609])),
        S.broadcast_add(S.arange(0, 5, 1.5, dtype="int32"), f.given([1], np.int32)),
    ]


def lookups(f):
    return [S.take(f(3, 4), f.whole(2), mode="raise")]


def branches(f):
    x, yes, no, cond = f(2, 3), f.given([1]), f.given([0]), S.contrib.cond
    w = S.var("w", shape=(3, 3))
    return [
        *cond(yes, lambda: [S.dot(x, w), x + 1], lambda: [x * 2, S.tanh(x)]),
        cond(no + S.sum(x * x) < 0, lambda: x * 3, lambda: S.FullyConnected(x, w, num_hidden=3, no_bias=True)),
        cond(yes, lambda: cond(no, lambda: x * 2, lambda: S.dot(x, w)), lambda: -x),
    ]


def loops(f):
    x, steps, start, count = f(2, 3), f(4, 2, 3), f.given([0]), f.given([3])
    w = S.var("w", shape=(3, 3))

    def step(i, h):
        return [h * 2], [i + 1, S.tanh(S.dot(h, w) + x)]

    def cell(row, states):
        h = S.tanh(S.FullyConnected(states[0], w, num_hidden=3, no_bias=True) + row + x)
        return [h, row * 2], [h]

    # MXNet leaves the rows after the last iteration undefined.
    (early,), stopped = S.contrib.while_loop(lambda i, _: i < count, step, [start, x], max_iterations=5)
    (whole,), cut_off = S.contrib.while_loop(lambda i, _: i < count, step, [start, x], max_iterations=2)
    rows, last = S.contrib.foreach(cell, steps, [x * 0.5])
    return [S.slice_axis(early, 0, 0, 3), *stopped, whole, *cut_off, *rows, *last]


GRAPHS = [unary, binary, activations, reductions, convolutions, pools, norms, softmaxes, products, reshapes]
GRAPHS += [slices, edges, indexing, resampling, recurrent, sequences, detection, far_boxes, lookups, branches, loops]
