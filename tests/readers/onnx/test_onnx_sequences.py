"""Sequences whose length only the run knows."""

import pytest
from onnx_models import assert_matches_on, normal, parse

import tensorkiln

NUMBERS = {"zero": 0, "one": 1, "last": -1, "zeros": [0], "ones": [1]}


def loop(body, rest, start="SequenceEmpty()"):
    """A loop over the rows of x, whose `body` turns the sequence s into t."""
    return parse(
        f"""g (float[n,2,m] x) => (float[] y) {{
          shape = Shape(x)  count = Gather(shape, zero)  first = Gather(x, zero)  start = {start}
          all = Loop(count, "", start) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {{
            d = Identity(c)  row = Gather(x, i)
            end = Add(i, ones)  part = Slice(row, zeros, end, minus)
            {body}
          }}>
          {rest}
        }}""",
        minus=[-1],
        **NUMBERS,
    )


BODIES = {
    "append": "t = SequenceInsert(s, {})",
    "twice": "u = SequenceInsert(s, {0})  n2 = Neg({0})  t = SequenceInsert(u, n2)",
    "prepend": "t = SequenceInsert(s, {}, zero)",
    "count": "k = SequenceLength(s)  f = Cast<to=1>(k)  v = Add({}, f)  t = SequenceInsert(s, v)",
    "sometimes": """two = Add(one, one)  r = Mod(i, two)  even = Equal(r, zero)
        t = If(even) <then_branch = p () => (seq(float) u) {{ u = SequenceInsert(s, {}) }},
                      else_branch = q () => (seq(float) v) {{
                        v = SequenceMap(s) <body = f (float[] e) => (float[] o) {{ o = Neg(e) }}>
                      }}>""",
}
FEEDS = [[normal(4, 2, 3)], [normal(1, 2, 5)], [normal(7, 2, 6)]]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(("item", "joining"), [("row", "axis=1, new_axis=1"), ("row", "axis=0"), ("part", "axis=-1")])
def test_a_loop_fills_a_sequence(device, body, item, joining):
    assert_matches_on(device, loop(BODIES[body].format(item), f"y = ConcatFromSequence<{joining}>(all)"), *FEEDS)


@pytest.mark.parametrize("item", ["row", "part"])
@pytest.mark.parametrize(
    "rest",
    [
        "y = SequenceAt(all, last)",
        "y = SequenceAt(all, one)",
        "less = SequenceErase(all)  y = ConcatFromSequence<axis=1>(less)",
        "less = SequenceErase(all, zero)  y = ConcatFromSequence<axis=1>(less)",
        "more = SequenceInsert(all, first, last)  y = ConcatFromSequence<axis=1>(more)",
    ],
)
def test_what_follows_the_loop(device, item, rest):
    assert_matches_on(device, loop(f"t = SequenceInsert(s, {item})", rest, "SequenceConstruct(first)"), *FEEDS)


def test_a_loop_reads_what_it_appended(device):
    body = "before = SequenceAt(s, last)  sum = Add(before, row)  t = SequenceInsert(s, sum)"
    model = loop(body, "y = ConcatFromSequence<axis=0, new_axis=1>(all)", "SequenceConstruct(first)")
    assert_matches_on(device, model, *FEEDS)


def test_bags_whose_bounds_are_sliced_from_the_offsets(device):
    """As PyTorch's dynamo exporter writes EmbeddingBag."""
    model = parse(
        """g (float[n,3] x, int64[m] offsets) => (float[] y) {
          size = Size(offsets)  count = Sub(size, one)  start = SequenceEmpty()
          all = Loop(count, "", start) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
            d = Identity(c)  a = Add(i, zeros)  e = Add(a, ones)  f = Add(e, ones)
            from = Slice(offsets, a, e)  to = Slice(offsets, e, f)  empty = Equal(from, to)
            bag = If(empty) <then_branch = p () => (float[] u) { u = Constant<value = float[1,3] {0, 0, 0}>() },
                             else_branch = q () => (float[] v) { rows = Slice(x, from, to) v = ReduceSum(rows, zeros) }>
            t = SequenceInsert(s, bag)
          }>
          y = ConcatFromSequence<axis=0>(all)
        }""",
        one=1,
        zeros=[0],
        ones=[1],
    )
    assert_matches_on(device, model, [normal(6, 3), [0, 2, 2, 6]], [normal(4, 3), [0, 4]])


@pytest.mark.parametrize("rows", ["n", 4])
def test_pytorchs_unbind_drops_the_axis(device, rows):
    body = "all = SplitToSequence<keepdims=0>(x, one)  y = SequenceAt(all, one)"
    assert_matches_on(device, parse(f"g (float[{rows},3] x) => (float[] y) {{ {body} }}", one=1), [normal(4, 3)])


def test_items_that_differ_cannot_be_stacked(device):
    model = loop("t = SequenceInsert(s, part)", "y = ConcatFromSequence<axis=0, new_axis=1>(all)")
    with pytest.raises(ValueError, match="must agree on axis 1"):
        tensorkiln.build(model, device=device).run([normal(3, 2, 3)])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    "split", ["<axis={}>(x)", "<axis={}, keepdims=0>(x)", "<axis={}>(x, two)", "<axis={}>(x, parts)"]
)
def test_a_split_into_any_number_of_parts(device, axis, split):
    model = parse(
        f"""g (float[a,b,c] x, int64[k] parts) => (float[] y, float[] z, int64 count) {{
          all = SplitToSequence{split.format(axis)}  count = SequenceLength(all)
          y = SequenceAt(all, last)  less = SequenceErase(all, zero)
          z = ConcatFromSequence<axis={min(axis, 1) if "keep" in split else axis}>(less)
        }}""",
        two=2,
        **NUMBERS,
    )
    assert_matches_on(device, model, [normal(5, 5, 5), [1, 0, 4]], [normal(4, 4, 4), [3, 1]])


def test_repeat_interleave_as_pytorch_writes_it(device):
    model = parse(
        """g (float[2,n,4] x, int64[k] repeats) => (float[] y) {
          count = Shape(repeats)  sizes = ConstantOfShape<value = int64[1] {1}>(count)
          rs = SplitToSequence(repeats, sizes)  xs = SplitToSequence<axis=1>(x, sizes)  none = SequenceEmpty()
          all = Loop(count, "", none) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
            d = Identity(c)  r = SequenceAt(rs, i)  part = SequenceAt(xs, i)
            shape = Concat<axis=0>(ones, r, ones)  repeated = Expand(part, shape)  t = SequenceInsert(s, repeated)
          }>
          y = ConcatFromSequence<axis=1>(all)
        }""",
        **NUMBERS,
    )
    assert_matches_on(
        device, model, [normal(2, 3, 4), [2, 0, 3]], [normal(2, 1, 4), [1]], [normal(2, 40, 4), range(40)]
    )
