"""Weight clipping for Stockfish's trainer."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quantd._errors import InvalidInputError, StateError
from quantd._service import native_model
from quantd._tensors import Tensor

_MOST_CODE = 127
_OF_A_NET = re.compile(r"(.*?)(layer_stacks\..*|input\.(features\.\d+\.)?(virtual_)?weight)")


def _bounds(tensors: Mapping[str, Any]) -> Iterator[tuple[str, str, str, int, float, float]]:
    """Of each net among them, such as a model and its moving average."""
    nets: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _OF_A_NET.fullmatch(name):
            nets[match[1]][name] = tensor
    for net in nets.values():
        yield from native_model(net).nnue_bounds()


def _feature_figures(name: str, rows: Any, low: float, high: float) -> dict[str, Any]:
    least, most = float(rows.min()), float(rows.max())
    if not math.isfinite(least + most):
        raise InvalidInputError(f'"{name}" holds NaN or infinity; go back to an earlier checkpoint')
    clipped = int((rows < low).sum()) + int((rows > high).sum())
    return {
        "clipped": clipped,
        "total_elements": math.prod(rows.shape),
        "clipped_max": max(low - least, most - high) if clipped else 0.0,
        "max_weight": high,
    }


def clip_in_place(
    clip_weights: Callable[..., tuple[Tensor, dict[str, Any]]],
    model: Any,
    features: bool,
    constants: Mapping[str, float],
) -> dict[str, dict[str, Any]]:
    """`clip_weights` is a client's. Returns each weight's figures."""
    # A state dict shares its parameters' memory, and is outside autograd.
    tensors = model if isinstance(model, Mapping) else model.state_dict()
    figures, dense, feature_rows = {}, {}, []
    for name, method, factorizer, count, low, high in _bounds(tensors):
        if not count:
            options = json.loads(method)
            scale = options.get("weight_scale")
            if scale and constants:
                raise InvalidInputError(
                    f'"{name}" has the scale {scale:g} of its architecture; leave the constants '
                    "out, or use clip_weights on each layer"
                )
            shared, layer = tensors.get(factorizer), name.removesuffix(".weight")
            dense[name], figures[name] = clip_weights(
                tensors[name], {**constants, **options}, virtual_weight=shared, layer=layer
            )
            if scale and figures[name]["max_weight"] != _MOST_CODE / scale:
                raise StateError(f'the server does not know the scale of "{name}"; upgrade it')
        elif features:  # Hundreds of megabytes, so they are clipped where they are.
            rows = tensors[name][:count]
            figures[name] = _feature_figures(name, rows, low, high)
            feature_rows.append((rows, low, high))
    if not dense:
        raise InvalidInputError(
            "the model has no weights such as layer_stacks.l1.linear.weight; give the trainer's "
            "model, or use clip_weights on each layer"
        )
    # Only now, so that a bad layer leaves every layer as it was.
    for name, values in dense.items():
        if hasattr(tensors[name], "copy_"):
            tensors[name].detach().copy_(values.torch())
        else:
            tensors[name][...] = values.numpy()
    for rows, low, high in feature_rows:
        if hasattr(rows, "clamp_"):
            rows.detach().clamp_(low, high)
        else:
            rows.clip(low, high, out=rows)
    return figures
