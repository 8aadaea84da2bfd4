import importlib.util
import json
import os
import signal
import socket
import urllib.error
import urllib.request

import numpy as np
import pytest
from onnx_models import parse

import tensorkiln

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def ray(request):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(request.config.rootpath / "bench")
        from local_ray import local_ray

    with local_ray(cpus=4) as ray:
        yield ray


@pytest.fixture(scope="module")
def engine(lenet):
    return tensorkiln.build(lenet / "lenet5.onnx", device="cpu", max_batch_size=8)


def test_every_row_is_answered_once_though_a_worker_dies(ray, engine, images, lenet_logits, tmp_path):
    from tensorkiln.ray import Predictor

    class DiesOnce(Predictor):
        def __call__(self, batch):
            if 250 in batch["row"] and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch) | {"threads": np.full(len(batch["row"]), self.engine.config.threads)}

    items = [{"row": row, "images": image} for row, image in enumerate(images)]
    answers = ray.data.from_items(items, override_num_blocks=10).map_batches(
        DiesOnce, fn_constructor_args=[engine], batch_size=25, num_cpus=1, compute=ray.data.ActorPoolStrategy(size=2)
    )
    rows = sorted(answers.take_all(), key=lambda row: row["row"])
    assert (tmp_path / "died").exists()
    assert [(row["row"], row["threads"]) for row in rows] == [(row, 1) for row in range(len(images))]
    np.testing.assert_allclose([row["logits"] for row in rows], lenet_logits, atol=1e-3)


def test_one_input_of_one_row_does_not_split_the_others(ray):
    from tensorkiln.ray import Predictor

    model = parse("g (float[t] x, float[1] s) => (float[t] y) { c = CumSum(x, axis)  y = Mul(c, s) }", axis=np.int64(0))
    with pytest.raises(ValueError, match="cannot be run in parts"):
        Predictor(tensorkiln.build(model))({"x": np.ones(3, np.float32), "s": np.ones(3, np.float32)})


def test_a_deployment_batches_requests_and_refuses_bad_ones_alone(ray, engine, images, lenet_logits):
    from ray import serve

    from tensorkiln.ray import deployment

    def post(body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        handle = serve.run(deployment(engine, batch_wait_timeout_s=0.1))
        rows = [slice(start, start + start % 3 + 1) for start in range(20)]
        bad = handle.remote({"images": images[:1, :, :5]})
        for part, pending in [(part, handle.remote({"images": images[part]})) for part in rows]:
            np.testing.assert_allclose(pending.result()["logits"], lenet_logits[part], atol=1e-3)
        with pytest.raises(ValueError, match="images"):
            bad.result()
        np.testing.assert_allclose(post({"images": images[:2].tolist()})["logits"], lenet_logits[:2], atol=1e-3)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post({"pictures": [1]})
        with pytest.raises(ValueError, match="no input 'bias'"):
            handle.remote({"images": images[:1], "bias": [1]}).result()
    finally:
        serve.shutdown()
