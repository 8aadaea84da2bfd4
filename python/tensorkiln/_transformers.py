"""A language model from transformers as one graph that `Engine.generate` can drive.

Each cache is an input and an output, with `present = concat(past, new)`. An encoder is part of the same graph: what it
gives is appended to caches in the first step, and after that its inputs are empty.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from ._config import Config
from ._errors import InvalidError
from ._tied_weights import note_tied_weights
from ._torch_export import add_guards, export, first_cause, saved
from ._torch_trials import in_eval_mode
from ._transformers_layers import exportable_layers

# The exporter fixes a size that is 0 or 1 in the example.
EXAMPLE_SIZES = {"batch": 2, "sequence": 3, "past": 4, "total": 7, "encoder_sequence": 5, "encoder_past": 6}
# Their questions about sizes only choose among ways to the same result.
SHORTCUT_FILES = ("transformers/cache_utils.py", "transformers/masking_utils.py", "integrations/sdpa_attention.py")
ATTENTION_OPSET = 23
USE_EXAMPLES = "Pass example_inputs to build its forward pass alone."

Tensors = dict[str, torch.Tensor]
Axes = tuple[int | str, ...]


def is_whisper(model: Any) -> bool:
    return bool(model.config.model_type == "whisper" and model.config.is_encoder_decoder)


def frames_in_clip(whisper: Any) -> int:
    encoder = whisper.get_encoder()
    return int(whisper.config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0])


def cache_of(tensors: Tensors, prefixes: list[str]) -> Any:
    """A cache that keeps every position, also for layers whose masks hide all but a window."""
    cache = DynamicCache()
    for prefix in prefixes:
        layer = DynamicLayer()
        keys, values = tensors[f"past_key_values.{prefix}.key"], tensors[f"past_key_values.{prefix}.value"]
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache


def contents_of(cache: Any, prefixes: list[str]) -> Tensors:
    return {
        f"{prefix}.{part}": tensor
        for prefix, layer in zip(prefixes, cache.layers, strict=True)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


class Step(torch.nn.Module):
    """One step of a decoder, as a function of named tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.arguments = inspect.signature(model.forward).parameters
        self.cache_argument = "cache" if "cache" in self.arguments else "past_key_values"
        self.inputs: dict[str, tuple[Axes, torch.dtype]] = {
            "input_ids": (("batch", "sequence"), torch.int64),
            "attention_mask": (("batch", "total"), torch.int64),
        }
        if "position_ids" in self.arguments or "decoder_position_ids" in self.arguments:
            self.inputs["position_ids"] = (("batch", "sequence"), torch.int64)
        self.first_step_inputs: dict[str, int] = {}

    def try_out(self, **arguments: Any) -> Any:
        """The cache that the model makes for itself, whose shapes no configuration states in one way."""
        try:
            with in_eval_mode(self.model):
                return getattr(self.model(**arguments, use_cache=True), self.cache_argument, None)
        except Exception as error:
            name = type(self.model).__name__
            raise InvalidError(f"{name} does not run on tokens alone: {first_cause(error)}. {USE_EXAMPLES}") from error

    def declare_cache(self, cache: Any, role: str, length: str) -> list[str]:
        """Adds an input for each of the cache's tensors, and returns the layers' prefixes."""
        layers = getattr(cache, "layers", [])
        plain = ("DynamicLayer", "DynamicSlidingWindowLayer")
        if not layers or any(type(layer).__name__ not in plain or layer.keys is None for layer in layers):
            raise InvalidError(f"{type(self.model).__name__} keeps other state than keys and values. {USE_EXAMPLES}")
        prefixes = [f"{index}{role}" for index in range(len(layers))]
        for name, tensor in contents_of(cache, prefixes).items():
            self.inputs[f"past_key_values.{name}"] = (("batch", tensor.shape[1], length, tensor.shape[3]), tensor.dtype)
        return prefixes

    def example(self, name: str) -> torch.Tensor:
        axes, dtype = self.inputs[name]
        shape = [EXAMPLE_SIZES[axis] if isinstance(axis, str) else axis for axis in axes]
        return torch.ones(shape, dtype=dtype, device=self.model.device)

    def run(self, given: Tensors) -> tuple[torch.Tensor, Tensors]:
        """The logits, and the caches by the names that follow `present.`."""
        raise NotImplementedError

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = self.with_tied_sizes(dict(zip(self.inputs, tensors, strict=True)))
        logits, presents = self.run(given)
        return self.suppress(logits.float(), given), *(presents[name] for name in self.caches())

    def with_tied_sizes(self, given: Tensors) -> Tensors:
        """Tells the graph that axes of one name are equal. The reshapes that do so are gone once it is read."""
        sizes: dict[int | str, Any] = {}
        for name, (axes, _) in self.inputs.items():
            sizes = dict(zip(axes, given[name].shape, strict=True)) | sizes
        sizes["total"] = sizes["past"] + sizes["sequence"]
        return {name: given[name].view([sizes[axis] for axis in axes]) for name, (axes, _) in self.inputs.items()}

    def caches(self) -> list[str]:
        return [name.removeprefix("past_key_values.") for name in self.inputs if name.startswith("past_key_values.")]

    def suppress(self, logits: torch.Tensor, given: Tensors) -> torch.Tensor:
        return logits


class DecoderStep(Step):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.layers = self.declare_cache(self.try_out(input_ids=self.example("input_ids")), "", "past")

    def run(self, given: Tensors) -> tuple[torch.Tensor, Tensors]:
        cache = cache_of(given, self.layers)
        arguments = {name: tensor for name, tensor in given.items() if not name.startswith("past_key_values.")}
        logits = self.model(**arguments, **{self.cache_argument: cache}, use_cache=True).logits
        return logits, contents_of(cache, self.layers)


class EncoderDecoderStep(Step):
    def declare_caches(self, **encoder_inputs: torch.Tensor) -> None:
        cache = self.try_out(**encoder_inputs, decoder_input_ids=self.example("input_ids"))
        self.own_layers = self.declare_cache(getattr(cache, "self_attention_cache", None), ".decoder", "past")
        self.cross_layers = self.declare_cache(cache.cross_attention_cache, ".encoder", "encoder_past")

    def decode(self, given: Tensors, encoded: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, Tensors]:
        own, cross = cache_of(given, self.own_layers), cache_of(given, self.cross_layers)
        arguments[self.cache_argument] = cache = EncoderDecoderCache(own, cross)
        cache.is_updated = dict.fromkeys(range(len(self.cross_layers)), False)
        for name in ("input_ids", "attention_mask", "position_ids"):
            if name in given:
                arguments[f"decoder_{name}"] = given[name]
        logits = self.model(**arguments, encoder_outputs=(encoded,), use_cache=True).logits
        return logits, contents_of(own, self.own_layers) | contents_of(cross, self.cross_layers)


class TextToTextStep(EncoderDecoderStep):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        for name in ("encoder_input_ids", "encoder_attention_mask"):
            self.inputs[name] = (("batch", "encoder_sequence"), torch.int64)
            self.first_step_inputs[name] = 1
        self.declare_caches(input_ids=self.example("encoder_input_ids"))
        self.inputs["past_key_values.encoder_attention_mask"] = (("batch", "encoder_past"), torch.int64)

    def run(self, given: Tensors) -> tuple[torch.Tensor, Tensors]:
        tokens, mask = given["encoder_input_ids"], given["encoder_attention_mask"]
        encoded = self.model.get_encoder()(input_ids=tokens, attention_mask=mask)[0]
        mask = torch.cat([given["past_key_values.encoder_attention_mask"], mask], dim=1)
        logits, presents = self.decode(given, encoded, attention_mask=mask)
        return logits, presents | {"encoder_attention_mask": mask}


class WhisperStep(EncoderDecoderStep):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.frames = frames_in_clip(model)
        self.inputs["input_features"] = (("batch", model.config.num_mel_bins, "frames"), model.dtype)
        self.first_step_inputs["input_features"] = 2
        self.declare_caches(input_features=self.example("input_features")[..., : self.frames])

    def example(self, name: str) -> torch.Tensor:
        if name != "input_features":
            return super().example(name)
        shape = (EXAMPLE_SIZES["batch"], self.model.config.num_mel_bins, 2 * self.frames)
        return torch.ones(shape, dtype=self.model.dtype, device=self.model.device)

    def run(self, given: Tensors) -> tuple[torch.Tensor, Tensors]:
        # The encoder takes whole clips only, so no frames become a batch of no clips.
        batch, bins, frames = given["input_features"].shape
        count = frames // self.frames
        clips = given["input_features"].reshape(batch, bins, count, self.frames).transpose(1, 2)
        encoded = self.model.get_encoder()(clips.reshape(batch * count, bins, self.frames))[0]
        return self.decode(given, encoded.reshape(batch, count * encoded.shape[1], encoded.shape[2]))

    def suppress(self, logits: torch.Tensor, given: Tensors) -> torch.Tensor:
        """Whisper's generation rules out tokens that are not speech, and an empty transcript."""
        settings = self.model.generation_config

        def marks(tokens: list[int] | None) -> torch.Tensor:
            chosen = set(tokens or [])
            return torch.tensor([token in chosen for token in range(logits.shape[-1])], device=logits.device)

        is_first_step = torch.full((1,), given["input_features"].shape[2], device=logits.device) > 0
        ruled_out = marks(settings.suppress_tokens) | (marks(settings.begin_suppress_tokens) & is_first_step)
        return logits.masked_fill(ruled_out, -torch.inf)


def step_of(model: Any) -> Step:
    if not model.config.is_encoder_decoder:
        return DecoderStep(model)
    return WhisperStep(model) if is_whisper(model) else TextToTextStep(model)


@contextmanager
def exportable_attention(model: Any) -> Iterator[None]:
    chosen = model.config._attn_implementation
    if chosen in ("sdpa", "eager"):
        yield
        return
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(chosen)


def use_own_names(program: Any, step: Step) -> None:
    """Names the axes, and gives the weights their names in the model's `state_dict()`."""
    graph = program.model.graph
    for value, (axes, _) in zip(graph.inputs, step.inputs.values(), strict=True):
        value.shape = type(value.shape)(axes)
    for weight in list(graph.initializers.values()):
        del graph.initializers[weight.name]
        weight.name = weight.name.removeprefix("model.")
        graph.register_initializer(weight)


@contextmanager
def exported_language_model(model: Any) -> Iterator[str]:
    """The path of a temporary ONNX file."""
    with exportable_attention(model), torch.no_grad():
        step = step_of(model)
        examples = tuple(step.example(name) for name in step.inputs)
        dynamic = tuple(
            {index: torch.export.Dim.AUTO for index, axis in enumerate(axes) if isinstance(axis, str)}
            for axes, _ in step.inputs.values()
        )
        with exportable_layers(model):
            program, conditions = export(
                step,
                examples,
                (dynamic,),
                SHORTCUT_FILES,
                input_names=list(step.inputs),
                output_names=["logits", *(f"present.{name}" for name in step.caches())],
                opset_version=ATTENTION_OPSET,
            )
    add_guards(program, conditions)
    use_own_names(program, step)
    note_tied_weights(program, model)
    if step.first_step_inputs:
        entries = (f"{name}:{axis}" for name, axis in step.first_step_inputs.items())
        program.model.metadata_props["kiln.first_step_inputs"] = ",".join(entries)
    with saved(program) as path:
        yield path


def with_known_ranges(config: Config, model: Any) -> Config:
    if not is_whisper(model):
        return config
    frames = frames_in_clip(model)
    return config.replace(dims={"frames": (0, frames, frames), **(config.dims or {})})
