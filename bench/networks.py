"""The benchmark networks as PyTorch modules, and their export to ONNX."""

import argparse
import warnings
from pathlib import Path

import torch
from models import MODELS, sample_inputs
from torch import Tensor, nn

TORCHVISION_NAMES = {"resnet50_random": "resnet50", "resnext50": "resnext50_32x4d", "vit_b16": "vit_b_16"}


def conv_block(inputs: int, outputs: int, kernel: int, stride: int, activation: type[nn.Module]) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 2) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                conv_block(inputs, outputs, 3, 1, nn.ReLU), conv_block(outputs, outputs, 3, 1, nn.ReLU)
            )

        self.down = nn.ModuleList(twice(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.up = nn.ModuleList(nn.ConvTranspose2d(w, w // 2, 2, 2) for w in widths[:0:-1])
        self.merge = nn.ModuleList(twice(w, w // 2) for w in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        masks: Tensor = self.head(x)
        return masks


class CrossStage(nn.Module):
    """Splits the channels, refines one half with residual blocks, and joins every partial result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        self.part = half = outputs // 2
        self.enter = conv_block(inputs, outputs, 1, 1, nn.SiLU)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(conv_block(half, half, 3, 1, nn.SiLU) for _ in range(2))) for _ in range(depth)
        )
        self.leave = conv_block((2 + depth) * half, outputs, 1, 1, nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(torch.split(self.enter(x), [self.part, self.part], 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        joined: Tensor = self.leave(torch.cat(parts, 1))
        return joined


class Detector(nn.Module):
    """YOLO-style: uint8 NHWC frames in; out, one tensor that joins boxes in pixels with class scores from 0 to 1."""

    def __init__(self, side: int, classes: int = 80) -> None:
        super().__init__()
        self.side, self.channels = side, 4 + classes
        self.stem = conv_block(3, 16, 3, 2, nn.SiLU)
        self.stages = nn.ModuleList(
            nn.Sequential(conv_block(w // 2, w, 3, 2, nn.SiLU), CrossStage(w, w, depth))
            for w, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.pooled = conv_block(4 * 256, 256, 1, 1, nn.SiLU)
        self.neck = nn.ModuleList([CrossStage(256 + 128, 128), CrossStage(128 + 64, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(
                conv_block(w, 96, 3, 1, nn.SiLU), conv_block(96, 96, 3, 1, nn.SiLU), nn.Conv2d(96, self.channels, 1)
            )
            for w in (256, 128, 64)
        )

    def forward(self, frames: Tensor) -> Tensor:
        features = [self.stem(frames.permute(0, 3, 1, 2).float() / 255)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        pools = [features.pop()]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        levels = [self.pooled(torch.cat(pools, 1))]
        for merge in self.neck:
            levels.append(
                merge(torch.cat([nn.functional.interpolate(levels[-1], scale_factor=2.0), features.pop()], 1))
            )
        raw = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)
        boxes, scores = torch.split(raw, [4, self.channels - 4], 1)
        return torch.cat([boxes.sigmoid() * self.side, scores.sigmoid()], 1)


class Encoder(nn.Module):
    """A Hugging Face BERT that takes and gives plain tensors."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        import transformers

        config = transformers.AutoConfig.for_model("bert", **sizes)
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        hidden: Tensor = self.bert(input_ids, attention_mask, token_type_ids).last_hidden_state
        return hidden


def example_inputs(name: str, batch: int = 2) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(array) for array in sample_inputs(name, batch).values())


def untrained(name: str) -> nn.Module:
    if name == "unet":
        return UNet()
    if name == "detector":
        return Detector(MODELS[name].size)
    if name == "bert_base":
        return Encoder()
    if name == "bert_large_random":
        return Encoder(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    if name == "minilm_random":
        return Encoder(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    import torchvision

    classifier: nn.Module = torchvision.models.get_model(TORCHVISION_NAMES.get(name, name))
    return classifier


def residual_norms(network: nn.Module) -> list[nn.Module]:
    """The BatchNorms that end residual branches."""
    blocks = [m for m in network.modules() if hasattr(m, "bn3") or getattr(m, "use_res_connect", False)]
    return [
        [m for m in getattr(block, "bn3", block).modules() if isinstance(m, nn.BatchNorm2d)][-1] for block in blocks
    ]


@torch.no_grad()
def create(name: str) -> nn.Module:
    """A network in evaluation mode, with the same weights on every call."""
    if hub := MODELS[name].hub:
        import timm

        pretrained: nn.Module = timm.create_model(f"hf-hub:{hub}", pretrained=True)
        return pretrained.eval()
    torch.manual_seed(0)
    network = untrained(name).eval()
    for key, parameter in network.named_parameters():
        # Fresh biases, scales and heads are constants, which would hide mistakes and let exporters merge them.
        if key.endswith("layer_scale"):
            parameter.uniform_(0.1, 0.3)
        elif parameter.min() == parameter.max():
            parameter.add_(0.02 * torch.randn_like(parameter))
    # Training leaves residual branches small. At full size, ResNet-50 turns FP16's rounding into an error of 2%.
    for norm in residual_norms(network):
        norm.weight.uniform_(0.1, 0.3)
    # One training-mode pass gives BatchNorm real statistics; without them the signal dies out or explodes.
    if norms := [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
            norm.train()
        network(*example_inputs(name, 4))
    if not network.eval()(*example_inputs(name, 1)).std() > 1e-2:
        raise RuntimeError(f"the output of {name} is near zero")
    return network


def export(name: str, path: Path, dynamo: bool) -> None:
    text = MODELS[name].kind == "text"
    inputs = list(sample_inputs(name))
    output = {"unet": "masks", "detector": "detections"}.get(name, "last_hidden_state" if text else "logits")
    axes = {0: "batch", 1: "length"} if text else {0: "batch"}
    network = create(name)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            example_inputs(name),
            path,
            input_names=inputs,
            output_names=[output],
            opset_version=18 if dynamo else 17,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            dynamic_shapes=[axes] * len(inputs) if dynamo else None,
            dynamic_axes=None if dynamo else dict.fromkeys([*inputs, output], axes),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--dynamo", action="store_true")
    export(**vars(parser.parse_args()))
