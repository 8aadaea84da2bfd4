"""Layers of transformers whose own code depends on data, in forms that can be exported."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch


def is_mixture(layer: Any) -> bool:
    """Gated experts that keep their weights in one tensor for all."""
    is_plain = getattr(layer, "has_gate", True) and not getattr(layer, "has_post_expert_norm", False)
    return is_plain and all(hasattr(layer, name) for name in ("_apply_gate", "is_transposed", "gate_up_proj"))


def through_every_expert(experts: Any, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """As two plain products, in which the experts that a token did not choose count for nothing."""
    up, down = experts.gate_up_proj, experts.down_proj
    up, down = (up.transpose(1, 2), down) if experts.is_transposed else (up, down.transpose(1, 2))
    count, width = up.shape[:2]
    picks = chosen[..., None] == torch.arange(count, device=x.device)
    weights = (picks * shares[..., None]).sum(1).to(x.dtype)
    inner = torch.nn.functional.linear(x, up.flatten(0, 1)).unflatten(1, (count, width))
    if experts.has_bias:
        inner = inner + experts.gate_up_proj_bias
    weighted = torch.where(weights[..., None] != 0, experts._apply_gate(inner) * weights[..., None], 0)
    result: torch.Tensor = weighted.flatten(1) @ down.flatten(0, 1)
    return result + weights @ experts.down_proj_bias if experts.has_bias else result


def rescales_long_texts(layer: Any) -> bool:
    kind = getattr(layer, "rope_type", None)
    return isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind) and hasattr(layer, "original_inv_freq")


def trained_length(rotary: Any) -> int:
    if rotary.rope_type == "longrope":
        return int(rotary.config.rope_parameters["original_max_position_embeddings"])
    return int(rotary.original_max_seq_len)


def within_trained_length(rotary: Any, limit: int, x: torch.Tensor, position_ids: torch.Tensor) -> Any:
    """Beyond it, each position's angles would depend on how long the whole text is."""
    reason = f"the model rescales its positions beyond {limit} tokens, which an engine does not: keep the text shorter"
    checked = torch.onnx.ops.symbolic(
        "tensorkiln::Require",
        (position_ids, position_ids.max() < limit),
        {"reason": reason, "on_data": 1},
        dtype=position_ids.dtype,
        shape=position_ids.shape,
        version=1,
    )
    return type(rotary).forward(rotary, x, checked)


@contextmanager
def exportable_layers(model: Any) -> Iterator[None]:
    with ExitStack() as changes:
        for layer in model.modules():
            if is_mixture(layer):
                forward = functools.partial(through_every_expert, layer)
            elif rescales_long_texts(layer):
                forward = functools.partial(within_trained_length, layer, trained_length(layer))
                changes.enter_context(mock.patch.object(layer, "rope_type", "default"))
                changes.enter_context(mock.patch.dict(layer._buffers, inv_freq=layer.original_inv_freq.clone()))
            else:
                continue
            changes.enter_context(mock.patch.object(layer, "forward", forward))
        yield
