"""Models that people bring, as PyTorch modules, and their export with dynamic axes by either of its exporters."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import torch
from real_models import MODELS, sample_inputs
from torch import Tensor, nn

# Where a pretrained model differs from its class's defaults, so that random weights need no network.
CONFIGURATIONS: dict[str, dict[str, int]] = {
    "dinov2": {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14},
    "detr": {"num_labels": 91},
    "vit": {"num_labels": 1000},
}


class Plain(nn.Module):
    """Calls a model with plain tensors, and returns the wanted ones among its results."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        spec = MODELS[self.name]
        if self.name == "gpt2":
            return self.decode(*tensors)
        if self.name == "ssdlite":
            result = self.model([tensors[0]])[0]
        else:
            result = self.model(**dict(zip(spec.inputs, tensors, strict=True)))
        return (result,) if isinstance(result, Tensor) else tuple(result[key] for key in spec.outputs)

    def decode(self, tokens: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        import transformers

        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        result = self.model(tokens, past_key_values=cache, attention_mask=mask, position_ids=positions, use_cache=True)
        return result.logits, *(part for layer in result.past_key_values.layers for part in (layer.keys, layer.values))


def from_transformers(name: str, pretrained: bool) -> nn.Module:
    import transformers

    spec = MODELS[name]
    kind = getattr(transformers, spec.kind)
    model = kind.from_pretrained(spec.hub) if pretrained else kind(kind.config_class(**CONFIGURATIONS.get(name, {})))
    network: nn.Module = model.get_encoder() if name == "whisper" else model
    return network


def nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """torchvision's batched_nms without its tests on the number of boxes, which the dynamo exporter cannot trace."""
    import torchvision

    kept: Tensor = torchvision.ops.nms(boxes + classes[:, None] * (boxes.max() + 1), scores, threshold)
    return kept


def from_torchvision(name: str, dynamo: bool) -> nn.Module:
    import torchvision

    if dynamo:
        torchvision.ops.boxes.batched_nms = nms_by_class
    options: dict[str, Any] = {"weights_backbone": None} if name in ("deeplabv3", "ssdlite") else {}
    network: nn.Module = torchvision.models.get_model(MODELS[name].kind, **options)
    return network


def example_inputs(name: str) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(array) for array in sample_inputs(name, MODELS[name].sizes[0]).values())


def make_lively(network: nn.Module, name: str) -> None:
    """Fresh biases and scales are constants, which would hide mistakes; and BatchNorm needs real statistics."""
    for key, parameter in network.named_parameters():
        if key.endswith("layer_scale"):
            parameter.uniform_(0.1, 0.3)
        elif parameter.min() == parameter.max():
            parameter.add_(0.02 * torch.randn_like(parameter))
    if norms := [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
            norm.train()
        if name == "ssdlite":  # It takes one image, and statistics need several.
            network.get_submodule("model")(list(torch.rand(8, 3, 320, 320)))
        else:
            network(*(torch.from_numpy(x) for x in sample_inputs(name, MODELS[name].sizes[0] | {"batch": 4}).values()))
    if not network.eval()(*example_inputs(name))[0].std() > 1e-2:
        raise RuntimeError(f"the output of {name} is near zero")


@torch.no_grad()
def export(name: str, path: Path, dynamo: bool, pretrained: bool) -> None:
    spec = MODELS[name]
    torch.manual_seed(0)
    network = Plain(from_transformers(name, pretrained) if spec.hub else from_torchvision(name, dynamo), name).eval()
    if not (pretrained and spec.hub):
        make_lively(network, name)
    axes = {
        key: {i: size for i, size in enumerate(shape) if isinstance(size, str)} for key, shape in spec.inputs.items()
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            example_inputs(name),
            path,
            input_names=list(spec.inputs),
            output_names=list(spec.outputs),
            opset_version=20 if dynamo else 17,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            dynamic_shapes=(tuple(axes.values()),) if dynamo else None,
            dynamic_axes=None if dynamo else axes,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--dynamo", action="store_true")
    parser.add_argument("--pretrained", action="store_true")
    export(**vars(parser.parse_args()))
