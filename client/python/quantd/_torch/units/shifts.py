"""Finds the inputs that can be shifted by a constant, with the shift folded into biases.

For any vector m, a linear layer gives the same output from

    (x - m) W^T + (b + W m)

and x - m costs nothing at inference if m comes off the bias of the layer that makes x: the shift's
source. This is the channel-wise shifting of Wei et al., 2023, "Outlier Suppression+". Where the
source's output also joins the residual stream, as after BERT's norms, the bias of the next layer
that adds to the stream gives m back.

As folds are, shifts are tested numerically, on a shadow: a random one must keep the outputs. That
also passes keys with no bias, where attention is blind to what all of them have in common. But
zeros that padding or a mask puts between a norm and its readers would not be shifted, and one batch
may have none. So those must read the norm's very output.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from quantd._torch.model.layout import Layout
from quantd._torch.units.shadow import Batch, Shadow, copied, device_of, quiet_pass
from quantd._torch.units.trace import tensors_in
from quantd._torch.units.unit_names import Unit
from quantd._torch.units.units import reraise_unless_model_error

# What may be left of a shift in the outputs, as a share of what the source's change alone does.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Shift:
    """Plain data, in the names of layers."""

    consumers: list[str]
    source: dict[str, Any]  # The JSON of `quantd.v1.Producer`.
    restorer: str = ""  # The layer that gives the shift back to the residual stream.

    def changes(self, layout: Layout, means: torch.Tensor) -> dict[str, torch.Tensor]:
        """What to add to each bias, by its name, to take about `means` off the input."""
        tied = self.source.get("tied", {"head_size": len(means), "repeats": 1})
        heads = means.float().view(-1, tied["repeats"], tied["head_size"])
        produced = heads.mean(1, keepdim=True)
        means, produced = produced.expand_as(heads).flatten(), produced.flatten()

        of_source = means.new_zeros(len(layout.slots[_bias(self.source["layer"])].whole))
        offset = self.source.get("rows", {}).get("offset", 0)
        of_source[offset : offset + len(produced)] = -produced
        changes = {_bias(self.source["layer"]): of_source}
        for layer in (layout.layers[n] for n in self.consumers if _bias(n) in layout.slots):
            weight = layer.weight.whole.detach().to(means)
            changes[_bias(layer.name)] = weight.movedim(layer.input_axis, 1) @ means
        if self.restorer:
            changes[_bias(self.restorer)] = means
        return changes


def has_biases(layout: Layout, layers: Collection[str]) -> bool:
    return any(_bias(name) in layout.slots for name in layers)


def find_shifts(
    block: Layout, batch: Batch, units: Sequence[Unit], order: Mapping[str, int]
) -> list[Shift]:
    """At most one for each unit, whose consumers must be linear layers that take every token.

    `order` has the place of each layer that ran.
    """
    shadow, read = Shadow(block.root, returns_arguments=True), _outputs_read(block, batch)
    holders = Counter(id(each) for _, each in block.root.named_parameters(remove_duplicate=False))

    def is_possible(shift: Shift) -> bool:
        source = shift.source["layer"]
        names = map(_bias, (source, *shift.consumers, shift.restorer))
        biases = [block.slots[name] for name in names if name in block.slots]
        return all(x.rows is None and holders[id(x.whole)] == 1 for x in biases) and (
            source in block.layers or all(source in read[name] for name in shift.consumers)
        )

    def outputs(changes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        slots = {name: block.slots[name] for name in changes}
        edits = {(x.module, x.attribute): [partial(_add, changes[n])] for n, x in slots.items()}
        found = tensors_in(shadow.run(batch, edits))
        return torch.cat([each.flatten().double().cpu().nan_to_num(0, 0, 0) for each in found])

    def keeps_outputs(shift: Shift) -> bool:
        width = _width(block, shift.consumers[0])
        means = torch.randn(width, generator=torch.Generator().manual_seed(0), device="cpu")
        changes, source = shift.changes(block, means), _bias(shift.source["layer"])
        left, whole = ((outputs(x) - usual).norm() for x in (changes, {source: changes[source]}))
        return bool(left < _TOLERANCE * whole)

    options = [list(filter(is_possible, _candidates(block, unit, order))) for unit in units]
    if not any(options):
        return []
    try:
        usual = outputs({})
        found = [next(filter(keeps_outputs, each), None) for each in options]
    except Exception as error:  # It may not run in F32, which the search for units has warned of.
        reraise_unless_model_error(error)
        return []
    return [shift for shift in found if shift is not None]


def _outputs_read(block: Layout, batch: Batch) -> dict[str, set[str]]:
    """For each linear layer, the layers whose output it gets as they gave it, or in a view."""
    given: dict[str, tuple[torch.Tensor, int]] = {}
    read: dict[str, set[str]] = {name: set() for name in block.layers}

    def note_output(name: str, module: Any, args: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            given[name] = output, output._version

    def note_input(name: str, module: Any, args: Any, kwargs: Any) -> None:
        address = next(tensors_in((args, kwargs))).data_ptr()
        read[name] = {
            n for n, (x, v) in given.items() if (x.data_ptr(), x._version) == (address, v)
        }

    with ExitStack() as hooks, quiet_pass(device_of(block.root)):
        for name, module in {slot.layer: slot.module for slot in block.slots.values()}.items():
            if name in block.layers:
                note = partial(note_input, name)
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_hook(partial(note_output, name)))
        args, kwargs = copied(batch, torch.Tensor.clone)
        block.root(*args, **kwargs)
    return read


def _candidates(block: Layout, unit: Unit, order: Mapping[str, int]) -> Iterator[Shift]:
    consumers = [each["layer"] for each in unit["consumers"]]
    if producer := unit.get("producer"):
        if _bias(producer["layer"]) in block.slots:
            yield Shift(consumers, producer)
        return
    # A norm that is no producer has other readers. One that did not run could not be tested.
    if not block.layers.keys() <= order.keys():
        return
    shape, places = (_width(block, consumers[0]),), [order[name] for name in consumers]
    biases = {name: block.slots.get(_bias(name)) for name in sorted(order, key=order.__getitem__)}
    fitting = [name for name, bias in biases.items() if bias and bias.whole.shape == shape]
    norms = [name for name in fitting if order[name] < min(places) and name not in block.layers]
    if norms:
        shift = Shift(consumers, {"layer": norms[-1]})
        yield from (replace(shift, restorer=n) for n in fitting if order[n] > max(places))


def _bias(layer: str) -> str:
    return f"{layer}.bias"


def _width(layout: Layout, name: str) -> int:
    layer = layout.layers[name]
    return int(layer.weight.whole.shape[layer.input_axis])


def _add(change: torch.Tensor, bias: torch.Tensor) -> None:
    bias.add_(change.to(bias.device))
