"""Values that no shape check can see: wild indices, integer division by zero, and loops that never end."""

import numpy as np
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln

ROWS, COLUMNS = 6, 8
# Some are in range again once they are cut to 32 bits, or multiplied by a stride.
WILD = [ROWS, -ROWS - 1, 2**31 - 1, -(2**31), 2**29, 2**32, 2**32 + 1, -(2**32), 2**61, 2**63 - 1, -(2**63)]


def build(text, device, **weights):
    model = parse(text, **weights)
    return tensorkiln.build(model, device=device, optimization_level=0), oracle(model)


def indices_for(op, rows, dtype):
    """Indices that pick these whole rows."""
    column = np.array(rows, dtype)[:, None]
    return column.repeat(COLUMNS, 1) if "Elements" in op else column if "ND" in op else column[:, 0]


def index_type(op, dtype):
    return f"{dtype}[n{f', {COLUMNS}' if 'Elements' in op else ', 1' if 'ND' in op else ''}]"


def assert_refuses_wild_indices(engine, inputs_with, dtype):
    limits = np.iinfo(dtype)
    for wild in (index for index in WILD if limits.min <= index <= limits.max):
        on_host = f"index {wild} is out of range for axis 0, of size {ROWS}"
        message = "(Gather|Scatter).*out of range" if engine.device.startswith("cuda") else on_host
        with pytest.raises(ValueError, match=message):
            engine.run(inputs_with(wild))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("Gather", "int64"),
        ("Gather", "int32"),
        ("GatherElements", "int64"),
        ("GatherElements", "int32"),
        ("GatherND", "int64"),
    ],
)
def test_a_gather_outside_its_data(device, op, dtype):
    header = f"g (float[{ROWS}, {COLUMNS}] x, {index_type(op, dtype)} i) => (float[n, {COLUMNS}] y)"
    engine, _ = build(f"{header} {{ y = {op}(x, i) }}", device)
    x = normal(ROWS, COLUMNS)

    def inputs_with(index):
        return [x, indices_for(op, [1, index, -1], dtype)]

    assert_refuses_wild_indices(engine, inputs_with, dtype)
    np.testing.assert_array_equal(engine.run(inputs_with(-ROWS))["y"], x[[1, 0, -1]])


def test_a_token_outside_an_embedding_table(device):
    table, scale = normal(ROWS, COLUMNS), normal(COLUMNS)
    body = "e = Gather(table, ids)  s = Add(e, scale)  y = LayerNormalization(s, scale)"
    engine, expected = build(
        f"g (int64[1, n] ids) => (float[1, n, ?] y) {{ {body} }}", device, table=table, scale=scale
    )
    (right,) = expected.run(None, {"ids": np.array([[2, 3]])})
    assert_refuses_wild_indices(engine, lambda token: [np.array([[2, token]])], "int64")
    np.testing.assert_allclose(engine.run([np.array([[2, 3]])])["y"], right, atol=1e-5)


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(
    ("op", "dtype"), [("ScatterElements", "int64"), ("ScatterElements", "int32"), ("ScatterND", "int64")]
)
def test_a_scatter_outside_its_data(device, op, dtype, reduction):
    data = f"float[{ROWS}, {COLUMNS}]"
    header = f"g ({data} x, {index_type(op, dtype)} i, float[n, {COLUMNS}] u) => ({data} y)"
    engine, expected = build(f'{header} {{ y = {op}<reduction = "{reduction}">(x, i, u) }}', device)
    x, updates = normal(ROWS, COLUMNS), normal(3, COLUMNS)

    def feed(rows):
        return {"x": x, "i": indices_for(op, rows, dtype), "u": updates[: len(rows)]}

    assert_refuses_wild_indices(engine, lambda index: feed([1, 4, index]), dtype)
    np.testing.assert_array_equal(engine.run(feed([1, 4, -ROWS]))["y"], expected.run(None, feed([1, 4, 0]))[0])


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("data", ["x", "w"])
def test_a_wild_index_in_the_model_itself(device, op, data):
    """It may be found as early as the build."""
    x = normal(ROWS, COLUMNS)
    text = f"g (float[{ROWS}, {COLUMNS}] x) => (float[?, ?] y) {{ y = {op}({data}, i) }}"
    model = parse(text, w=x, i=indices_for(op, [ROWS + 2**32], "int64"))
    with pytest.raises(ValueError, match=r"out of range|must end inside its tensor"):
        tensorkiln.build(model, device=device, optimization_level=0).run([x])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("divisor", ["input", "weight"])
def test_integer_division_never_traps(device, dtype, divisor):
    """The lowest integer divided by -1 wraps around to itself, and leaves nothing."""
    lowest = int(np.iinfo(dtype).min)
    cases = [(0, 1, 0, 0, 0), (7, 2, 3, 1, 1)]
    if lowest < 0:
        cases += [(lowest, -1, lowest, 0, 0), (-7, 2, -3, 1, -1)]
    a, b, *expected = np.array(cases * 11, dtype).T.copy()
    vector = f"{dtype}[{len(a)}]"
    inputs, weights = ({"a": a, "b": b}, {}) if divisor == "input" else ({"a": a}, {"b": b})
    header = f"g ({', '.join(f'{vector} {name}' for name in inputs)}) => ({vector} q, {vector} m, {vector} r)"
    model = parse(f"{header} {{ q = Div(a, b)  m = Mod(a, b)  r = Mod<fmod = 1>(a, b) }}", **weights)
    engine = tensorkiln.build(model, device=device, optimization_level=0)
    np.testing.assert_array_equal(list(engine.run(inputs).values()), expected)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64"])
@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod = 1>"])
def test_an_integer_divided_by_zero_is_an_error(device, dtype, op):
    engine, _ = build(f"g ({dtype}[n] a, {dtype}[n] b) => ({dtype}[n] y) {{ y = {op}(a, b) }}", device)
    for count in (1, 37, 100_003):
        a, b = np.full(count, 7, dtype), np.full(count, 4, dtype)
        assert (engine.run([a, b])["y"] == (1 if op == "Div" else 3)).all()
        b[-1] = 0
        with pytest.raises(ValueError, match="divided by zero"):
            engine.run([a, b])


def test_a_size_divided_by_an_empty_one_is_an_error(device):
    body = "m = Shape(a)  n = Shape(b)  q = Div(m, n)  r = Mod(m, n)"
    engine, _ = build(f"g (float[m] a, float[n] b) => (int64[1] q, int64[1] r) {{ {body} }}", device)
    assert [y.item() for y in engine.run([normal(7), normal(2)]).values()] == [3, 1]
    with pytest.raises(ValueError, match="zero"):
        engine.run([normal(7), normal(0)])


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("float", 1e300), ("int32", 2**31), ("uint8", -1)])
def test_an_input_that_overflows_as_it_is_converted_is_an_error(device, dtype, value):
    engine, _ = build(f"g ({dtype}[n] x) => ({dtype}[n] y) {{ y = Abs(x) }}", device)
    np.testing.assert_array_equal(engine.run([np.array([2, 3], type(value))])["y"], [2, 3])
    with pytest.raises(ValueError, match="'x'"):
        engine.run([np.array([2, value])])


def test_a_context_reports_a_fault_once(device):
    engine, _ = build("g (int64[2] i) => (float[2, 8] y) { y = Gather(table, i) }", device, table=normal(ROWS, COLUMNS))
    context, indices, y = engine.context(), np.array([0, 1]), np.zeros((2, COLUMNS), np.float32)
    context.bind("i", indices)
    context.bind("y", y)
    for _ in range(4):  # A GPU replays a graph from the second run on.
        indices[1] = ROWS
        with pytest.raises(ValueError, match="out of range"):
            context.enqueue()
            context.synchronize()
        indices[1] = 2
        context.enqueue()
        context.synchronize()
        np.testing.assert_array_equal(y, normal(ROWS, COLUMNS)[[0, 2]])


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_an_endless_loop_is_an_error(device):
    engine, _ = build(
        """g (int64 trips, bool going, float[2] x) => (float[2] y) {
            y = Loop(trips, going, x) <body = step (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
                d = Identity(c)  w = Neg(v)
            }>
        }""",
        device,
    )
    with pytest.raises(ValueError, match=r"Loop.* has not ended after 1000000 iterations"):
        engine.run([np.array(2**63 - 1), np.array(True), normal(2)])
    np.testing.assert_array_equal(engine.run([np.array(3), np.array(True), normal(2)])["y"], -normal(2))


def test_an_engine_and_a_context_work_after_each_kind_of_error(device):
    engine, _ = build(
        """g (float[n] x, int64[2] shape, int64[2] tiles) => (float y) {
            a = Relu(x)  b = Reshape(a, shape)  c = Tile(b, tiles)  d = Softmax(c)  y = ReduceSum<keepdims = 0>(d)
        }""",
        device,
    )
    good = {"x": normal(6), "shape": np.array([2, 3]), "tiles": np.array([2, 2])}
    context, y = engine.context(), np.zeros((), np.float32)
    context.bind("y", y)

    def through_context(feed):
        for name, array in feed.items():
            context.bind(name, array)
        y[...] = 0
        context.enqueue()
        context.synchronize()
        return y

    for change, message in [
        ({"x": normal(2, 3)}, "'x' has the shape"),
        ({"shape": np.array([4, 4])}, "[Rr]eshape"),
        ({"tiles": np.array([-1, 1])}, "negative|at least"),
        ({"tiles": np.array([2**62, 2**62])}, "no tensor can have the shape"),
        ({"tiles": np.array([2**22, 2**22])}, "TiB|elements|no tensor"),  # More than an address space.
    ]:
        for run in (lambda feed: engine.run(feed)["y"], through_context):
            with pytest.raises(tensorkiln.Error, match=message):
                run(good | change)
            assert run(good) == pytest.approx(4)


@pytest.mark.parametrize("between", ["Identity(p)", "Transpose(p)"])
def test_the_log_of_a_softmax_keeps_its_small_values(device, between):
    engine, _ = build(f"g (float[1, 3] x) => (float[?, ?] y) {{ p = Softmax(x)  q = {between}  y = Log(q) }}", device)
    np.testing.assert_allclose(engine.run([np.float32([[0, -95, -200]])])["y"].ravel(), [0, -95, -200], atol=1e-4)


@pytest.mark.parametrize("attributes", ["", ", clip = 9.0"], ids=["core op", "loop"])
def test_a_length_beyond_its_sequence_is_an_error(device, attributes):
    text = f"""g (float[3, 1, 4] x, int32[1] lengths) => (float[3, 1, 1, 2] y) {{
        y = LSTM<hidden_size = 2{attributes}>(x, w, r, "", lengths)
    }}"""
    engine, session = build(text, device, w=normal(1, 8, 4), r=normal(1, 8, 2))
    for length in (2, 3):
        feed = {"x": normal(3, 1, 4), "lengths": np.int32([length])}
        np.testing.assert_allclose(engine.run(feed)["y"], session.run(None, feed)[0], atol=1e-4)
    for length in (4, -1):
        with pytest.raises(ValueError, match="out of range"):
            engine.run([normal(3, 1, 4), np.int32([length])])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fill", [-1e4, -1e9])
@pytest.mark.parametrize("length", [5, 256])
def test_a_finite_fill_outweighs_scores_that_are_lower_still(device, precision, fill, length):
    heads = f"float[1, 2, {length}, 64]"
    model = parse(
        f"""g ({heads} q, float[1, 2, 64, {length}] k, {heads} v) => (float[] y) {{
            raw = MatMul(q, k)  scores = Where(seen, raw, fill)  weights = Softmax(scores)  y = MatMul(weights, v)
        }}""",
        seen=np.tri(length, dtype=bool),
        fill=np.float32(fill),
    )
    q, k = np.zeros((1, 2, length, 64), np.float32), np.full((1, 2, 64, length), 8192, np.float32)
    q[:, 1] = -8192
    feed = {"q": q, "k": k, "v": normal(1, 2, length, 64)}
    engine = tensorkiln.build(model, device=device, precision=precision, optimization_level=0)
    assert device == "reference" or "Attention" in [layer.op for layer in engine.layers]
    np.testing.assert_allclose(engine.run(feed)["y"], oracle(model).run(None, feed)[0], atol=5e-3)
