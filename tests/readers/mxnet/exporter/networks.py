"""Whole models, through both of MXNet's interfaces."""

import gzip
import json
import shutil

import mxnet as mx
import numpy as np
from mxnet.gluon import nn, rnn
from mxnet.gluon.model_zoo import vision
from recording import export_block, export_checkpoint, generator, record, run_saved

S = mx.sym


def lenet5():
    x = S.var("data")
    for filters, pad in ((6, 2), (16, 0)):
        x = S.Activation(S.Convolution(x, kernel=(5, 5), pad=(pad, pad), num_filter=filters), act_type="tanh")
        x = S.Pooling(x, pool_type="max", kernel=(2, 2), stride=(2, 2))
    for width in (120, 84):
        x = S.Activation(S.FullyConnected(x, num_hidden=width), act_type="tanh")
    return S.SoftmaxOutput(S.FullyConnected(x, num_hidden=10), name="softmax")


def export_trained_lenet5(folder, mnist):
    """Trains on the 5,000 digits, and records MXNet's score on the 10,000 test images."""
    folder.mkdir(parents=True)
    rows = generator("lenet5").permutation(np.loadtxt(mnist / "mnist_5k.csv.gz", np.float32, delimiter=","))
    mx.random.seed(0)
    with mx.name.NameManager():
        module = mx.mod.Module(lenet5())
    module.fit(
        mx.io.NDArrayIter(rows[:, :-1].reshape(-1, 1, 28, 28) / 255, rows[:, -1], 50),
        optimizer="adam",
        optimizer_params={"learning_rate": 0.003},
        initializer=mx.init.Xavier(),
        num_epoch=4,
    )
    module.save_checkpoint(str(folder / "model"), 4)
    images, labels = mnist_test_set(mnist)
    guesses = run_saved(folder / "model", {"data": images}, 4)["softmax_output"].argmax(1)
    (folder / "score.json").write_text(json.dumps({"correct": int((guesses == labels).sum())}))
    noise = {"data": generator("noise").random((3, 1, 28, 28), np.float32)}
    record(folder, noise, run_saved(folder / "model", noise, 4))


def mnist_test_set(mnist):
    images = np.frombuffer(gzip.decompress((mnist / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((mnist / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return images.reshape(-1, 1, 28, 28).astype(np.float32) / 255, labels


def export_small(folder):
    widths = [8, 16, 32]
    resnet = vision.ResNetV2(vision.BottleneckV2, [2, 1], widths, classes=10, prefix="resnet_")
    export_block(folder / "resnet_v2", resnet, 32, 3, 12, 12)
    tagger = nn.HybridSequential(prefix="tagger_")
    with tagger.name_scope():
        tagger.add(rnn.LSTM(4, 2, layout="NTC", bidirectional=True, input_size=3), nn.Dense(5, flatten=False))
    export_block(folder / "tagger", tagger, 2, 6, 3)


def export_large(folder, names):
    for name in names:
        size = 299 if name == "inceptionv3" else 224
        export_block(folder / name, vision.get_model(name), 32 if name == "resnet50_v2" else 2, 3, size, size)


def record_corpus(folder, corpus):
    """MXNet's answers for the public checkpoints. The files themselves stay where they are."""
    folder.mkdir(parents=True)
    for prefix, epoch, shape in [
        ("mxnet_mtcnn/det1", 1, (1, 3, 21, 26)),
        ("mxnet_mtcnn/det2", 1, (1, 3, 24, 24)),
        ("mxnet_mnist_mentalblood/mnist", 35, (2, 1, 28, 28)),
        ("mxnet_mnist_mentalblood/fashion-mnist", 39, (2, 1, 28, 28)),
    ]:
        inputs = {"data": generator(prefix).integers(0, 8, shape).astype(np.float32) / 8}
        record(folder, inputs, run_saved(corpus / prefix, inputs, epoch), prefix.split("/")[1])


def complete_corpus(folder, corpus):
    """Gives random weights to the public graphs that have none."""
    for path, shape in [
        ("mxnet_symbols/resnet50/resnet-50-symbol.json", (2, 3, 224, 224)),
        ("mxnet_symbols/resnet18_v1/resnet18_v1-symbol.json", (2, 3, 224, 224)),
        ("mxnet_symbols/mobilefacenet/model-symbol.json", (2, 3, 112, 112)),
        ("mxnet_symbols/mms/squeezenet_v1.1-symbol.json", (2, 3, 224, 224)),
        ("mxnet_symbols/mms/lstm_ptb-symbol.json", (6, 2)),
        ("mxnet_upstream/save_000800.json", (2, 200)),
    ]:
        target = folder / path.removesuffix(".json").replace("/", "_")
        data = generator(path).integers(0, 3, shape).astype(np.float32)
        # This graph reshapes its label, so MXNet cannot infer that shape.
        label = {"softmax_label": data} if "lstm" in path else {}
        export_checkpoint(target, S.load(str(corpus / path)), {"data": data} | label)
        # MXNet saved the graph in today's form.
        shutil.copy(corpus / path, target / "model-symbol.json")
