import copy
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
    changes = [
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
