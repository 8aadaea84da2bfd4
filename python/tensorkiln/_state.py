import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import _native
from ._arrays import host_array
from ._errors import InvalidError


class State:
    """The caches and recurrent states of one stream, on its engine's device. Made by `Engine.state`."""

    def __init__(self, native: _native.State) -> None:
        self._native = native

    @property
    def length(self) -> int:
        """Its size along the axis that grows, such as the tokens in a cache; 0 if none does."""
        return self._native.length()

    def reset(self) -> None:
        """Makes it as it started."""
        self._native.reset()

    def copy(self) -> "State":
        """Another state with the same contents."""
        return State(self._native.copy())

    def __copy__(self) -> "State":
        return self.copy()

    def __deepcopy__(self, _: object) -> "State":
        return self.copy()


def native_state(state: object) -> _native.State | None:
    if state is None or isinstance(state, State):
        return None if state is None else state._native
    raise InvalidError(f"state must come from Engine.state(), and not be a {type(state).__name__}.")


def whole_number(value: Any, role: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidError(f"{role} must be a whole number, not {value!r}.") from None
    if not -(2**63) <= number < 2**63:
        raise InvalidError(f"{role} must fit in 64 bits, which {number} does not.")
    return number


def as_list(values: Any, role: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise InvalidError(f"{role} must be a list of token ids, not a {type(values).__name__}; tokenise text first.")
    return list(values)


def token_ids(values: Any, role: str) -> list[int]:
    return [whole_number(value, f"A token of {role}") for value in as_list(values, role)]


def generate(
    engine: _native.Engine,
    tokens: Any,
    settings: Mapping[str, Any],
    inputs: Mapping[str, Any],
    state: State | None,
) -> Iterator[Any]:
    """Not a generator itself, so that a wrong argument is refused at the call."""
    items = as_list(tokens, "tokens")
    is_batch = bool(items) and np.ndim(items[0]) > 0
    prompts = [token_ids(prompt, "a prompt") for prompt in (items if is_batch else [items])]
    stop, seed, top_p = settings["stop"], settings["seed"], settings["top_p"]
    checked = {
        "max_new_tokens": whole_number(settings["max_new_tokens"], "max_new_tokens"),
        "temperature": float(settings["temperature"]),
        "top_k": whole_number(settings["top_k"] or 0, "top_k"),
        "top_p": 1.0 if top_p is None else float(top_p),
        "seed": None if seed is None else whole_number(seed, "seed"),
        "stop": token_ids([] if stop is None else [stop] if isinstance(stop, int | np.integer) else stop, "stop"),
    }
    arrays = {name: host_array(array, name) for name, array in inputs.items()}
    steps = iter(_native.start_generation(engine, prompts, checked, arrays, native_state(state)).next, ())
    if is_batch:
        return ([token if token >= 0 else None for token in step] for step in steps)
    return (token for (token,) in steps)
