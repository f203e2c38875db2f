"""Keys and values where they enter transformers' cache, which is after the rotary embedding."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from quantd._errors import InvalidInputError
from quantd._torch.model.layout import Layout
from quantd._torch.model.wrappers import replace_forward

# The roles of an attention module's scales, for its keys and its values.
SCALE_ROLES = ("k_scale", "v_scale")

# Takes keys and values, and gives those to cache.
Intercept = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_ARGUMENTS = ("cache", "past_key_values", "past_key_value")  # The newest name first.
_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj")


def cached_attentions(layout: Layout) -> dict[str, torch.nn.Module]:
    """Those that loaders give scales, by their names in a checkpoint."""
    owners = {
        getattr(module, name): module
        for module in layout.root.modules()
        if "attention" in type(module).__name__.lower() and _arguments_of(module)
        for name in _PROJECTIONS
        if isinstance(getattr(module, name, None), torch.nn.Module)
    }
    slots = (slot for slot in layout.slots.values() if slot.module in owners)
    return {slot.layer.rpartition(".")[0]: owners[slot.module] for slot in slots}


def intercept_cache(attention: torch.nn.Module, intercept: Intercept, undo: ExitStack) -> None:
    """Until `undo` closes. It works with no cache too."""
    forward = partial(_forward, attention.forward, _arguments_of(attention)[0], intercept)
    replace_forward(attention, forward, undo)


def _arguments_of(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters
    return [name for name in _ARGUMENTS if name in parameters]


def _forward(
    usual: Callable[..., Any], declared: str, intercept: Intercept, /, *args: Any, **kwargs: Any
) -> Any:
    name = next((name for name in _ARGUMENTS if name in kwargs), declared)
    return usual(*args, **{**kwargs, name: _Cache(kwargs.get(name), intercept)})


class _NeedsRealCacheError(InvalidInputError, AttributeError):
    """`hasattr` still works."""


class _Cache:
    def __init__(self, real: Any, intercept: Intercept) -> None:
        self._real = real
        self._intercept = intercept

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        states = self._intercept(keys, values)
        return states if self._real is None else self._real.update(*states, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._real is None:
            raise _NeedsRealCacheError(
                f"the model's attention needs more of its cache than keys and values ({name}), so "
                "it can have no scales; leave kv_cache out"
            )
        return getattr(self._real, name)
