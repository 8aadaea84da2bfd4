"""One small program for each family of ops. Each function takes a Feeder and returns its outputs."""

import numpy as np
import paddle as P
import paddle.nn.functional as F


def unary(f):
    x, positive, small = f(-2, 5), f(2, 5, low=1.1, high=3), f(2, 5, low=-0.9, high=0.9)
    ties, odd = f.given([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 2.7]), f.given([1, np.nan, np.inf, -np.inf])
    families = [
        (x, "abs neg sign exp erf sin cos atan sinh cosh tanh asinh square expm1 stanh"),
        (positive, "sqrt rsqrt reciprocal log log2 log10 log1p acosh"),
        (small, "tan asin acos atanh"),
        (ties, "floor ceil round trunc"),
        (odd, "isnan isinf isfinite"),
    ]
    return [getattr(P, name)(operand) for operand, names in families for name in names.split()]


def binary(f):
    x, y = f(-2, 3), f(3, low=0.5)
    a, b = f.ints(-2, 3, low=-7, high=7), f.given([2, -3, 1], np.int64)
    logic = "equal not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_xor"
    return [
        *(getattr(P, name)(x, y) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "mod")),
        *(getattr(P, name)(a, b) for name in logic.split()),
        *(P.mod(a, b), P.floor_divide(a, b), a & b, a | b, a ^ b, ~a, P.logical_not(a > b), a * 3 + 1),
        *(P.pow(y, x), y**1.5, 2 - x, x / 3, P.scale(x, 2.0, 1.0, bias_after_scale=False), P.add_n([x, x * x])),
        *(P.clip(x, -1, 0.5), P.clip(x, min=0.0), P.where(x > y, x, -x), P.cast(x * 3, "int32"), a.astype("float32")),
        P.masked_fill(x, x > y, -3.0),
    ]


def activations(f):
    x = f(-2, 3, 2, 2, low=-7, high=7)
    plain = "relu relu6 sigmoid elu celu selu gelu silu swish mish hardswish hardsigmoid hardtanh softplus softsign"
    plain += " log_sigmoid tanhshrink softshrink hardshrink thresholded_relu leaky_relu softmax log_softmax"
    return [
        *(getattr(F, name)(x) for name in plain.split()),
        *(F.gelu(x, True), F.leaky_relu(x, 0.2), F.hardsigmoid(x, 0.2, 0.4), F.softplus(x, 2, 3), F.elu(x, 0.5)),
        *(F.prelu(x, f.weight(3)), F.prelu(x, f.weight(1)), F.softmax(x, 1), F.glu(x)),
        *(F.dropout(x, 0.3, training=False, mode=mode) for mode in ("upscale_in_train", "downscale_in_infer")),
    ]


def reductions(f):
    x = f(-2, 3, 4)
    return [
        *(reduce(x, [0, 2]) for reduce in (P.sum, P.mean, P.prod, P.max, P.min, P.amax, P.logsumexp)),
        *(P.sum(x), P.mean(x, -1, keepdim=True), P.sum(x > 0, 1), P.all(x > -1, 1), P.any(x > 1), P.std(x, 1)),
        *(P.norm(x), P.norm(x, 1, 1), P.norm(x, 3, -1, keepdim=True), F.normalize(x)),
        *(P.argmax(x), P.argmax(x, 1), P.argmin(x, -1, keepdim=True, dtype="int32")),
        *(P.cumsum(x), P.cumsum(x, 1), P.cumprod(x, 2), P.topk(x, 2), P.topk(x, 2, 1, largest=False)),
        *(P.sort(x, 1, descending=True), P.argsort(x)),
    ]


def convolutions(f):
    x = f(-2, 4, -7, -6)
    return [
        F.conv2d(x, f.weight(5, 4, 3, 3), f.weight(5)),
        F.conv2d(x, f.weight(6, 2, 3, 2), stride=(2, 1), padding=[1, 0, 2, 1], dilation=(1, 2), groups=2),
        F.conv2d(x, f.weight(4, 1, 3, 3), padding="SAME", stride=2, groups=4),
        F.conv2d(f(1, 5, 4, 3), f.weight(2, 3, 2, 2), f.weight(2), padding="VALID", data_format="NHWC"),
        F.conv1d(f(2, 3, 8), f.weight(2, 3, 3), stride=2, padding=1),
        F.conv3d(f(1, 2, 3, 4, 4), f.weight(2, 2, 2, 2, 3), padding=(0, 1, 1)),
        F.conv2d_transpose(x, f.weight(4, 2, 2, 2), f.weight(2), stride=2),
        F.conv2d_transpose(x, f.weight(4, 1, 3, 3), stride=2, padding=1, output_padding=(1, 0), groups=2),
        F.conv2d_transpose(f(1, 2, 3, 3), f.weight(2, 1, 3, 3), stride=2, output_size=(8, 7)),
        F.unfold(x, [3, 2], strides=2, paddings=[1, 0]),
    ]


def pools(f):
    x = f(-2, 2, -7, -6)
    return [
        *(F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 3, 2, "SAME")),
        *(F.avg_pool2d(x, 3, 2, 1, ceil, exclusive) for ceil in (False, True) for exclusive in (False, True)),
        *(F.avg_pool2d(x, 2, data_format="NHWC"), F.avg_pool1d(f(2, 2, 7), 3), F.max_pool3d(f(1, 2, 4, 4, 4), 2)),
        *(F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (2, 3))),
        F.adaptive_avg_pool2d(f(1, 2, 6, 4), 2),
    ]


def norms(f):
    x = f(-2, 4, 3, 4)
    mean, variance, scale, bias = f.weight(4), f.weight(4, low=0.5, high=1.5), f.weight(4), f.weight(4)
    return [
        *(F.batch_norm(x, mean, variance, scale, bias, epsilon=9e-4, data_format=form) for form in ("NCHW", "NHWC")),
        *(F.layer_norm(x, 4, scale, bias), F.layer_norm(x, [3, 4], epsilon=9e-4)),
        *(
            F.instance_norm(x, weight=scale, bias=bias),
            P.nn.GroupNorm(2, 4)(x),
            F.local_response_norm(f(1, 4, 2, 2), 3),
        ),
    ]


def products(f):
    x, y = f(-2, 3, 4), f(-2, 5, 4)
    return [
        *(F.linear(x, f.weight(4, 5), f.weight(5)), P.matmul(x, y, transpose_y=True), P.matmul(x, f(4))),
        *(P.matmul(x, x, transpose_x=True), P.bmm(x, f(-2, 4, 2)), P.dot(f(3), f(3))),
        *(P.addmm(f(1, 2), f(3, 4), f(4, 2), 0.5, 2.0), P.einsum("bik,bjk->bij", x, y)),
    ]


def reshapes(f):
    x = f(-2, 3, 4)
    batch = P.shape(x)[0]
    return [
        *(x.reshape([0, -1]), x.reshape([batch, 2, 6]), x.reshape([batch * 3, -1]), x.flatten(1), x.flatten(0, 1)),
        *(x.unsqueeze([0, -1]), f(2, 1, 3, 1).squeeze(), f(2, 1, 3).squeeze([0, 1]), x.transpose([2, 0, 1])),
        *(P.shape(x), P.numel(x), F.pixel_shuffle(f(1, 8, 1, 2), 2), F.pixel_unshuffle(f(1, 2, 4, 2), 2)),
        *(F.channel_shuffle(f(1, 6, 1, 2), 2), f(1, 4).expand([batch, -1]), f(1, 4).expand_as(f(3, 4))),
        *(P.tile(x, [2, 1]), P.flip(x, [0, 2]), P.roll(x, [1, -1], [0, 2]), P.roll(x, 5), P.meshgrid(f(2), f(3))),
    ]


def creation(f):
    x = f(-2, 3)
    batch = P.shape(x)[0]
    return [
        *(P.full([batch, 2], 1.5), P.zeros_like(x), P.full_like(x, 7, "int64"), P.arange(batch, dtype="int64")),
        *(x + P.arange(0, 1.5, 0.5, "float32"), x + P.linspace(0, 1, 3), x @ P.eye(3, 4), P.tril(x), P.triu(x, 1)),
        x * P.assign(np.array([1, 2, 3], np.float32)),
    ]


def slices(f):
    x, image = f(-2, 4, 6), f(1, 2, 3, 4)
    return [
        *(P.concat([x, f(-2, 1, 6)], 1), P.stack([x, x], -1), P.split(x, 2, 1), P.split(x, [1, -1, 2], -1)),
        *(P.unbind(x, 1), P.unstack(x, -1)[4], x[:, 1], x[-1], x[..., -4:], x[:, ::2, 5:0:-2], x[:, None, :100, 2]),
        *(x[:, ::-1], x[..., 3::-2], x[:, -2::-1, ::-4], x[..., 4:-6:-1]),
        *(F.pad(image, [1, 2, 2, 0], mode, 1.5) for mode in ("constant", "reflect", "replicate", "circular")),
        *(F.pad(x, [0, 1, 2, 0, 1, 1]), P.static.setitem(x + 1, (slice(None), 1), 5.0)),
        P.static.setitem(x + 2, (slice(None), slice(0, 4, 2)), f(6)),
        P.static.setitem(x + 3, (slice(None), slice(2, None, -2)), 7.0),
        P.static.setitem(x + 4, (slice(None), slice(None, None, -1)), f(4, 6)),
    ]


def indexing(f):
    x, rows, distinct = f(4, 3), f.ints(-5), f.given([2, 0], np.int64)
    return [
        *(P.gather(x, rows), P.index_select(x, rows, 1), P.gather_nd(x, f.ints(5, 2)), F.one_hot(rows, 4)),
        *(P.take_along_axis(x, f.ints(4, 2), 1), P.index_sample(x, f.ints(4, 2)), x[rows]),
        *(P.put_along_axis(x, f.ints(4, 1), f(4, 1), 1, reduce) for reduce in ("assign", "add")),
        *(P.scatter(x, distinct, f(2, 3)), P.scatter(x, rows, f(-5, 3), overwrite=False)),
        *(P.scatter_nd_add(x, f.ints(5, 2), f(5)), P.repeat_interleave(x, 2, 1)),
        *(F.embedding(f.ints(2, 3), f.weight(3, 4), padding_idx=1), P.nonzero(x > 0), P.masked_select(x, x > 0)),
    ]


def edges(f):
    image, wide, ones = f(1, 1, 5, 7), f(1, 1, -14, 26), f(1, 2, -4, 5)
    near = f.given([0.5, -0.5, 0.6, 1e-9, 1e-7, 0])
    uneven = [("SAME", False), ([1, 0, 1, 0], True), ([0, 1, 2, 1], False)]
    return [
        *(P.arange(0, end, step, "float32") * f(1) for end, step in [(1, 0.01), (0.3, 0.1)]),
        *(F.avg_pool2d(ones, 3, 2, pads, ceil_mode=ceil, exclusive=False) for pads, ceil in uneven),
        *(F.interpolate(wide, size) for size in ([46, 44], [22, 1])),
        *(F.interpolate(image, scale_factor=1.1, mode=mode) * 2 for mode in ("nearest", "bilinear")),
        *(P.floor_divide(f.given([1, -7, 6]), f.given([0.1, 2, 0.2])), F.celu(image, -0.5)),
        *(F.hardshrink(near), P.equal(near, near * 0), P.not_equal(near, near * 0), P.equal(1 / near, 1 / near)),
        *(image[..., -1:-9:-1], image[..., 3:-8:-2], image[..., 9:-7:-1], ones[:, :, :-9:-1]),
        *([] if P.__version__.startswith("2") else [P.sum(f(5)[-1:0])]),  # Paddle 2 refuses it.
    ]


def divided_sizes(f):
    x, y = f(-6, 1, -9, -8), f(-2, 4)
    rows, halves = P.shape(y)[0], (P.shape(x)[2:].astype("float32") // 2.0).astype("int32")
    return [x.reshape([P.shape(x)[0] // rows, -1]), F.interpolate(x, halves, mode="bilinear")]


def lookups(f):
    return [F.embedding(f.ints(2), f.weight(3, 4)), F.one_hot(f.ints(2), 3)]


def resampling(f):
    x, grid = f(-1, 2, -3, -4), f(-1, 3, 3, 2, low=-1.3, high=1.3)
    return [
        *(F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 7)), F.interpolate(x, P.shape(f(-5, -3)))),
        *(F.interpolate(x, (5, 7), mode=m, align_corners=c) for m in ("bilinear", "bicubic") for c in (False, True)),
        *(F.interpolate(x, scale_factor=1.5, mode="bilinear", align_mode=mode) for mode in (0, 1)),
        F.interpolate(x, (1, 1), mode="bilinear"),
        F.interpolate(f(1, 1, 2, 2, 3), (3, 4, 4), mode="trilinear", data_format="NCDHW"),
        *(F.grid_sample(x, grid, padding_mode=padding) for padding in ("zeros", "border", "reflection")),
        F.grid_sample(x, grid, "nearest", align_corners=False),
        *(F.affine_grid(f(2, 2, 3), [2, 1, 3, 4], corners) for corners in (False, True)),
    ]


def detection(f):
    anchors, sizes = [3, 4, 6, 5], f.given([[40, 60], [50, 30]], np.int32)
    features, boxes = f(2, 2, 5, 5), f.given([[1, 1, 6, 5], [0, 2, 9, 9], [2, 2, 4, 7]])
    counts = f.given([2, 1], np.int32)
    return [
        P.vision.ops.yolo_box(f(2, 14, 3, 3), sizes, anchors, 2, 0.3, 8, scale_x_y=1.1),
        P.vision.ops.roi_align(features, boxes, counts, (2, 3), 0.5),
        P.vision.ops.roi_align(features, boxes, counts, 2, 0.5, 2, aligned=False),
    ]


def priors(f):
    features, image, ops = f(1, 2, -3, -2), f(1, 1, -12, -10), P.vision.ops
    boxes, changes = f.given([[1, 1, 6, 5], [0, 2, 9, 9], [2, 2, 4, 7]]), f(3, 3, 4)
    return [
        ops.prior_box(features, image, [2.0, 4.0], [5.0, 6.0], [2.0, 1.0], flip=True, clip=True),
        ops.prior_box(features, image, [3.0], [5.0], [2.0], steps=[4.0, 3.0], min_max_aspect_ratios_order=True),
        ops.box_coder(boxes, f(3, 4, low=0.1, high=0.3), changes, "decode_center_size"),
        ops.box_coder(boxes, [0.1, 0.1, 0.2, 0.2], changes, "decode_center_size", box_normalized=False, axis=1),
    ]


def deformable(f):
    x, conv = f(2, 4, 5, 6), P.vision.ops.deform_conv2d
    return [
        conv(x, f(2, 12, 3, 5), f.weight(3, 4, 3, 2)),
        conv(x, f(2, 36, 3, 3), f.weight(4, 2, 3, 3), None, 2, 1, 1, 2, 2, f(2, 18, 3, 3, low=0, high=1)),
    ]


def suppression(f):
    corner = f.random.uniform(0, 1, (2, 12, 2))
    boxes = f.given(np.concatenate([corner, corner + f.random.uniform(0.5, 1, (2, 12, 2))], -1))
    scores = f(2, 3, 12, low=0, high=1)
    # The op has no Python function of its own: PaddleDetection adds it to a program in these two ways.
    settings = {"score_threshold": 0.2, "nms_top_k": 8, "keep_top_k": 7, "nms_threshold": 0.3, "normalized": True}
    settings |= {"nms_eta": 1.0, "background_label": 1}
    if P.framework.use_pir_api():
        return P._C_ops.multiclass_nms3(boxes, scores, None, *settings.values())
    helper = P.base.layer_helper.LayerHelper("multiclass_nms3")
    types = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    results = {name: helper.create_variable_for_type_inference(dtype) for name, dtype in types.items()}
    helper.append_op(
        type="multiclass_nms3", inputs={"BBoxes": boxes, "Scores": scores}, outputs=results, attrs=settings
    )
    return list(results.values())


def branches(f):
    x, w, cond = f(-2, 3), f.weight(3, 3), P.static.nn.cond
    yes, no = (x * x).sum() > 0, f.given([0], np.int64) > 0
    return [
        *(cond(flag, lambda: (x @ w, x + 1), lambda: (x * 2, x)) for flag in (yes, no)),
        cond(yes, lambda: cond(no, lambda: x, lambda: P.concat([x, x @ w])), lambda: -x),
        P.static.nn.case([(no, lambda: x), (yes, lambda: P.tanh(x))], default=lambda: x - 1),
    ]


def loops(f):
    x, w, count, loop = f(-2, 3), f.weight(3, 3), f.given([4], np.int64), P.static.nn.while_loop

    def zero():
        return P.zeros([1], "int64")

    def alternate(i, h):
        return i + 1, P.static.nn.cond(i % 2 == 0, lambda: P.sin(h @ w), lambda: h * 2)

    def inner(i, h):
        return i + 1, loop(lambda j, _: j < i, lambda j, g: (j + 1, g + x), [zero(), h * 0.5])[1]

    return [
        *loop(lambda i, _: i < count, alternate, [zero(), x + 0]),
        loop(lambda i, _: i < count, inner, [zero(), x + 0])[1],
        loop(lambda i, _: i > count, alternate, [zero(), x + 0])[1],
        loop(lambda h: (h * h).sum() < 500, lambda h: [h * 2], [x + 0])[0],
    ]


GRAPHS = [unary, binary, activations, reductions, convolutions, pools, norms, products, reshapes, creation, slices]
GRAPHS += [
    indexing,
    edges,
    divided_sizes,
    lookups,
    resampling,
    detection,
    priors,
    deformable,
    suppression,
    branches,
    loops,
]
