"""Whole models, through paddle.jit.save."""

import numpy as np
import paddle
from paddle import nn, quantization
from paddle.quantization.observers import AbsmaxObserver
from paddle.vision import models
from recording import export_layer, generator, pictures, randomise, record, run_saved, save, save_and_record


class SmallResNet(nn.Layer):
    """The stem, blocks and head of Paddle's ResNets, at a size that can be committed."""

    def __init__(self, block):
        super().__init__()
        wide = 8 * block.expansion
        shortcut = nn.Sequential(nn.Conv2D(16, wide, 1, 2, bias_attr=False), nn.BatchNorm2D(wide))
        self.layers = nn.Sequential(
            *(nn.Conv2D(3, 16, 7, 2, 3, bias_attr=False), nn.BatchNorm2D(16), nn.ReLU(), nn.MaxPool2D(3, 2, 1)),
            *(block(16, 8, 2, shortcut), block(wide, 8), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(wide, 10)),
        )

    def forward(self, x):
        return self.layers(x)


class TextEncoder(nn.Layer):
    """ERNIE's and BERT's shape."""

    def __init__(self):
        super().__init__()
        self.words, self.positions, self.norm = nn.Embedding(20, 16), nn.Embedding(12, 16), nn.LayerNorm(16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, activation="gelu"), 1)
        self.pooler = nn.Linear(16, 4)

    def forward(self, ids):
        ones = paddle.ones_like(ids)
        mask = paddle.unsqueeze((ids == 0).astype("float32") * -1e4, [1, 2])
        states = self.encoder(self.norm(self.words(ids) + self.positions(paddle.cumsum(ones, -1) - ones)), mask)
        return states, paddle.tanh(self.pooler(states[:, 0]))


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.plain = nn.LSTM(4, 3, 2, "bidirect"), nn.GRU(4, 3), nn.SimpleRNN(4, 3)

    def forward(self, x, lengths):
        return self.lstm(x), self.gru(x), self.plain(x), self.lstm(x, sequence_length=lengths)


def export_quantised(folder, layer, *shape):
    """Paddle's post-training quantisation, calibrated on the pictures that are then recorded."""
    random = generator(folder.name)
    x = pictures(random, *shape)
    ptq = quantization.PTQ(quantization.QuantConfig(activation=AbsmaxObserver(), weight=AbsmaxObserver()))
    observed = ptq.quantize(randomise(layer, random))
    observed(paddle.to_tensor(x))
    quantised = ptq.convert(observed)
    # Paddle 3 cannot save such a model with an open size, nor load the saved one: the layer itself answers.
    answers = {"logits": quantised(paddle.to_tensor(x)).numpy()}
    answers["nudged"] = quantised(paddle.to_tensor(x * np.float32(1 + 3e-7))).numpy()
    save(folder, quantised, {"x": x}, {"x": shape})
    record(folder, {"x": x}, answers)


class Decoder(nn.Layer):
    """Python's own control flow and lists, which jit.save converts."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x):
        state, steps = x[0], []
        for i in range(paddle.shape(x)[0]):
            state = paddle.tanh(self.cell(state) + x[i])
            if state.mean() > 0:
                state = state - 0.5
            steps.append(state)
        return paddle.stack(steps), paddle.concat(steps, 1), steps[-1]


def export_decoder(folder):
    random = generator(folder.name)
    inputs = {"x": random.normal(size=(6, 2, 4)).astype(np.float32)}
    save_and_record(folder, randomise(Decoder(), random), inputs, {"x": [None, 2, 4]})


def export_small(folder):
    export_layer(folder / "resnet", SmallResNet(models.resnet.BottleneckBlock), 4, 3, 24, 24)
    export_quantised(folder / "resnet_ptq", SmallResNet(models.resnet.BasicBlock), 4, 3, 24, 24)
    random = generator("encoder")
    ids = np.array([[3, 7, 19, 2, 5], [4, 11, 1, 0, 0]], np.int64)
    save_and_record(folder / "encoder", randomise(TextEncoder(), random), {"ids": ids}, {"ids": [None, None]})
    inputs = {"x": random.normal(size=(2, 3, 4)).astype(np.float32), "lengths": np.array([3, 2], np.int32)}
    shapes = {"x": [None, None, 4], "lengths": [None]}
    save_and_record(folder / "recurrent", randomise(Recurrent(), random), inputs, shapes)
    export_decoder(folder / "decoder")


def export_large(folder, names):
    for name in names:
        export = export_quantised if name.endswith("_ptq") else export_layer
        # Parameters are named as in a process of their own, and the folder's name seeds their values.
        with paddle.utils.unique_name.guard():
            network = getattr(models, name.removesuffix("_ptq").removesuffix("_again"))()
            export(folder / name, network, 4, 3, 224, 224)


def record_corpus(folder, corpus):
    """Paddle's answers for the public OCR classifiers. The files themselves stay where they are."""
    folder.mkdir(parents=True)
    for name, program, size in [
        ("pir", "paddle_pir_ocr/PP-LCNet_x0_25_textline_ori/inference.json", (80, 160)),
        ("legacy", "paddle_legacy_ocr/ch_ppocr_mobile_v2.0_cls_infer/inference.pdmodel", (48, 192)),
    ]:
        # Coarse blocks look a little like strokes, and compress well.
        blocks = generator(name).integers(-1, 2, (3, 3, size[0] // 8, size[1] // 8))
        inputs = {"x": blocks.repeat(8, 2).repeat(8, 3).astype(np.float32)}
        record(folder, inputs, run_saved(corpus / program, inputs), name)
