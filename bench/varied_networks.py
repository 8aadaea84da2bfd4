"""Networks of many kinds for the GPU's benchmark, with random weights, and their export for one batch size.

Some are cut to a few layers, to export quickly. The denoiser and the VAE need the diffusers package.
"""

import argparse
import fcntl
import functools
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from models import cache_folder
from torch import Tensor, nn

Inputs = Callable[[int], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Network:
    make: Callable[[], nn.Module]
    inputs: Inputs
    batch: int  # The one in docs/performance.md.
    dynamo: bool = False  # Whether it takes PyTorch's newer exporter.


class FirstResult(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        result: Tensor = self.network(*inputs)[0]
        return result


class DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32 if i < 4 else 64, 3, padding=1) for i in range(5))

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.convs[:4]:
            parts.append(nn.functional.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        change: Tensor = self.convs[4](torch.cat(parts, 1))
        return x + 0.2 * change


def floats(*shape: int) -> Inputs:
    return lambda batch: (torch.randn(batch, *shape),)


def tokens(length: int) -> Inputs:
    return lambda batch: (torch.randint(5, 1000, (batch, length)),)


def from_torchvision(name: str) -> nn.Module:
    import torchvision

    network: nn.Module = torchvision.models.get_model(name)
    return network


def from_transformers(model: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, model)
    return kind(kind.config_class(**settings))


def upscaler() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 3, padding=1), *(DenseBlock() for _ in range(18))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


def denoiser() -> nn.Module:
    import diffusers

    return FirstResult(diffusers.UNet2DConditionModel(cross_attention_dim=768, layers_per_block=1))


def denoiser_inputs(batch: int) -> tuple[Tensor, ...]:
    return torch.randn(batch, 4, 64, 64), torch.full((batch,), 500.0), torch.randn(batch, 77, 768)


def vae() -> nn.Module:
    import diffusers

    decoder: nn.Module = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    ).decoder
    return decoder


def sam() -> nn.Module:
    network = from_transformers("SamVisionModel", initializer_range=0.02)
    # Fresh tables of positions are zeros, which would hide mistakes.
    for name, parameter in network.named_parameters():
        if "rel_pos" in name:
            parameter.data.normal_(std=0.02)
    return FirstResult(network)


def deberta() -> nn.Module:
    sizes = {"hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 3072}
    positions = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
    others = {"share_att_key": True, "vocab_size": 2000, "position_biased_input": False}
    return FirstResult(from_transformers("DebertaV2Model", **sizes, **positions, **others))


def llama_prompt() -> nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "vocab_size": 32000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 4096}
    return FirstResult(from_transformers("LlamaModel", **sizes, **heads, use_cache=False))


def whisper() -> nn.Module:
    encoder = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    return FirstResult(
        from_transformers("WhisperModel", **encoder, decoder_layers=1, decoder_attention_heads=12).encoder
    )


def modernbert() -> nn.Module:
    return FirstResult(from_transformers("ModernBertModel", num_hidden_layers=9))


VARIED = {
    "vae": Network(vae, floats(4, 64, 64), 1),
    "deberta": Network(deberta, tokens(256), 8),
    "shufflenet": Network(functools.partial(from_torchvision, "shufflenet_v2_x1_0"), floats(3, 224, 224), 64),
    "llama_prompt": Network(llama_prompt, tokens(4096), 1, dynamo=True),
    "video": Network(functools.partial(from_torchvision, "r2plus1d_18"), floats(3, 16, 112, 112), 8),
    "denoiser": Network(denoiser, denoiser_inputs, 2),
    "upscaler": Network(upscaler, floats(3, 256, 256), 1),
    "sam": Network(sam, floats(3, 1024, 1024), 1),
    "whisper": Network(whisper, floats(80, 3000), 8),
    "modernbert": Network(modernbert, tokens(4096), 4, dynamo=True),
}


def example_inputs(name: str, batch: int, device: str = "cuda", seed: int = 1) -> dict[str, Tensor]:
    torch.manual_seed(seed)
    return {f"x{index}": x.to(device) for index, x in enumerate(VARIED[name].inputs(batch))}


@torch.no_grad()
def create(name: str, device: str = "cuda") -> nn.Module:
    """A network in evaluation mode, with the same weights on every call."""
    torch.manual_seed(0)
    with torch.device(device):
        network = VARIED[name].make().eval()
    # BatchNorm gets real statistics, damped so that rounding is not amplified layer after layer.
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d)]
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.fill_(0.3)
        norm.bias.normal_(std=0.2)
        norm.train()
    network.to(device)
    if norms:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            network(*example_inputs(name, 4, device, seed=2).values())
    return network.eval()


@torch.no_grad()
def expected_output(name: str, batch: int) -> Tensor:
    """PyTorch's, in true FP32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output: Tensor = create(name)(*example_inputs(name, batch).values())
    return output


@torch.no_grad()
def export(name: str, batch: int, path: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = example_inputs(name, batch, device)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            create(name, device),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=["y"],
            opset_version=18 if VARIED[name].dynamo else 17,
            dynamo=VARIED[name].dynamo,
            verbose=False,
        )


def model_path(name: str, batch: int) -> Path:
    """The ONNX file, in a folder of its own: beyond 2 GB its weights lie beside it."""
    folder = cache_folder() / f"{name}_{batch}"
    partial = folder.with_suffix(".partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(f".{folder.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial.mkdir(exist_ok=True)
            command = [sys.executable, __file__, name, str(batch), str(partial / "model.onnx")]
            subprocess.run(command, check=True, stdout=sys.stderr)
            partial.rename(folder)
    return folder / "model.onnx"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=VARIED)
    parser.add_argument("batch", type=int)
    parser.add_argument("path", type=Path)
    export(**vars(parser.parse_args()))
