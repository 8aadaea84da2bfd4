"""Trains LeNet-5 on Fashion-MNIST, and writes the demo's model and images beside this file.

Needs PyTorch, Pillow and Debian's dataset-fashion-mnist. Takes about a minute on one core.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

TEST_IMAGES, CALIBRATION_IMAGES = 500, 128


class LeNet(nn.Module):
    """Takes pixels from 0 to 255, so that image files need only `scale=1`."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.conv1(images / 255).relu(), 2)
        x = nn.functional.max_pool2d(self.conv2(x).relu(), 2)
        logits: Tensor = self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())
        return logits


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    return images, read(f"{split}-labels-idx1-ubyte.gz", 8)


def train(images: Tensor, labels: Tensor, epochs: int, batch: int = 100) -> LeNet:
    torch.manual_seed(0)
    model = LeNet()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * len(images) // batch)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).view(-1, batch):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images[rows].float()), labels[rows].long()))
            optimizer.step()
            schedule.step()
    model.eval()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()

    images, labels = read_split(arguments.data, "train")
    test_images, test_labels = read_split(arguments.data, "t10k")
    model = train(torch.tensor(images), torch.tensor(labels), arguments.epochs)
    tests = torch.tensor(test_images).float()
    with torch.no_grad():
        print(f"Accuracy on {len(tests)} test images: {(model(tests).argmax(1).numpy() == test_labels).mean():.2%}")

    torch.onnx.export(
        model,
        (tests[:2],),
        arguments.output / "lenet5.onnx",
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    np.savez_compressed(arguments.output / "test_images.npz", images=test_images[:TEST_IMAGES])
    np.save(arguments.output / "test_labels.npy", test_labels[:TEST_IMAGES])
    np.savez_compressed(arguments.output / "calibration.npz", images=images[:CALIBRATION_IMAGES])
    Image.fromarray(test_images[0, 0]).save(arguments.output / "boot.png")


if __name__ == "__main__":
    main()
