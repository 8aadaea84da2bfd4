"""What ONNX's node tests leave out: old opsets, dynamic sizes, rarer attributes and ONNX Runtime's own ops."""

import math

import numpy as np
import pytest
from onnx import helper
from onnx_models import assert_matches, assert_matches_on, normal, one_node, oracle, parse

import tensorkiln

IMAGE, SEQUENCE = normal(2, 4, 9, 8), normal(2, 5, 8)
BYTES = (normal(2, 4, 5, 6) * 40 + 120).clip(0, 255).astype(np.uint8)
SCALE, ZERO = np.float32(0.05), np.uint8(120)


def ints(*values):
    return np.array(values, np.int64)


def small(*shape):
    return (normal(*shape) * 20).clip(-60, 60).astype(np.int8)


def packed(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def case(op, x, *weights, **options):
    return pytest.param(op, x, weights, options, id=op)


@pytest.mark.parametrize(
    ("op", "x", "weights", "options"),
    [
        case("Softmax", IMAGE, opset=11, axis=2),
        case("LogSoftmax", IMAGE, opset=7),
        case("Clip", IMAGE, opset=7, min=-0.5),
        *(
            case("Slice", IMAGE, ints(start), ints(end), ints(3), ints(-1))
            for start, end in [(-99, -99), (-(2**63), -(2**63)), (-1, 2**63 - 1), (2, 2**31 - 1), (-2, -99)]
        ),
        case("Slice", IMAGE, opset=9, starts=[1, -3], ends=[2**63 - 1, -1], axes=[1, 3]),
        case("Pad", IMAGE, opset=7, pads=[0, 0, 1, 2, 0, 0, -1, 3], value=2.0),
        case("Split", IMAGE, opset=7, outputs=2, axis=2, split=[4, 5]),
        case("Unsqueeze", IMAGE, opset=11, axes=[-1, 0]),
        case("ReduceL2", IMAGE, opset=11, axes=[1, -1], keepdims=0),
        case("TopK", IMAGE, opset=9, outputs=2, k=3),
        case("Upsample", IMAGE, opset=7, mode="linear", scales=[1.0, 1.0, 2.0, 1.5]),
        case("Upsample", IMAGE, np.float32([1, 1, 3, 2]), opset=9),
        case("Resize", IMAGE, np.float32([1, 1, 0.6, 0.4]), opset=10),
        case("Resize", IMAGE, np.float32([1, 1, 0.6, 2.5]), opset=10),
        case("Det", normal(3, 5, 5)),
        case("com.microsoft.MatMulNBits", normal(2, 40), packed(3, 3, 8), normal(9), K=40, N=3, block_size=16),
        case("com.microsoft.MatMulNBits", normal(40), packed(3, 3, 8), normal(9), packed(6), K=40, N=3, block_size=16),
        case("com.microsoft.QAttention", BYTES[0], small(6, 18), normal(18), SCALE, SCALE / 9, None, ZERO, num_heads=2),
        case("Resize", IMAGE, np.float32([1, 1, 0.6, 1.5]), opset=10, mode="linear"),
        case("BatchNormalization", IMAGE, *np.abs(normal(4, 4, 9, 8)), opset=7, spatial=0),
        case("ConvTranspose", IMAGE, normal(4, 3, 3, 2), normal(6), group=2, strides=[2, 3], output_padding=[1, 2]),
        case("ConvTranspose", IMAGE, normal(4, 3, 3, 4), strides=[2, 3], auto_pad="SAME_LOWER"),
        case("Conv", normal(1, 2, 5, 6, 7), normal(3, 2, 2, 3, 2), auto_pad="SAME_UPPER", strides=[2, 1, 3]),
        case("MaxPool", IMAGE, outputs=2, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], storage_order=1),
        case("Einsum", IMAGE, normal(8, 3), normal(3, 4), equation="bchw,wk,kc->hb"),
        case("com.microsoft.BiasGelu", SEQUENCE, normal(8)),
        case("com.microsoft.FastGelu", SEQUENCE, normal(8)),
        case("com.microsoft.QuickGelu", SEQUENCE),
        case("com.microsoft.FusedMatMul", SEQUENCE, normal(2, 5, 3), transA=1, alpha=0.5),
        case("com.microsoft.FusedMatMul", SEQUENCE, normal(5, 3, 8), transBatchA=1, transB=1),
        case(
            "com.microsoft.FusedGemm",
            normal(3, 8),
            normal(8, 2),
            normal(2),
            activation="LeakyRelu",
            activation_alpha=0.3,
        ),
        case("com.microsoft.FusedConv", IMAGE, normal(2, 4, 3, 3), activation="Clip", activation_params=[0.0, 6.0]),
        case("com.microsoft.SkipLayerNormalization", SEQUENCE, normal(2, 5, 8, seed=1), *normal(3, 8)),
        case("com.microsoft.SkipSimplifiedLayerNormalization", SEQUENCE, normal(2, 5, 8, seed=1), *normal(2, 8)),
        case("SimplifiedLayerNormalization", SEQUENCE, normal(8), epsilon=0.1),
        case("Affine", SEQUENCE, opset=9, alpha=1.5, beta=-0.25),
        case("ScaledTanh", SEQUENCE, opset=9, alpha=1.5, beta=-0.25),
        case("com.microsoft.RotaryEmbedding", SEQUENCE, ints(2), *normal(2, 9, 2), interleaved=1),
        case("com.microsoft.DynamicQuantizeMatMul", SEQUENCE, small(8, 3), np.abs(normal(3)) / 20, None, normal(3)),
        case("com.microsoft.MatMulIntegerToFloat", BYTES, small(6, 3), SCALE, SCALE, ZERO, np.int8(3)),
        case("MatMulInteger", BYTES, small(6, 3), ZERO, np.int8([1, -2, 0])),
        case("ConvInteger", BYTES, BYTES[:, :2, :3, :3], ZERO, np.uint8(99), group=2, pads=[1, 2, 0, 1]),
    ],
)
def test_op_matches_onnx_runtime(op, x, weights, options):
    assert_matches(one_node(op, x, *weights, **options), {"x": x})


@pytest.mark.parametrize(
    ("op", "x", "weights", "options"),
    [
        case("QLinearConv", BYTES, SCALE, ZERO, small(3, 4, 3, 3), np.float32([1, 2, 3]) / 200, np.int8([0, 0, 0]),
             np.float32(0.1), ZERO, np.int32([500, -900, 7]), pads=[1, 1, 1, 1]),
        case("com.microsoft.QLinearAdd", BYTES, SCALE, ZERO, BYTES[0], np.float32(0.03), ZERO, np.float32(0.07), ZERO),
        case("com.microsoft.QLinearWhere", BYTES > 120, BYTES, SCALE, ZERO, BYTES[0, 0], SCALE / 2, np.uint8(9),
             np.float32(0.07), ZERO),
        case("com.microsoft.QLinearMul", BYTES, SCALE, ZERO, BYTES[0], np.float32(0.03), ZERO, np.float32(0.2), ZERO),
        case("com.microsoft.QLinearLeakyRelu", BYTES, SCALE, ZERO, np.float32(0.04), np.uint8(60), alpha=0.3),
        case("com.microsoft.QLinearAveragePool", BYTES, SCALE, ZERO, np.float32(0.03), ZERO, kernel_shape=[2, 3]),
        case("com.microsoft.QLinearConcat", np.array(SCALE), ZERO, BYTES, SCALE, ZERO, BYTES, SCALE / 2, ZERO, axis=1),
        case("com.microsoft.QLinearSigmoid", BYTES, SCALE, ZERO, np.float32(1 / 256), np.uint8(0)),
        case("com.microsoft.QLinearGlobalAveragePool", BYTES, SCALE, ZERO, np.float32(0.01), ZERO, channels_last=1),
        case("com.microsoft.QGemm", BYTES[0, 0], SCALE, ZERO, small(3, 6), SCALE, np.int8(0), np.int32([5, -90, 700]),
             np.float32(0.2), ZERO, transB=1),
    ],
)  # fmt: skip
def test_quantised_op_is_within_one_step(op, x, weights, options):
    assert_matches(one_node(op, x, *weights, **options), {"x": x}, atol=1)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantised_softmax_follows_its_own_opset(opset):
    model = one_node("com.microsoft.QLinearSoftmax", BYTES, SCALE, ZERO, np.float32(1 / 256), np.uint8(0), axis=2)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    assert_matches(model, {"x": BYTES}, atol=1)


@pytest.mark.parametrize(
    ("op", "x", "weights", "options"),
    [
        case("Conv", IMAGE, normal(3, 4, 3, 2), auto_pad="SAME_LOWER", strides=[2, 3]),
        case("MaxPool", IMAGE, outputs=2, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        case("AveragePool", IMAGE, opset=19, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
        case("Resize", IMAGE, None, np.float32([1, 1, 0.7, 2.5]), mode="linear"),
        case("Reshape", IMAGE, ints(0, -1, 2)),
        case("Slice", IMAGE, ints(-2, 1), ints(-(2**63), 7), ints(2, 3), ints(-2, 1)),
        case("Split", IMAGE, outputs=2, num_outputs=2, axis=3),
        case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
        case("GroupNormalization", IMAGE, *normal(2, 4), opset=21, num_groups=2),
        case("Trilu", IMAGE, np.int64(1)),
    ],
)
def test_one_engine_serves_every_size(op, x, weights, options):
    model = one_node(op, x, *weights, dynamic=(0, 2, 3), **options)
    assert_matches(model, {"x": x}, {"x": normal(1, 4, 10, 5)}, {"x": normal(3, 4, 4, 11)})


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "states", "options"),
    [
        ("RNN", 1, 1, {}),
        ("GRU", 3, 1, {"clip": 0.8}),
        ("GRU", 3, 1, {"linear_before_reset": 1}),
        ("LSTM", 4, 2, {}),
        ("LSTM", 4, 2, {"input_forget": 1}),
    ],
)
def test_recurrent_op_with_lengths_and_initial_state(op, gates, states, options, direction):
    count = 2 if direction == "bidirectional" else 1
    weights = [normal(count, gates * 4, 5), normal(count, gates * 4, 4), normal(count, gates * 8), np.int32([4, 1, 3])]
    weights += [*normal(states, count, 3, 4), *([normal(count, 12)] if op == "LSTM" else [])]
    x = normal(4, 3, 5)
    model = one_node(op, x, *weights, outputs=states + 1, dynamic=(0,), hidden_size=4, direction=direction, **options)
    assert_matches(model, {"x": x}, {"x": normal(6, 3, 5)})


def test_recurrent_activations_take_their_own_parameters():
    x, names = normal(4, 3, 5), ["HardSigmoid", "Tanh", "LeakyRelu"]
    options = {"activations": names, "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    assert_matches(one_node("LSTM", x, normal(1, 8, 5), normal(1, 8, 2), hidden_size=2, **options), {"x": x})


@pytest.mark.parametrize("mask", [None, [5, 2], [5, 4, 0, 1], [[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]]])
def test_fused_bert_attention(mask):
    weights = normal(8, 24), normal(24), None if mask is None else np.int32(mask), None, normal(2, 2, 5, 5)
    assert_matches(one_node("com.microsoft.Attention", SEQUENCE, *weights, num_heads=2), {"x": SEQUENCE})


def test_fused_attention_with_a_past():
    weights = normal(8, 24), normal(24), None, normal(2, 2, 2, 3, 4)
    model = one_node("com.microsoft.Attention", SEQUENCE, *weights, outputs=2, num_heads=2, unidirectional=1)
    assert_matches(model, {"x": SEQUENCE})


def test_multi_head_attention():
    weights = normal(2, 3, 8), normal(2, 3, 6), normal(22), np.int32([[1, 1, 0], [1, 1, 1]])
    assert_matches(one_node("com.microsoft.MultiHeadAttention", SEQUENCE, *weights, num_heads=2), {"x": SEQUENCE})


def test_fused_embedding():
    ids, flags = np.int32([[3, 1, 4], [1, 5, 9]]), np.int32([[1, 1, 0], [1, 0, 0]])
    weights = flags, normal(10, 8), normal(7, 8), normal(2, 8), *normal(2, 8, seed=1), flags
    assert_matches(one_node("com.microsoft.EmbedLayerNormalization", ids, *weights, outputs=2), {"x": ids})


def test_a_shape_given_as_data_may_hold_zero_and_minus_one():
    model = parse("g (float[2,3,4] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }")
    assert_matches(model, *({"x": normal(2, 3, 4), "shape": ints(*shape)} for shape in ((0, -1), (-1, 4), (8, 3))))


def test_sizes_computed_in_floats_need_no_run_time_read():
    model = parse(
        """g (float[n] x) => (float[?] y) {
          n = Shape(x)  f = Cast<to=1>(n)  third = Div(f, three)  up = Ceil(third)  more = Mul(up, factor)
          size = Cast<to=7>(more)  y = ConstantOfShape(size)
        }""",
        three=np.float32(3),
        factor=np.float32(1.5),
    )
    assert_matches(model, *({"x": normal(n)} for n in range(1, 9)))
    assert tensorkiln.build(model, device="reference").outputs[0].shape == ("floor((3*floor((n + 2)/3))/2)",)


def test_the_last_row_broadcasts_over_all_rows():
    model = parse(
        "g (float[n,3] x) => (float[n,3] y) { half = Slice(x, zero, end, zero, two)  last = Slice(half, back, end)"
        "  y = Div(half, last) }",
        **{"zero": [0], "two": [2], "back": [-1], "end": [2**63 - 1]},
    )
    assert_matches(model, {"x": normal(7, 3)}, {"x": normal(1, 3)})


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_of_many_boxes_in_far_apart_groups(centred):
    random = np.random.default_rng(0)
    starts = random.random((2, 900, 2)) * 20 + random.integers(0, 8, (2, 900, 1)) * 50
    sizes = random.random((2, 900, 2)) ** 4 * 60 + 3
    boxes = np.concatenate([starts, sizes if centred else starts + sizes], 2).astype(np.float32)
    operands = random.random((2, 3, 900), np.float32), ints(300), np.float32([0.3]), np.float32([0.1])
    assert_matches(one_node("NonMaxSuppression", boxes, *operands, center_point_box=centred), {"x": boxes})


def test_known_sizes_survive_beside_one_that_is_data():
    model = parse(
        "g (int64[1] n) => (float[?,?] y) { s = Concat<axis=0>(n, three)  y = ConstantOfShape(s) }", three=[3]
    )
    assert_matches(model, {"n": ints(0)}, {"n": ints(2)})
    assert tensorkiln.build(model, device="reference").outputs[0].shape[1] == 3


SIZES = [(10, 11), (23, 9), (41, 1), (37, 59), (7, 7), (3, 20), (90, 117), (47, 3), (13, 31), (55, 7)]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_resize_by_a_quotient_of_shapes(device, op, opset, mode):
    model = parse(
        f"""g (float[1,2,3,w] x, float[n] like) => (float[] y) {{
          shape = Shape(x)  width = Gather(shape, last)  wanted = Shape(like)
          a = Cast<to=1>(wanted)  b = Cast<to=1>(width)  ratio = Div(a, b)  scales = Concat<axis=0>(first, ratio)
          y = {op}<mode="{mode}">(x, scales) }}""",
        opset=opset,
        last=[3],
        first=np.float32([1, 1, 2]),
    )
    feeds = [[normal(1, 2, 3, w), normal(n)] for w, n in SIZES if n >= w or op == "Resize"]
    assert len(assert_matches_on(device, model, *feeds, atol=1e-4).segments) == 1


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="nearest"',
        'nearest_mode="floor", coordinate_transformation_mode="asymmetric"',
        'mode="linear", coordinate_transformation_mode="pytorch_half_pixel"',
        'mode="linear", antialias=1',
        'mode="cubic"',
    ],
)
def test_resize_by_scales_that_are_an_input(device, attributes):
    model = parse(
        f"""g (float[n,2,h,w] x, float[4] scales) => (float[] y) {{
          r = Resize<{attributes}>(x, "", scales)  y = Conv(r, k) }}""",
        k=normal(3, 2, 1, 1),
    )
    feeds = ([normal(2, 2, 10, 90), np.float32([1, 1, *pair])] for pair in [(2, 1.3), (0.7, 1.1), (1, 1), (3.3, 0.37)])
    engine = assert_matches_on(device, model, *feeds, atol=2e-4)
    with pytest.raises(ValueError, match="scale must be positive"):
        engine.run([normal(1, 2, 4, 4), np.float32([1, 1, -1, 1])])


@pytest.mark.parametrize("dynamic", [(), (3,)])
@pytest.mark.parametrize(("width", "scale"), [(90, 1.3), (10, 0.7), (10, 1.3), (100, 0.29), (50, 1.1), (60, 2.1)])
def test_resize_multiplies_and_divides_in_float32(device, width, scale, dynamic):
    x = normal(1, 1, 1, width)
    attributes = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    assert_matches_on(
        device, one_node("Resize", x, None, np.float32([1, 1, 1, scale]), dynamic=dynamic, **attributes), [x]
    )


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_an_empty_row_ends_in_a_zero_state(device, op, gates):
    x, states = normal(3, 2, 3), [normal(2, 2, 4)] * (1 + (op == "LSTM"))
    operands = normal(2, 4 * gates, 3), normal(2, 4 * gates, 4), None, np.int32([2, 0]), *states
    model = one_node(op, x, *operands, hidden_size=4, direction="bidirectional", outputs=1 + len(states))
    assert_matches_on(device, model, [x])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_dynamically_quantised_lstm(device, dtype, per_channel, direction):
    sides, random = 1 + (direction == "bidirectional"), np.random.default_rng(0)
    # Seven bits, so that ONNX Runtime's sums of pairs cannot saturate.
    w, r = (random.integers(0, 127, (sides, rows, 16)) - 64 * (dtype == np.int8) for rows in (3, 4))
    scale = random.uniform(0.005, 0.01, (sides, 16) if per_channel else sides).astype(np.float32)
    zero = np.full(scale.shape, 60 * (dtype == np.uint8), dtype)
    operands = w.astype(dtype), r.astype(dtype), normal(sides, 32), None, normal(sides, 2, 4), None, normal(sides, 12)
    x = normal(5, 2, 3)
    settings = {"hidden_size": 4, "direction": direction, "outputs": 3, "dynamic": [0]}
    model = one_node("com.microsoft.DynamicQuantizeLSTM", x, *operands, scale, zero, scale / 2, zero, **settings)
    assert_matches_on(device, model, [x], [normal(1, 2, 3)], atol=1e-4)


@pytest.mark.parametrize(("queries", "keys", "past"), [(2, 5, 0), (1, 4, 0), (4, 2, 0), (3, 4, 2), (3, 3, 2)])
def test_unidirectional_attention_of_unequal_lengths(device, queries, keys, past):
    q, earlier = normal(1, queries, 16), [normal(1, 2, past, 8, seed=i) for i in range(2 * (past > 0))]
    operands = normal(1, keys, 16, seed=1), normal(1, keys, 16, seed=2), None, None, None, *earlier
    model = one_node(
        "com.microsoft.MultiHeadAttention", q, *operands, num_heads=2, unidirectional=1, outputs=1 + len(earlier)
    )
    assert_matches_on(device, model, [q])


def test_a_partial_rotation_reads_whole_rows_of_a_wide_cache():
    x, cos, sin = normal(1, 2, 3, 8), normal(5, 4), normal(5, 4, seed=1)

    def rotation(width):
        caches = cos[:, :width], sin[:, :width]
        return one_node("com.microsoft.RotaryEmbedding", x, [[0, 2, 4]], *caches, rotary_embedding_dim=4, num_heads=2)

    assert_matches_on("cpu", rotation(4), [x], expected=lambda x: oracle(rotation(2)).run(None, {"x": x}))


@pytest.mark.parametrize("keep", [0, 1])
def test_the_mean_of_nothing_is_zero(device, keep):
    model = parse(f"g (float[n, 3] x) => (float[] y) {{ y = ReduceMean<keepdims = {keep}>(x, axes) }}", axes=[0])
    assert_matches_on(device, model, [normal(0, 3)], [normal(4, 3)])


def test_a_norm_over_an_axis_that_may_be_empty_is_recognised():
    text = """g (float[3, n] x) => (float[3, n] y) {
        mean = ReduceMean(x, axes)  centred = Sub(x, mean)  square = Mul(centred, centred)
        variance = ReduceMean(square, axes)  sum = Add(variance, epsilon)  root = Sqrt(sum)  y = Div(centred, root)
    }"""
    engine = assert_matches_on("cpu", parse(text, axes=[1], epsilon=np.float32(1e-5)), [normal(3, 9)])
    assert [layer.op for layer in engine.layers] == ["Norm"]


def test_a_refusal_names_what_would_run_the_model():
    for text in (
        "g (string[n] x) => (int64[1] y) { y = Shape(x) }",
        "g (seq(int64[3]) s) => (int64[m] y) { y = ConcatFromSequence<axis = 0>(s) }",
    ):
        with pytest.raises(ValueError, match=r"tensorkiln\.onnxruntime\.InferenceSession"):
            tensorkiln.build(parse(text))
    model, feed = parse("g (float[1, 9000, 1] x) => (float[1, 9000, 2] y) { y = DFT(x) }"), {"x": normal(1, 9000, 1)}
    with pytest.raises(ValueError, match='fallback="onnxruntime"'):
        tensorkiln.build(model)
    actual = tensorkiln.build(model, device="cpu", fallback="onnxruntime").run(feed)["y"]
    np.testing.assert_allclose(actual, oracle(model).run(None, feed)[0], atol=1e-3)


def test_axes_of_one_name_broadcast_as_their_refusal_says():
    model = parse("g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add(a, b) }")
    feed = [normal(2, 3), normal(1, 3)]
    with pytest.raises(ValueError, match="fix it at 1 in `inputs` and give the other a range"):
        tensorkiln.build(model, device="cpu").run(feed)
    inputs = [tensorkiln.Input(name="a", min=(1, 3), max=(8, 3)), tensorkiln.Input(name="b", shape=(1, 3))]
    assert_matches_on("cpu", model, feed, inputs=inputs)


def test_an_affine_grid_of_one_row_lies_in_the_centre():
    """As PyTorch's does. The specification divides by zero there."""
    theta = np.eye(2, 3, dtype=np.float32)[None]
    model = one_node("AffineGrid", theta, ints(1, 1, 1, 3), opset=20, align_corners=1)
    assert tensorkiln.build(model).run([theta])["y0"].tolist() == [[[[-1, 0], [0, 0], [1, 0]]]]


def test_one_minus_erf_keeps_its_tail(device):
    model = parse("g (float[n] x) => (float[n] y) { erf = Erf(x)  y = Sub(one, erf) }", one=np.float32(1))
    x = np.float32([*np.linspace(-9, 9, 145), -np.inf, np.inf, np.nan])
    actual = tensorkiln.build(model, device=device).run([x])["y"]
    np.testing.assert_allclose(actual, [math.erfc(each) for each in x], rtol=5e-5)
