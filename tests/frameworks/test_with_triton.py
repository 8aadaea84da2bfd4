"""Repositories served by a real Triton, the one in NVIDIA's nvidia-pytriton wheel, on loopback."""

import importlib.util
import os
import socket
import subprocess
import sysconfig
import time
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from recorded_exports import assert_matches, exports, recorded
from served_models import difference, sums

import tensorkiln

EXPORTS = exports("tensorflow")
http = pytest.importorskip("tritonclient.http", reason="needs Triton: run make test-frameworks")


def fill(repository, scratch, lenet):
    def request(name, model, **keys):
        keys |= {"model_name": name, "input_model": model, "export_path": repository, "device": "cpu"}
        return tensorkiln.BuildRequest.from_json(keys).run()

    request("difference", difference(scratch / "difference.onnx"), max_batch_size=7)
    request("named", scratch / "difference.onnx", input_signatures=["from", "less"], output_signatures=["rest"])
    request("rows", sums(scratch / "rows.onnx", 1), max_batch_size=8)
    request("columns", sums(scratch / "columns.onnx", 0))
    request("lookup", EXPORTS / "scenarios/lookup/model", max_batch_size=64)
    request("keras", EXPORTS / "keras_cnn/model", max_batch_size=4)
    engine = tensorkiln.build(lenet / "lenet5.onnx", device="cpu")
    tensorkiln.publish(engine, scratch / "elsewhere", "lenet")
    with zipfile.ZipFile(tensorkiln.publish(engine, scratch / "elsewhere", "lenet").archive) as archive:
        archive.extractall(repository)


def start_server(repository, scratch, port, log):
    root = Path(importlib.util.find_spec("pytriton").origin).parent / "tritonserver"
    # The wheel has a stub for each Python, and the backend wants the right one beside it.
    backend = scratch / "backends/python"
    backend.mkdir(parents=True)
    stubs = root / "python_backend_stubs" / sysconfig.get_python_version()
    for file in [*(root / "backends/python").iterdir(), *stubs.iterdir()]:
        (backend / file.name).symlink_to(file)
    # The stub ignores PYTHONPATH: it has the packages of the first Python on the PATH.
    venv.create(scratch / "python", symlinks=True)
    packages = next((scratch / "python").glob("lib/*/site-packages"))
    (packages / "ours.pth").write_text(f"{Path(tensorkiln.__file__).parents[1]}\n{sysconfig.get_path('purelib')}\n")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(scratch / "python/bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(
            [sysconfig.get_config_var("LIBDIR"), str(root.parents[1] / "nvidia_pytriton.libs")]
        ),
    }
    flags = {
        "model-repository": repository,
        "backend-directory": backend.parent,
        "http-address": "127.0.0.1",
        "http-port": port,
        "allow-grpc": "false",
        "allow-metrics": "false",
    }
    command = [root / "bin/tritonserver", *(f"--{name}={value}" for name, value in flags.items())]
    return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


@pytest.fixture(scope="module")
def client(tmp_path_factory, lenet):
    scratch = tmp_path_factory.mktemp("triton")
    fill(scratch / "repository", scratch, lenet)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = scratch / "server.log"
    with log.open("w") as output, start_server(scratch / "repository", scratch, port, output) as server:
        try:
            deadline = time.monotonic() + 300
            while "Started HTTPService" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            assert "starts cold" not in log.read_text()
            with http.InferenceServerClient(f"127.0.0.1:{port}", concurrency=16) as connection:
                yield connection
        finally:
            server.terminate()


def send(client, model, feeds):
    inputs = []
    for name, array in feeds.items():
        kind = array.dtype.name.upper().replace("FLOAT", "FP")
        inputs.append(http.InferInput(name, list(array.shape), kind).set_data_from_numpy(array))
    return client.async_infer(model, inputs)


def receive(pending):
    result = pending.get_result()
    return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}


def test_the_server_reads_the_config(client):
    config = client.get_model_config("difference")
    assert (config["backend"], config["max_batch_size"], "dynamic_batching" in config) == ("python", 7, True)
    assert [(item["name"], item["dims"]) for item in config["input"]] == [("x:0", [4]), ("y:0", [4])]
    assert client.get_model_config("keras")["input"][0]["format"] == "FORMAT_NHWC"


def test_requests_are_batched_and_each_gets_its_own_rows(client):
    arrays = [np.full((1 + i % 3, 4), i, np.float32) for i in range(200)]
    pending = [send(client, "difference", {"x:0": 3 * x, "y:0": x}) for x in arrays]
    for x, answer in zip(arrays, pending, strict=True):
        np.testing.assert_array_equal(receive(answer)["z:0"], 2 * x)
    (statistics,) = client.get_inference_statistics("difference")["model_stats"]
    assert statistics["execution_count"] < len(arrays)


@pytest.mark.parametrize(("model", "folder"), [("lookup", "scenarios/lookup"), ("keras", "keras_cnn")])
def test_served_answers_match_tensorflow(client, model, folder):
    inputs, expected = recorded(EXPORTS / folder)
    assert_matches(receive(send(client, model, inputs)), expected, 2e-5)


def test_results_with_only_a_batch_and_with_none(client):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(receive(send(client, "rows", {"x": x}))["sum"], [[3], [12]])
    np.testing.assert_array_equal(receive(send(client, "columns", {"x": x}))["sum"], [3, 5, 7])


def test_a_bad_request_fails_alone(client):
    inputs, expected = recorded(EXPORTS / "scenarios/lookup")
    good = {name: array[:2] for name, array in inputs.items()}
    bad = good | {"x0:0": good["x0:0"] + 1000}
    pending = [send(client, "lookup", bad if i % 2 else good) for i in range(20)]
    for answer in pending[::2]:
        assert_matches(receive(answer), {name: array[:2] for name, array in expected.items()}, 2e-5)
    for answer in pending[1::2]:
        with pytest.raises(Exception, match="range"):
            receive(answer)


def test_an_archive_is_a_whole_model(client, lenet):
    assert client.get_model_metadata("lenet")["versions"] == ["2"]
    engine = tensorkiln.build(lenet / "lenet5.onnx", device="reference")
    (spec,) = engine.inputs
    feeds = {spec.name: np.random.default_rng(0).random((2, *spec.shape[1:])).astype(spec.dtype)}
    assert_matches(receive(send(client, "lenet", feeds)), engine.run(feeds), 1e-4)


def test_signatures_name_the_tensors(client):
    x = np.ones((2, 4), np.float32)
    np.testing.assert_array_equal(receive(send(client, "named", {"from": 3 * x, "less": x}))["rest"], 2 * x)
