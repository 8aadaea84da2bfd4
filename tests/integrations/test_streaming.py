"""Silero VAD streams with its state on the device."""

from importlib import metadata

import numpy as np
import onnxruntime
import pytest

import tensorkiln

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_silero_vad_matches_a_stream_whose_state_is_fed_by_hand(device, rate, samples):
    path = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    engine = tensorkiln.build(path, device=device, state={"state": "stateN"}, optimization_level=0)
    session, by_hand = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), np.float32)
    seconds = np.arange(20 * samples) / rate
    hum = sum(np.sin(2 * np.pi * 140 * overtone * seconds) / overtone for overtone in range(1, 12))
    state = engine.state()
    for chunk in np.float32(0.2 * hum * np.sin(8 * seconds) ** 2).reshape(-1, 1, samples):
        feeds = {"input": chunk, "sr": np.array(rate)}
        expected, by_hand = session.run(None, feeds | {"state": by_hand})
        np.testing.assert_allclose(engine.run(feeds, state=state)["output"], expected, atol=2e-5)
