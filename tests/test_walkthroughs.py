"""Runs the code of the manual's walk-throughs, with small models of the same interface in place of the reader's."""

import json
import os
import re
import subprocess
import threading
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import normal, oracle, parse
from PIL import Image
from tiny_decoders import Oracle, decoder

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def follow(kiln, tmp_path, monkeypatch):
    """Runs a page's `kiln` commands in a fresh folder, and returns its Python code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(kiln.path).parent), prepend=os.pathsep)

    def run_commands(page):
        def code(language):
            return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S))

        commands = [line for line in code("sh").replace("\\\n", "").splitlines() if line.startswith("kiln ")]
        assert commands
        for command in commands:
            result = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
            assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        return code("python")

    return run_commands


def small_detector():
    return parse(
        """detector (float[1, 3, 640, 640] images) => (float[1, 12, 400] output0) {
            stem = Conv<strides = [8, 8]>(images, w_stem)
            a = Relu(stem)
            down = Conv<strides = [4, 4]>(a, w_down)
            b = Relu(down)
            box_map = Conv(b, w_boxes)
            class_map = Conv(b, w_classes)
            box_logits = Reshape(box_map, flat)
            class_logits = Reshape(class_map, flat)
            fractions = Sigmoid(box_logits)
            boxes = Mul(fractions, side)
            scores = Sigmoid(class_logits)
            output0 = Concat<axis = 1>(boxes, scores)
        }""",
        w_stem=normal(16, 3, 8, 8, seed=1) / 10,
        w_down=normal(32, 16, 4, 4, seed=2) / 12,
        w_boxes=normal(4, 32, 1, 1, seed=3) / 4,
        w_classes=normal(8, 32, 1, 1, seed=4) / 4,
        flat=np.array([1, -1, 400]),
        side=np.array(640, np.float32),
    )


def save_photo(path, seed):
    patches = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(patches).resize((800, 600), Image.Resampling.BICUBIC).save(path)


def test_a_detector_from_onnx_to_int8(follow):
    model = small_detector()
    onnx.save(model, "detector.onnx")
    os.mkdir("photos")
    for seed in range(20):
        save_photo(f"photos/{seed}.jpg", seed)
    save_photo("street.jpg", 20)

    names = {}
    exec(follow("detector.md"), names)

    assert "int8" in {layer.precision for layer in names["engine"].layers}
    (expected,) = oracle(model).run(None, {"images": names["images"]})
    for actual, wanted in ((names["boxes"], expected[0, :4].T), (names["scores"], expected[0, 4:].T)):
        assert np.linalg.norm(actual - wanted) < 0.05 * np.linalg.norm(wanted)


def small_encoder():
    tokens = "int64[batch_size, sequence_length]"
    return parse(
        f"""encoder ({tokens} input_ids, {tokens} attention_mask, {tokens} token_type_ids)
            => (float[batch_size, sequence_length, 32] last_hidden_state) {{
            word = Gather(words, input_ids)
            kind = Gather(kinds, token_type_ids)
            x = Add(word, kind)
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(x, keys)
            penalty = Gather(penalties, attention_mask)
            bias = Unsqueeze(penalty, one)
            masked = Add(scores, bias)
            weights = Softmax(masked)
            last_hidden_state = MatMul(weights, x)
        }}""",
        words=normal(8, 32, seed=1) / 4,
        kinds=normal(2, 32, seed=2) / 4,
        penalties=np.array([-1e4, 0], np.float32),
        one=np.array([1]),
    )


def post(server, body):
    connection = HTTPConnection(*server.server_address, timeout=60)
    connection.request("POST", "/", body)
    response = connection.getresponse()
    return response.status, json.load(response)


@pytest.mark.integration
def test_an_embedding_service(follow):
    import tokenizers

    model = small_encoder()
    os.makedirs("minilm/onnx")
    onnx.save(model, "minilm/onnx/model.onnx")
    vocabulary = {word: index for index, word in enumerate(["?", "a", "kiln", "fires", "clay", "pots"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("minilm/tokenizer.json")
    texts = ["a kiln fires clay", "pots"]

    names = {}
    exec(follow("embeddings.md").replace("8000", "0").replace("server.serve_forever()", ""), names)
    with names["server"] as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        replies = [post(server, json.dumps(batch)) for batch in (texts, ["clay"] * 33)]
        server.shutdown()

    assert [status for status, _ in replies] == [200, 400]
    assert "32" in replies[1][1]["error"]
    for text, actual in zip(texts, replies[0][1], strict=True):
        ids = np.array([tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        pooled = oracle(model).run(None, feeds)[0][0].mean(axis=0)
        np.testing.assert_allclose(actual, pooled / np.linalg.norm(pooled), atol=5e-3)


@pytest.mark.integration
def test_text_generation(follow):
    import tokenizers

    os.makedirs("smollm2/onnx")
    Path("smollm2/onnx/model.onnx").write_bytes(model := decoder())
    words = ["?", "The", "capital", "of", "France", "is", *map(str, range(43)), "<|im_end|>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("smollm2/tokenizer.json")

    names = {}
    exec(follow("generation.md"), names)

    assert names["tokens"][:3] == Oracle(model).greedy([1, 2, 3, 4, 5], 3)
