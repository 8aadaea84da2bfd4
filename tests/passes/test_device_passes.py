"""Each pass that runs for one device: the graph before and after, its switch, why it declines, and its answers."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import normal, oracle, parse
from padded_encoder import FORMS, RELATIVE_BIAS_AND_UNFUSED_HEADS, encoder
from stand_in_gpu import machine, make_toolkit, needs_stand_in

import tensorkiln

CHANNELS_LAST = "image = Transpose<perm = [0, 3, 1, 2]>(x)"
RESULT_LAST = "y = Transpose<perm = [0, 2, 3, 1]>(result)"


@dataclass
class Case:
    """`made` is what the pass adds to the plan. Making `shared` an output as well stops it, for the `reason`."""

    name: str
    device: str
    inputs: str
    nodes: str
    made: list[str]
    shared: str | None = None
    reason: str | None = None
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ("y",)
    precision: str | None = None

    @property
    def words(self):
        return ["--precision", self.precision] if self.precision else []

    def model(self, *first_outputs):
        outputs = ", ".join(f"float[] {name}" for name in (*first_outputs, *self.outputs))
        weights = {name: normal(*shape, seed=seed) / 8 for seed, (name, shape) in enumerate(self.weights.items())}
        return parse(f"g ({self.inputs}) => ({outputs}) {{ {self.nodes} }}", opset=23, **weights)


CASES = [
    Case(
        "depthwise_fusion",
        "cpu",
        "float[1, 56, 56, 16] x",
        f"""{CHANNELS_LAST} wide = Conv(image, expand) deep = Conv<group = 64, pads = [1, 1, 1, 1]>(wide, depthwise)
        result = Conv(deep, project) {RESULT_LAST}""",
        ["Conv Conv Conv"],
        "deep",
        "another node reads its result",
        {"expand": (64, 16, 1, 1), "depthwise": (64, 1, 3, 3), "project": (16, 64, 1, 1)},
    ),
    Case(
        "prologue_fusion",
        "cpu",
        "float[1, 8, 8, 16] x",
        f"{CHANNELS_LAST} active = Relu(image) result = Conv(active, w) {RESULT_LAST}",
        ["Unary Conv"],
        "active",
        "another node reads its result",
        {"w": (16, 16, 1, 1)},
    ),
    *(
        Case(
            "concat_aliasing",
            device,
            "float[64, 64] x",
            "a = MatMul(x, v) b = MatMul(a, w) c = MatMul(b, u) y = Concat<axis = 1>(a, b)",
            ["alias MatMul"] * 2,
            "a",
            "its result is an output",
            {"u": (64, 64), "v": (64, 64), "w": (64, 64)},
            ("y", "c"),
        )
        for device in ("cpu", "cuda")
    ),
    Case(
        "concat_output_fusion",
        "cuda",
        "float[64, 64] x, float[64, 64] z",
        "a = MatMul(x, w) b = Softmax(z) y = Concat<axis = 1>(a, b, x)",
        ["MatMul Softmax Concat"],
        "a",
        "another node reads its result",
        {"w": (64, 64)},
    ),
    Case(
        "follower_fusion",
        "cuda",
        "float[64, 64] x, float[64, 64] z",
        "a = Softmax(x) flipped = Transpose(a) y = Mul(a, z) columns = Mul(flipped, z)",
        ["Softmax Binary"],
        "columns",
        "its result is not read once and in order",
    ),
    Case(
        "excitation_fusion",
        "cuda",
        "float[2, 9, 32] x",
        """pixels = Constant<value_ints = [1]>() mean = ReduceMean(x, pixels) hidden = MatMul(mean, squeeze)
        sums = MatMul(hidden, expand) gate = Sigmoid(sums) y = Mul(x, gate)""",
        ["MatMul MatMul Binary"],
        "hidden",
        "another node reads its result",
        {"squeeze": (32, 4), "expand": (4, 32)},
    ),
    Case(
        "bias_fusion",
        "cuda",
        "float[1, 2, 24, 16] x, float[1, 2, 24, 1] rows, float[1, 2, 1, 24] columns",
        "bias = Mul(rows, columns) y = Attention(x, x, x, bias)",
        ["Binary Attention"],
        "bias",
        "another node reads its result",
    ),
    Case(
        "residual_fusion",
        "cuda",
        "float[64, 64] x, float[64, 64] z",
        "sum = Add(x, z) early = Softmax(sum) normed = LayerNormalization(sum, gain) y = MatMul(normed, sum)",
        ["Binary Norm"],
        "early",
        "an earlier node reads its result",
        {"gain": (64,)},
    ),
    Case(
        "norm_fusion",
        "cuda",
        "float[2, 128] x",
        "normed = LayerNormalization(x, gain) y = MatMul(normed, w)",
        ["Norm MatMul"],
        "normed",
        "another kind of kernel reads its result",
        {"gain": (128,), "w": (128, 128)},
    ),
    Case(
        "depthwise_fusion",
        "cuda",
        "float[1, 14, 14, 16] x",
        f"""{CHANNELS_LAST} wide = Conv(image, expand) deep = Conv<group = 64, pads = [1, 1, 1, 1]>(wide, depthwise)
        result = Conv(deep, project) {RESULT_LAST}""",
        ["Conv Conv Conv"],
        "deep",
        "another node reads its result",
        {"expand": (64, 16, 1, 1), "depthwise": (64, 1, 3, 3), "project": (16, 64, 1, 1)},
        precision="fp16",
    ),
    Case(
        "pool_fusion",
        "cuda",
        "float[1, 32, 32, 16] x",
        f"""{CHANNELS_LAST} wide = Conv(image, w) pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(wide)
        result = Conv(pooled, v) {RESULT_LAST}""",
        ["Conv Pool"],
        "wide",
        "another node reads its result",
        {"w": (64, 16, 3, 3), "v": (16, 64, 3, 3)},
        precision="fp16",
    ),
    Case(
        "norm_output_fusion",
        "cuda",
        "float[256, 64] x",
        "a = MatMul(x, v) early = MatMul(a, u) normed = LayerNormalization(a, gain) y = MatMul(normed, w)",
        ["MatMul Norm"],
        "early",
        "an earlier node reads its result",
        {"v": (64, 384), "u": (384, 512), "gain": (384,), "w": (384, 512)},
        precision="fp16",
    ),
    Case(
        "gate_fusion",
        "cuda",
        "float[256, 64] x",
        "a = MatMul(x, v) b = MatMul(x, w) gate = Sigmoid(b) y = Mul(a, gate)",
        ["MatMul MatMul"],
        "a",
        "its result is an output",
        {"v": (64, 128), "w": (64, 128)},
        precision="fp16",
    ),
    Case(
        "chain_fusion",
        "cuda",
        "float[4096, 64] x",
        "a = MatMul(x, v) b = Relu(a) flipped = Transpose(b) early = MatMul(flipped, x) y = MatMul(b, w)",
        ["MatMul MatMul"],
        "early",
        "an earlier node reads its result",
        {"v": (64, 128), "w": (128, 64)},
        precision="fp16",
    ),
    Case(
        "concat_input_fusion",
        "cuda",
        "float[1, 8, 8, 64] a, float[1, 8, 8, 64] b",
        f"x = Concat<axis = 3>(a, b) {CHANNELS_LAST} result = Conv(image, w) {RESULT_LAST}",
        ["Concat Conv"],
        "x",
        "its result is an output",
        {"w": (64, 128, 3, 3)},
    ),
    Case(
        "prologue_fusion",
        "cuda",
        "float[1, 3, 32, 32] x",
        f"active = Tanh(x) result = Conv<strides = [2, 2]>(active, w) {RESULT_LAST}",
        ["Unary Conv"],
        "active",
        "its result is an output",
        {"w": (64, 3, 3, 3)},
    ),
    Case(
        "shortcut_fusion",
        "cuda",
        "float[64, 64] x, float[64, 128] z",
        "a = MatMul(x, v) b = MatMul(z, w) y = Add(a, b)",
        ["MatMul MatMul"],
        "a",
        "its result is an output",
        {"v": (64, 64), "w": (128, 64)},
    ),
    Case(
        "producer_fusion",
        "cuda",
        "float[64, 64] x",
        "a = Tanh(x) y = Softmax(a)",
        ["Unary Softmax"],
        "a",
        "its result is stored anyway",
    ),
]
EACH_CASE = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{case.name}-{case.device}", marks=[needs_stand_in] * (case.device == "cuda"))
        for case in CASES
    ],
)


def op_of(line):
    return re.search(r" = (\w+)", line)[1]


def regions_and_aliases(text):
    ops = {line.partition(":")[0].split()[-1]: op_of(line) for line in text.splitlines() if re.search(r"%\d+: ", line)}
    regions = re.findall(r"^region \{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)
    aliases = re.findall(r"^alias (%\d+)", text, re.MULTILINE)
    return [" ".join(map(op_of, region.splitlines())) for region in regions] + [
        f"alias {ops[value]}" for value in aliases
    ]


@pytest.fixture
def plan(kiln, tmp_path):
    """Builds a model, for an H100 if not for the CPU. Returns the device's dumps by stage, in order, and the log."""

    def build(model, device, *words):
        folder = tmp_path / f"build{len(list(tmp_path.glob('build*')))}"
        onnx.save(model, tmp_path / "model.onnx")
        words += (f"--device={device}", "--optimization-level=0", "--threads=1", "--verbose", "--dump-ir", folder)
        gpu = (
            machine(KILN_NVRTC=make_toolkit(tmp_path, "13.0-90"), XDG_CACHE_HOME=tmp_path, KILN_CUDA_KERNELS="fused")
            if device == "cuda"
            else None
        )
        if "--precision" not in words:
            words += ("--precision", "tf32" if device == "cuda" else "fp32")
        done = kiln("build", tmp_path / "model.onnx", *words, "-o", tmp_path / "engine", env=gpu)
        return {path.stem.split("-")[2]: path.read_text() for path in sorted(folder.glob("device-*"))}, done.stderr

    return build


def before_and_after(dumps, name):
    stages = list(dumps)
    return [regions_and_aliases(dumps[stage]) for stage in (stages[stages.index(name) - 1], name)]


@EACH_CASE
def test_a_pass_shows_what_it_made(plan, case):
    dumps, _ = plan(case.model(), case.device, *case.words)
    assert before_and_after(dumps, case.name) == [[], case.made]


@EACH_CASE
def test_a_disabled_pass_changes_the_steps(plan, case):
    fused, apart = (
        plan(case.model(), case.device, *case.words, *words)[0] for words in ([], ["--disable-passes", case.name])
    )
    assert case.name not in apart and not any(case.name in text for text in apart.values())
    assert apart["steps"] != fused["steps"]


@EACH_CASE
def test_a_pass_says_why_it_declined(plan, case):
    _, log = plan(case.model(case.shared), case.device, *case.words)
    assert re.search(rf"{case.name} keeps .* apart from .*: {case.reason}", log), log


@EACH_CASE
@pytest.mark.parametrize("is_disabled", [False, True])
def test_answers_are_the_same_with_and_without_a_pass(request, monkeypatch, case, is_disabled):
    monkeypatch.setenv("KILN_CUDA_KERNELS", os.environ.get("KILN_CUDA_KERNELS", "fused"))
    device = request.getfixturevalue("cuda") if case.device == "cuda" else "cpu"
    model, precision = case.model(), case.precision or ("tf32" if case.device == "cuda" else "fp32")
    session = oracle(model)
    feed = {value.name: normal(*value.shape, seed=seed) for seed, value in enumerate(session.get_inputs())}
    engine = tensorkiln.build(model, device=device, precision=precision, disable_passes=[case.name] * is_disabled)
    for actual, expected in zip(engine.run(feed).values(), session.run(None, feed), strict=True):
        assert np.linalg.norm(actual - expected) <= (1e-5 if precision == "fp32" else 2e-3) * np.linalg.norm(expected)


def test_a_chain_has_one_precision(plan):
    text = "g (float[4096, 64] x) => (float[] y) { a = MatMul(x, v) b = Relu(a) y = MatMul(b, w) }"
    model = parse(text, v=normal(64, 128), w=normal(128, 64))
    model.graph.node[-1].name = "last"
    _, log = plan(model, "cuda", "--precision", "fp16", "--layer-precisions", "last=bf16")
    assert re.search("chain_fusion keeps .*: they multiply in different precisions", log), log


def test_concat_chaining_lets_dense_blocks_share_one_buffer(plan):
    text = """g (float[8, 16] x) => (float[] y) {
        a = Tanh(x) b = MatMul(a, u) ab = Concat<axis = 1>(a, b) c = MatMul(ab, v) y = Concat<axis = 1>(a, b, c)
    }"""
    model = parse(text, u=normal(16, 16), v=normal(32, 16))
    chained, apart = (plan(model, "cpu", *words)[0] for words in ([], ["--disable-passes", "concat_chaining"]))

    def parts(dump):
        return [operands.count("%") for operands in re.findall(r"= Concat.*?\((%.*?)\)", dump)]

    assert (parts(apart["concat_aliasing"]), parts(chained["concat_chaining"])) == ([2, 3], [2, 2])
    assert "copy" in apart["steps"] and "copy" not in chained["steps"]


@needs_stand_in
def test_dense_blocks_need_no_copies_on_an_h100(plan):
    text = f"""g (float[1, 8, 8, 32] x) => (float[] y) {{
        {CHANNELS_LAST} a = Conv(image, w32) b = Conv(a, v32) ab = Concat<axis = 1>(a, b) c = Conv(ab, w64)
        abc = Concat<axis = 1>(a, b, c) d = Conv(abc, w96) abcd = Concat<axis = 1>(a, b, c, d)
        result = Conv(abcd, w128) {RESULT_LAST}
    }}"""
    names = ("w32", "v32", "w64", "w96", "w128")
    model = parse(text, **{name: normal(32, int(name[1:]), 1, 1, seed=seed) for seed, name in enumerate(names)})
    chained, apart = (plan(model, "cuda", *words)[0] for words in ([], ["--disable-passes", "concat_chaining"]))
    assert "elementwise" in apart["steps"] and "elementwise" not in chained["steps"]


@needs_stand_in
def test_channel_packing_pads_odd_channels_unless_they_are_seen(plan):
    nodes = f"{CHANNELS_LAST} odd = Conv(image, v) active = Relu(odd) result = Conv(active, w) {RESULT_LAST}"
    case = Case("", "cuda", "float[1, 8, 8, 32] x", nodes, [], weights={"v": (45, 32, 1, 1), "w": (32, 45, 3, 3)})
    assert "[1, 8, 8, 48]" in plan(case.model(), "cuda")[0]["channel_packing"]
    assert (
        "[1, 8, 8, 48]" not in plan(case.model(), "cuda", "--disable-passes", "channel_packing")[0]["concat_aliasing"]
    )
    assert re.search("channel_packing keeps .*: it needs the channels in", plan(case.model("active"), "cuda")[1])


@needs_stand_in
def test_view_untangling_multiplies_heads_where_they_lie(plan):
    text = """g (float[2, 64, 4, 32] x) => (float[] y) {
        merged = Constant<value_ints = [8, 64, 32]>() heads = Transpose<perm = [0, 2, 1, 3]>(x)
        a = Reshape(heads, merged) b = Transpose<perm = [0, 2, 1]>(a) y = MatMul(a, b)
    }"""
    words = ([], ["--disable-passes", "view_untangling"])
    assert [plan(parse(text), "cuda", *each)[0]["steps"].count("\n") for each in words] == [1, 2]


@needs_stand_in
def test_upsampling_folding_convolves_the_small_image(plan):
    nodes = f"""{CHANNELS_LAST} twice = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>() large = Resize(image, , twice)
        result = Conv<pads = [1, 1, 1, 1]>(large, w) {RESULT_LAST}"""
    case = Case("", "cuda", "float[1, 16, 16, 32] x", nodes, [], weights={"w": (8, 32, 3, 3)})
    assert "Resize{" not in plan(case.model(), "cuda")[0]["upsampling_folding"]
    assert "Resize{" in plan(case.model(), "cuda", "--disable-passes", "upsampling_folding")[0]["concat_aliasing"]
    assert re.search("upsampling_folding keeps .*: another node reads", plan(case.model("large"), "cuda")[1])


@needs_stand_in
def test_attention_packing_leaves_no_copies_around_attention(plan):
    def reads_a_gemm(model, *words):
        dumps, log = plan(model, "cuda", "--padding-mask=mask", *words)
        queries = re.search(r"= attention \S+?\((%\d+)", dumps["steps"])[1]
        return f"{queries} = wgmma" in dumps["steps"], log

    assert reads_a_gemm(encoder(width=64))[0]
    assert not reads_a_gemm(encoder(width=64), "--disable-passes", "attention_packing")[0]
    _, log = reads_a_gemm(encoder(width=64, **FORMS["a bias for each head"]))
    assert re.search("attention_packing keeps .*: its bias depends on the head", log)
    merged = encoder(width=64, shape="1, length", mask_shape="1, length", **RELATIVE_BIAS_AND_UNFUSED_HEADS)
    assert re.search("attention_packing keeps .*: its operands are not plain", reads_a_gemm(merged)[1])


@needs_stand_in
def test_row_skipping_leaves_the_count_of_tokens_on_the_gpu(plan):
    def log_of(*words):
        return plan(encoder(width=64), "cuda", "--padding-mask=mask", *words)[1]

    assert "with no wait" in log_of()
    assert "with no wait" not in log_of("--disable-passes", "row_skipping")
    assert re.search("row_skipping: the kernel of .* needs the host", log_of("--exclude", "Tanh"))


def test_byte_function_fusion_makes_one_layer_of_a_quantised_activation(plan):
    text = """g (uint8[8, 64] x) => (uint8[8, 64] y) {
        a = DequantizeLinear(x, step, zero)  b = Tanh(a)  q = QuantizeLinear(b, step, zero)
        c = DequantizeLinear(q, step, zero)  d = Sigmoid(c)  r = QuantizeLinear(d, step, zero)
        e = DequantizeLinear(r, step, zero)  f = Mul(c, e)  y = QuantizeLinear(f, step, zero)
    }"""
    model = parse(text, step=np.float32(1 / 64), zero=np.uint8(128))
    words = ("--disable-passes", "elementwise_fusion")
    joined, apart = (plan(model, "cpu", words[0], words[1] + more)[0] for more in ("", ",byte_function_fusion"))
    assert joined["steps"].count("\n") == 1 < apart["steps"].count("\n")


@pytest.mark.parametrize(
    ("name", "nodes", "reason"),
    [
        (
            "concat_chaining",
            "a = Tanh(z) b = Sigmoid(z) other = Concat<axis = 0>(a, b) y = Concat<axis = 1>(a, b, z)",
            "it joins along another axis",
        ),
        (
            "concat_chaining",
            "a = Tanh(z) b = Sigmoid(z) other = Concat<axis = 1>(b, a) y = Concat<axis = 1>(a, b, z)",
            "it does not join exactly the parts before the last",
        ),
        (
            "byte_function_fusion",
            "other = DequantizeLinear(x, step) b = Mul(other, z) y = QuantizeLinear(b, step)",
            "the result depends on more than one tensor",
        ),
    ],
)
def test_a_rewrite_for_the_cpu_says_why_it_declined(plan, name, nodes, reason):
    text = f"g (uint8[8, 64] x, float[8, 64] z) => ({'uint8' if 'step' in nodes else 'float'}[] y, float[] other)"
    model = parse(f"{text} {{ {nodes} }}", step=np.float32(1 / 64))
    _, log = plan(model, "cpu", "--disable-passes", "elementwise_fusion")
    assert re.search(rf"{name} keeps .* apart from .*: {reason}", log), log


@needs_stand_in
def test_append_fusion_writes_both_caches_and_the_queries(plan):
    text = """g (float[1, 2, 1, 16] x, float[1, 2, P, 16] past_key, float[1, 2, P, 16] past_value)
        => (float[] y, float[] present_key, float[] present_value) {
        q = Tanh(x) v = Relu(x)
        y, present_key, present_value = Attention(q, x, v, "", past_key, past_value)
    }"""
    state = ("--state", "past_key=present_key,past_value=present_value")
    fused, _ = plan(parse(text, opset=23), "cuda", *state)
    assert before_and_after(fused, "append_fusion") == [[], ["Unary Append Append Attention"]]
    apart, _ = plan(parse(text, opset=23), "cuda", *state, "--disable-passes", "append_fusion")
    assert (fused["steps"].count("= append"), apart["steps"].count("= append")) == (1, 2)


@needs_stand_in
def test_the_architecture_page_shows_a_real_build(plan, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    (source,) = re.findall(r"```onnx\n(.*?)```", page, re.DOTALL)
    plan(parse(source, w=normal(64, 64)), "cuda")
    dumps = [set(path.read_text().splitlines()) for path in tmp_path.glob("build0/*")]
    excerpts = re.findall(r"```(?:text|cuda)\n(.*?)```", page, re.DOTALL)
    assert excerpts and [text for text in excerpts if not any(set(text.splitlines()) <= dump for dump in dumps)] == []


def test_every_device_pass_is_tested_and_listed(plan, kiln):
    dumps, _ = plan(CASES[0].model(), "cpu")
    tested = {case.name for case in CASES} | {"concat_chaining", "append_fusion", "byte_function_fusion"}
    tested |= {"channel_packing", "upsampling_folding", "view_untangling", "attention_packing", "row_skipping"}
    assert set(dumps) - {"steps", "kernels"} == tested <= {row["name"] for row in kiln.json("passes")["passes"]}
