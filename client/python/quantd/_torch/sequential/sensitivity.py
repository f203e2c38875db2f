"""What an error in each layer's weights costs the whole model, by the Fisher information.

To second order, an error d in the weights moves the model's predictions by a KL divergence of
d^T F d / 2. The Fisher information F is the mean of g g^T, where g is the gradient of the log
likelihood of a label that is drawn from the model's own prediction. Rounding errors are nearly
uncorrelated and of one size within a layer, so only F's diagonal counts:

    KL = sum over layers of s |d|^2,   where   s = mean(diag F) / 2

s is the layer's `sensitivity`, by which `target_bits` shares out bits. SqueezeLLM weighs errors by
that diagonal too (Kim et al., 2023, "SqueezeLLM: Dense-and-Sparse Quantization").
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from quantd._errors import InvalidInputError
from quantd._sessions import BaseSession
from quantd._torch.emulate.emulate import refuse_if_emulating
from quantd._torch.model.batches import Arguments, arguments_of, evaluating
from quantd._torch.model.layout import Layout, merged_layout
from quantd._torch.model.precision import quick_products
from quantd._torch.model.sharded import is_sharded
from quantd._torch.sequential.fisher import sampled_gradient
from quantd._torch.units.units import find_units


def measure_sensitivity(
    session: BaseSession, model: torch.nn.Module, batches: Iterable[Any]
) -> None:
    """Stores them in the session's units, which are found first if it has none."""
    with merged_layout(model) as layout:
        calls = arguments_of(layout.root, batches)
        units = session.units() or find_units(layout, *calls[0])
        session.set_units(with_sensitivities(units, layout, calls))


def with_sensitivities(
    units: Sequence[Mapping[str, Any]], layout: Layout, calls: Sequence[Arguments]
) -> list[dict[str, Any]]:
    """The units, and one for each layer that is in none, with every consumer's `sensitivity`."""
    unplaced = _sensitivities(layout, calls)

    def annotated(consumer: Mapping[str, Any]) -> Mapping[str, Any]:
        name = consumer["layer"]
        return {**consumer, "sensitivity": unplaced.pop(name)} if name in unplaced else consumer

    known = [{**unit, "consumers": [*map(annotated, unit["consumers"])]} for unit in units]
    stored = [name for name in unplaced if f"{name}.weight" in layout.slots]
    return known + [{"consumers": [annotated({"layer": name})]} for name in stored]


def _sensitivities(layout: Layout, calls: Sequence[Arguments]) -> dict[str, float]:
    """Half the mean of the Fisher information's diagonal, over each layer's weights."""
    refuse_if_emulating(layout.root)
    if is_sharded(layout):
        raise InvalidInputError(
            "a sharded model's sensitivities cannot be measured; load it in one process"
        )
    weights = {id(layer.weight.whole): layer.weight.whole for layer in layout.layers.values()}
    sums = dict.fromkeys(layout.layers, 0.0)
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack, evaluating(layout.root), torch.enable_grad():
        stack.enter_context(quick_products(layout.root))
        for weight in weights.values():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(True)
        for args, kwargs in calls:
            rows, at_output = sampled_gradient(
                layout.root(*args, **kwargs), kwargs.get("attention_mask"), generator
            )
            found = torch.autograd.grad(rows, list(weights.values()), at_output, allow_unused=True)
            gradients = dict(zip(weights, found, strict=True))
            for name, layer in layout.layers.items():
                if (gradient := gradients[id(layer.weight.whole)]) is not None:
                    sums[name] += float(layer.weight.of(gradient).float().square().mean())
    return {name: total / (2 * len(calls)) for name, total in sums.items()}
