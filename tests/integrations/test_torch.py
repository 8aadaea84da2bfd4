import copy
import ctypes
import logging

import numpy as np
import pytest

import tensorkiln

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def torch(caplog):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "tensorkiln"), torch.no_grad():
        yield torch


@pytest.fixture(params=["cpu", "cuda"])
def place(request, torch):
    torch.backends.cudnn.allow_tf32 = False
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture
def compiled(torch):
    from tensorkiln._torch_backend import compile_graph

    def compile(model, dynamic=None, **options):
        return torch.compile(model, backend=compile_graph, dynamic=dynamic, options={"optimization_level": 0} | options)

    return compile


@pytest.fixture
def net(torch):
    nn = torch.nn
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8 * 6 * 6, 5)]
    net = nn.Sequential(*layers)
    net(torch.randn(4, 3, 8, 8))
    return net.eval()


def said(caplog, start):
    return [record.message for record in caplog.records if record.message.startswith(start)]


def assert_same(actual, expected):
    import torch

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_one_engine_serves_every_batch(torch, compiled, net, place, caplog):
    fast = compiled(net.to(place), dynamic=True)
    for batch in (4, 7, 2):
        x = torch.randn(batch, 3, 8, 8, device=place)
        assert_same(fast(x), net(x))
    assert len(said(caplog, "Built an engine")) == 1
    assert not said(caplog, "Left to PyTorch") + said(caplog, "Refitted")


@pytest.mark.parametrize("owner", ["torch", "numpy"])
def test_weights_are_never_stale(torch, compiled, net, caplog, owner):
    if owner == "numpy":
        net[0].weight.data = torch.from_numpy(net[0].weight.numpy().copy())
    fast, x = compiled(net), torch.randn(2, 3, 8, 8)
    view, address = net[0].weight.detach().numpy(), net[0].bias.data_ptr()
    changes = [
        lambda: np.copyto(view, view[::-1].copy()),
        lambda: ctypes.memset(address, 0, 8),
        lambda: net[0].weight.data.mul_(2),
        lambda: net[0].weight.add_(0.1),
        lambda: net[1].running_mean.add_(1),
        lambda: net[4].bias.detach().numpy().fill(3),
        lambda: setattr(net[4], "weight", torch.nn.Parameter(torch.randn(5, 288))),
        lambda: net.load_state_dict({name: tensor.abs() for name, tensor in net.state_dict().items()}),
    ]
    for change in [lambda: None, *changes]:
        change()
        assert_same(fast(x), copy.deepcopy(net)(x))
        assert_same(fast(x), net(x))
    assert (len(said(caplog, "Built an engine")), len(said(caplog, "Refitted"))) == (1, len(changes))


def test_what_no_engine_can_run_is_left_to_pytorch(torch, compiled, place, caplog):
    def function(x, counter):
        counter.add_(1)
        y = torch.digamma((x.sin() * 2 + 3).t())
        y[0].mul_(counter)
        return (y.exp() + 1).t().reshape(-1), x[0]

    x, counters = torch.randn(3, 4, device=place), torch.ones(2, 1, device=place)
    actual = compiled(function)(x, counters[0].clone())
    assert_same(actual, function(x, counters[1]))
    assert actual[1].data_ptr() == x.data_ptr()
    assert "digamma" in said(caplog, "Left to PyTorch")[0]
    assert len(said(caplog, "Built an engine")) >= 2


def test_gradients_come_from_pytorch_with_a_warning(torch, compiled, net, caplog):
    x = torch.randn(2, 3, 8, 8)
    with torch.enable_grad():
        actual, expected = (torch.autograd.grad(f(x).sum(), net[0].weight) for f in (compiled(net), net))
    assert_same(actual, expected)
    assert said(caplog, "PyTorch runs a graph that records gradients")


def test_an_unknown_option_is_refused(torch, compiled, net):
    with pytest.raises(Exception, match="precision"):
        compiled(net, precison="fp16")(torch.randn(2, 3, 8, 8))


def test_a_module_builds_saves_and_refits(torch, net, tmp_path):
    x = torch.randn(6, 3, 8, 8)
    expected = net(x)
    tensorkiln.build(net.train(), example_inputs=x[:1], max_batch_size=8).save(tmp_path / "net.kiln")
    assert net.training
    engine = tensorkiln.load(tmp_path / "net.kiln")
    assert_same(*engine.run([x]).values(), expected)
    net.eval()[0].weight.mul_(3)
    engine.refit({spec.name: net.state_dict()[spec.name] for spec in engine.weights})
    np.testing.assert_allclose(*engine.run([x.numpy()]).values(), net(x), atol=1e-4)
    with pytest.raises(ValueError, match="example_inputs"):
        tensorkiln.build(net)


def test_gpu_tensors_stay_in_the_callers_stream(torch, compiled, net, cuda):
    fast, stream = compiled(net.cuda()), torch.cuda.Stream()
    x = torch.zeros(2, 3, 8, 8, device=cuda)
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        y = fast(x.fill_(1))
    stream.synchronize()
    torch.testing.assert_close(y, net(x), rtol=1e-2, atol=1e-2)


def test_a_transformer_takes_any_batch_and_length(torch, compiled, caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()

    def tokens(batch, length):
        return {
            "input_ids": torch.randint(50, (batch, length)),
            "attention_mask": torch.ones(batch, length).tril().long(),
        }

    fast = compiled(bert, dynamic=True)
    ranges = [tensorkiln.Input(name, min=(1, 1), max=(8, 16)) for name in tokens(1, 1)]
    engine = tensorkiln.build(bert, example_inputs=tokens(2, 5), inputs=ranges)
    for feeds in (tokens(3, 7), tokens(4, 9)):
        expected = bert(**feeds).last_hidden_state
        assert_same(fast(**feeds).last_hidden_state, expected)
        assert_same(next(iter(engine.run(feeds).values())), expected)
    assert len(said(caplog, "Built an engine")) == 1
    assert not said(caplog, "Left to PyTorch")


def module_of(torch, call):
    return type("Module", (torch.nn.Module,), {"forward": lambda self, x: call(self, x)})()


CONDITIONS = {
    "larger": (lambda x: x + 100 if x.shape[0] > 4 else x.tanh(), (2, 8), (4, 3), (5, 8)),
    "one": (lambda x: x + 100 if x.shape[0] == 1 else x.tanh(), (2, 8), (9, 3), (1, 8)),
    "len": (lambda x: x / len(x), (2, 8), (2, 3), (3, 8)),
    "multiple": (lambda x: x[:, : -(x.shape[1] % 4)] if x.shape[1] % 4 else x + 1, (2, 8), (3, 12), (2, 9)),
    "range": (lambda x: sum(x[:, i] for i in range(x.shape[1] // 4)), (2, 8), (3, 11), (2, 12)),
    "int": (lambda x: x * int(x.shape[0] // 4), (7, 8), (6, 3), (9, 8)),
    "square": (lambda x: x.t() if x.shape[0] == x.shape[1] else x + 1, (2, 8), (3, 4), (4, 4)),
    "float": (lambda x: x + 1 if x.shape[0] ** 0.5 < 2 else x, (2, 8), (2, 3), (5, 8)),
}


@pytest.mark.parametrize(("call", "example", "alike", "other"), CONDITIONS.values(), ids=CONDITIONS)
def test_a_modules_conditions_on_sizes_become_guards(torch, call, example, alike, other):
    module, inputs = module_of(torch, lambda _, x: call(x)), [tensorkiln.Input(min=(1, 1), max=(16, 16))]
    engine = tensorkiln.load(tensorkiln.build(module, example_inputs=torch.randn(example), inputs=inputs).serialize())
    for x in map(torch.randn, (example, alike)):
        assert_same(*engine.run([x]).values(), call(x))
    with pytest.raises(ValueError, match="shape"):
        engine.run([torch.randn(other)])


def test_pytorchs_own_questions_about_sizes_are_no_guards(torch):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    engine, x = tensorkiln.build(layer, example_inputs=torch.randn(2, 5, 16)), torch.randn(1, 5, 16)
    assert_same(*engine.run([x]).values(), layer(x))
    assert engine.batching_problem is None


@pytest.mark.parametrize("state", ["buffer", "attribute", "counter"])
def test_a_module_with_state_is_refused(torch, state):
    def forward(self, x):
        if state == "counter":
            self.counter += 1
        else:
            setattr(self, state, getattr(self, state) + x.sum(0))
        return x + getattr(self, state)

    module = module_of(torch, forward)
    module.register_buffer("buffer", torch.zeros(4))
    module.attribute, module.counter = torch.zeros(4), 0
    with pytest.raises(ValueError, match="state as an argument"):
        tensorkiln.build(module, example_inputs=torch.zeros(2, 4))


@pytest.mark.parametrize("kind", ["BatchNorm2d", "InstanceNorm2d"])
@pytest.mark.parametrize("tracks", [True, False])
def test_a_norm_in_training_mode_is_as_in_eager(torch, compiled, place, kind, tracks):
    nn = torch.nn
    norm = getattr(nn, kind)(8, affine=True, track_running_stats=tracks)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU(), nn.Conv2d(8, 4, 1)).to(place)
    eager, fast = copy.deepcopy(net), compiled(net, min_segment_size=1)
    for _ in range(2):
        x = torch.randn(4, 3, 8, 8, device=place) * 3 + 2
        assert_same(fast(x), eager(x))
        assert_same(net.state_dict(), eager.state_dict())


LOOKUPS = {
    "embedding": (lambda torch, x, i: torch.nn.functional.embedding(i, x), [-1, 4]),
    "index_select": (lambda torch, x, i: x.index_select(1, i), [-1, 4]),
    "gather": (lambda torch, x, i: x.gather(0, i[None]), [-1, 4]),
    "scatter": (lambda torch, x, i: x.scatter_add(0, i[None], x[:1, :2]), [-1, 4]),
    "subscript": (lambda torch, x, i: x[:, i - 2], [-3, 6]),
    "one_hot": (lambda torch, x, i: torch.nn.functional.one_hot(i, 4) * x[0], [-1, 4]),
}


@pytest.mark.parametrize(("lookup", "bad"), LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_that_eager_refuses_is_refused(torch, compiled, place, lookup, bad, caplog):
    def function(x, index):
        return lookup(torch, x.tanh(), index).sin() + 1

    if place == "cuda" and lookup is LOOKUPS["one_hot"][0]:
        pytest.skip("PyTorch's own check ends the CUDA context")
    fast, x, good = compiled(function), torch.randn(4, 4, device=place), torch.tensor([0, 3], device=place)
    for index in bad:
        with pytest.raises((IndexError, RuntimeError), match=r"(?i)index|indices|class"):
            fast(x, torch.tensor([0, index], device=place))
        assert_same(fast(x, good), function(x, good))
    assert said(caplog, "Built an engine")


@pytest.mark.parametrize("style", ["assert", "_assert", "_assert_async"])
def test_an_assertion_still_raises(torch, compiled, style):
    def function(x):
        y = x.tanh() * 2
        if style == "assert":
            assert (y > 0).all(), "must be positive"
        else:
            getattr(torch, style)((y > 0).all(), "must be positive")
        return y.sin() + y.cos()

    fast, x = compiled(function), torch.ones(3)
    assert_same(fast(x), function(x))
    with pytest.raises((AssertionError, RuntimeError), match="must be positive"):
        fast(-x)


def test_a_built_module_keeps_its_assertion(torch, place):
    def function(x):
        y = x.tanh() * 2
        torch._assert_async((y > 0).all(), "must be positive")
        return y.sin() + y.cos()

    x = torch.ones(3, 4)
    engine = tensorkiln.build(module_of(torch, lambda _, x: function(x)), example_inputs=x, device=place)
    with pytest.raises(ValueError, match=r"^the PyTorch module asserts: must be positive$"):
        engine.run([-x])
    assert_same(*engine.run([x]).values(), function(x))


def test_a_lazily_negated_view_keeps_its_sign(torch, compiled, place):
    def function(x):
        return (x.tanh() + 1).exp()

    x = torch.tensor([1 + 2j, 3 + 0.5j], device=place).conj().imag
    engine = tensorkiln.build(module_of(torch, lambda _, x: function(x)), example_inputs=x.resolve_neg(), device=place)
    assert_same(compiled(function)(x), function(x))
    assert_same(*engine.run([x]).values(), function(x))
    with pytest.raises(ValueError, match="negated"):
        engine.context().bind("x", x[:1])


def test_bound_tensors_are_followed_when_their_storage_moves(torch):
    engine = tensorkiln.build(torch.nn.ReLU(), example_inputs=torch.ones(4), device="cpu")
    context, x, y = engine.context(), torch.randn(4), torch.zeros(4)
    context.bind(engine.inputs[0].name, x)
    context.bind(engine.outputs[0].name, y)
    for move in (
        y.share_memory_,
        x.share_memory_,
        lambda: setattr(x, "data", torch.randn(3)),
        lambda: y.set_(y.clone()),
    ):
        move()
        x.normal_()
        context.enqueue()
        assert_same(y[: len(x)], x.relu())
    y.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        context.enqueue()


def test_weights_that_a_cuda_graph_updates_are_seen(torch, compiled, net, cuda):
    torch.backends.cudnn.allow_tf32 = False
    fast, x, step = compiled(net.cuda()), torch.randn(2, 3, 8, 8, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(step):
        net[4].weight.neg_()
    for _ in range(3):
        assert_same(fast(x), net(x))
        step.replay()


HIDDEN_STATE = {
    "running maximum": lambda self, x: setattr(self, "peak", self.peak.maximum(x.abs().max())) or x / self.peak,
    "previous input": lambda self, x: (x - (x if self.last is None else self.last), setattr(self, "last", x))[0],
    "warm-up": lambda self, x: setattr(self, "calls", self.calls + 1) or x * (2 if self.calls < 1000 else 3),
}


@pytest.mark.parametrize("forward", HIDDEN_STATE.values(), ids=HIDDEN_STATE)
def test_state_that_a_repeated_call_does_not_show_is_refused(torch, forward):
    module = module_of(torch, forward)
    module.peak, module.last, module.calls = torch.zeros(()), None, 0
    with pytest.raises(ValueError, match="state as an argument"):
        tensorkiln.build(module, example_inputs=torch.randn(2, 4))


def test_attributes_that_change_no_answer_are_no_state(torch):
    def forward(self, x):
        self.calls, self.rows = self.calls + 1, 2
        return x.tanh()

    module, x = module_of(torch, forward), torch.randn(3, 4)
    module.calls = 0
    assert_same(*tensorkiln.build(module, example_inputs=x[:2]).run([x]).values(), x.tanh())


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        (lambda x: x.sum(0) + (100 if x.shape[0] == 0 else 1), 0),
        (lambda x: x + (1 if x.squeeze().dim() == 2 else 100), 1),
        (lambda x: x + (100 if x.is_same_size(x.new_empty(3, 8)) else 1), 3),
    ],
    ids=["empty", "squeezed", "is_same_size"],
)
def test_conditions_that_tracing_takes_for_granted_become_guards(torch, call, rows):
    engine = tensorkiln.build(module_of(torch, lambda _, x: call(x)), example_inputs=torch.randn(2, 8))
    x = torch.randn(5, 8)
    assert_same(*engine.run([x]).values(), call(x))
    with pytest.raises(ValueError, match=r"x\.shape\[0\].*build again"):
        engine.run([torch.randn(rows, 8)])


def test_a_modules_engine_refuses_a_negative_token(torch):
    table, ids = torch.nn.Embedding(9, 4), torch.tensor([0, 8])
    engine = tensorkiln.build(table, example_inputs=ids)
    assert_same(*engine.run([ids]).values(), table(ids))
    with pytest.raises(ValueError, match="range"):
        engine.run([ids - 1])


@pytest.mark.parametrize("route", ["compile", "build"])
def test_ops_that_the_exporter_gets_wrong_are_as_in_eager(torch, compiled, route, caplog):
    functional, inf = torch.nn.functional, float("inf")

    def function(x, y, tiny, whole, image, index, mask):
        return (
            *(torch.logaddexp(x, y), torch.logaddexp2(x, y), torch.atan2(x, y), x.abs().log1p(), x.expm1()),
            *(tiny.expm1() * 1e9, tiny.log1p() * 1e9),
            *(torch.div(whole, by, rounding_mode=mode) for mode in ("trunc", "floor") for by in (3, whole.flip(0))),
            functional.avg_pool2d(image, 3, 2, 1, divisor_override=2),
            functional.avg_pool2d(image, 2),
            functional.avg_pool3d(image[None], 2, divisor_override=1),
            *(
                image[0, 0, 0].scatter_reduce(0, index, image[0, 1, 1], "mean", include_self=own)
                for own in (False, True)
            ),
            functional.scaled_dot_product_attention(image, image, image, mask),
            functional.scaled_dot_product_attention(image, image[:, :2], image[:, 2:], mask, enable_gqa=True),
        )

    inputs = (
        torch.tensor([-120, 130, 0, -0.0, 0, 2, -2, inf, -inf, 1]),
        torch.tensor([-119, 131, -1, -1, 0, -2, 0, inf, -inf, -3]),
        torch.tensor([1e-8, -2e-9, 0]),
        torch.tensor([2**40 + 1, -7, 2, -(2**24) - 1]),
        torch.randn(1, 4, 4, 4),
        torch.tensor([0, 0, 1, 0]),
        torch.ones(4, 4, dtype=torch.bool).tril(-1),
    )
    if route == "compile":
        actual = compiled(function)(*inputs)
        assert not said(caplog, "No engine") + said(caplog, "PyTorch r")
    else:
        module = type("Module", (torch.nn.Module,), {"forward": lambda _, *given: function(*given)})()
        fixed = [tensorkiln.Input(shape=tuple(x.shape)) for x in inputs]
        actual = tuple(tensorkiln.build(module, example_inputs=inputs, inputs=fixed).run(inputs).values())
    assert_same(actual, function(*inputs))


def test_any_op_whose_export_gives_another_answer_is_left_to_pytorch(torch, compiled, monkeypatch, caplog):
    from tensorkiln import _torch_translations as exact

    def function(x):
        return ((x.sin() * 2 + 1).cos().tanh() * 3 + x).exp()

    monkeypatch.setattr(exact, "translations", lambda: {torch.ops.aten.cos.default: lambda x: exact.op.Sin(x)})
    x = torch.randn(3, 4)
    assert_same(compiled(function)(x), function(x))
    assert "cos" in said(caplog, "Left to PyTorch")[0]
