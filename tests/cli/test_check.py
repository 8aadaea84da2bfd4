"""`kiln check` must not pass an engine of one model against the file of another."""

import numpy as np
import pytest
from onnx_models import normal

import tensorkiln


@pytest.fixture
def check(kiln, tmp_path):
    def run(model, against, *options, status, **settings):
        tensorkiln.build(model, device="cpu", optimization_level=0, **settings).save(engine := tmp_path / "engine.kiln")
        return kiln("check", engine, "--against", against, *options, status=status).stdout

    return run


@pytest.mark.parametrize("row", [2, 555, 999])
def test_every_row_of_an_embedding_table_counts(check, text_model, row):
    text, table = "(int64[1, 16] ids) => (float[1, 16, 8] y) { y = Gather(table, ids) }", normal(1000, 8)
    model = text_model(text, table=table)
    table[row] += 1
    check(model, model, status=0)
    check(model, text_model(text, table=table), status=1)


LOOKUPS = {
    "offset": "next = Add(ids, one)  y = Gather(table, next)",
    "modulus": "rest = Mod(ids, rows)  y = Gather(table, rest)",
    "one-hot": "hot = OneHot(ids, rows, off_on)  y = MatMul(hot, table)",
    "columns": """first, second = Split<axis = 1, num_outputs = 2>(ids)
        a = Gather(few, first)  b = Gather(table, second)  y = Add(a, b)""",
}


@pytest.mark.parametrize("body", LOOKUPS.values(), ids=LOOKUPS)
def test_ids_reach_a_table_by_any_route(check, text_model, body):
    text, table = f"(int64[8, 2] ids) => (float[8, ?, 8] y) {{ {body} }}", normal(100, 8)
    shared = {"one": np.int64(1), "rows": np.int64(100), "off_on": np.float32([0, 1]), "few": normal(3, 8)}
    model = text_model(text, table=table, **shared)
    table[99] += 1
    check(model, model, status=0)
    check(model, text_model(text, table=table, **shared), status=1)


def test_rows_that_are_left_unread_are_pointed_out(kiln, text_model):
    model = text_model("(int64[1] ids) => (float[1, 2] y) { y = Gather(table, ids) }", table=normal(40960, 2))
    assert "only 10% of the rows" in kiln("check", model, "--against", model, "--device=cpu").stderr


def test_a_mask_in_an_output_hides_no_difference(check, text_model):
    text, mask = (
        "(float[2, 8] x) => (float[2, 8] y) { z = MatMul(x, w)  y = Add(z, mask) }",
        np.float32([0] * 7 + [-1e9]),
    )
    model, other = (text_model(text, w=normal(8, 8, seed=seed), mask=mask) for seed in (0, 1))
    check(model, model, status=0, precision="fp16")
    check(model, other, status=1)


@pytest.mark.parametrize(("dtype", "code"), [("int64", 7), ("float", 1)])
def test_ids_that_are_off_by_one_fail(check, text_model, dtype, code):
    text = f"""(float[8, 4000] x) => ({dtype}[8, 1] y) {{
        best = ArgMax<axis = 1>(x)  ids = Add(best, offset)  y = Cast<to = {code}>(ids)
    }}"""
    model, other = (text_model(text, offset=np.int64([offset])) for offset in (100_000, 100_001))
    check(model, model, status=0, precision="fp32")
    check(model, other, status=1, precision="fp32")


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("zero = Sub(x, x)  y = Div(zero, zero)", "all NaN"),
        ("none = Less(x, x)  y = Compress(x, none)", "empty"),
    ],
)
def test_outputs_that_show_nothing_fail(check, text_model, body, why):
    model = text_model(f"(float[4] x) => (float[?] y) {{ {body} }}")
    assert why in check(model, model, status=1)


def test_other_magnitudes_are_tried_before_giving_up(check, text_model):
    text = "(float[64] x) => (float[64] y) { less = Sub(x, two)  root = Sqrt(less)  y = Mul(root, w) }"
    model, other = (text_model(text, two=np.float32(2), w=normal(64, seed=seed)) for seed in (0, 1))
    check(model, model, status=0)
    check(model, other, status=1)


def test_a_narrow_cpu_engine_is_judged_as_a_gpu_would_round_it(check, text_model, tmp_path):
    text = "(float[4, 32] x) => (float[4, 32] y) { hot = MatMul(x, up)  y = MatMul(hot, down) }"
    model = text_model(text, up=normal(32, 32), down=normal(32, 32, seed=1))
    np.save(large := tmp_path / "x.npy", normal(4, 32) * 1e4)
    check(model, model, status=0, precision="fp16")
    assert "overflows" in check(model, model, "-i", large, status=1, precision="fp16")


def test_the_layer_at_fault_is_blamed(check, text_model):
    text = """(int64[1, 8] ids) => (float[1, 8, 16] y) {
        next = Add(ids, one)  rows = Gather(table, next)  first = MatMul(rows, a)
        relu = Relu(first)  y = MatMul(relu, b)
    }"""
    shared = {"one": np.int64(1), "table": normal(50, 16), "a": normal(16, 16)}
    model, other = (text_model(text, b=normal(16, 16, seed=seed), **shared) for seed in (1, 2))
    assert "'y' (MatMul" in check(model, other, status=1, precision="fp16").partition("first layer that strays")[2]
