"""Finds a model's units, and their producers, by running it.

Smoothing divides each channel of an input by a factor, and multiplies the weights that read it by
the same (Xiao et al., 2022, "SmoothQuant"; Lin et al., 2023, "AWQ"). So layers that share an input
must share their factors: they are the consumers of one unit. The division costs nothing at
inference if it is folded into the weights of the layer that makes the input: the unit's producer.

Rather than look these up for each architecture, one traced pass groups the layers and proposes
producers, and a few more passes test those. If the model's shadow cannot run, hooks on the model
itself still find the groups, but no producers.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch

from quantd._errors import QuantdError, StateError
from quantd._torch.model.layout import Layout
from quantd._torch.private import WeakIdKeyDictionary
from quantd._torch.units.folds import FoldChecker, candidates
from quantd._torch.units.shadow import Batch, Shadow, copied, device_of, quiet_pass
from quantd._torch.units.trace import Trace, tensors_in
from quantd._torch.units.unit_names import Unit, UnitNames

_Item = TypeVar("_Item")

_SAMPLE_ROWS = 2
_SAMPLE_TOKENS = 32
# The CPU's allocator and CUDA's libraries raise a plain RuntimeError, with one of these in it.
_OUT_OF_MEMORY_WORDS = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")


def find_units(
    layout: Layout,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    producers: bool = True,
    is_part: bool = False,
) -> list[Unit]:
    """The units of `layout.root(*args, **kwargs)`, as the JSON of `quantd.v1.Unit`.

    A unit has a producer only if folding into it kept the outputs of the model in f32, without its
    hooks. If the model is sharded, every rank must call this, and all get the same units. What
    a part of a model leaves in its arguments counts as an output too, since the rest may read it.
    """
    batch = (tuple(args), dict(kwargs))
    try:
        return _traced_units(layout, Shadow(layout.root, is_part), batch, producers)
    except Exception as error:  # The model's own code may raise anything.
        reraise_unless_model_error(error)
        reason = f"an f32 copy of the model does not run ({type(error).__name__}: {error})"
    units = _units_by_hooks(layout, batch)
    if producers:
        _warn_of_no_producers(reason)
    return units


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in _OUT_OF_MEMORY_WORDS
    )


def reraise_unless_model_error(error: Exception) -> None:
    """Only a failure of the model's own code is the same on every rank and in every run.

    To carry on after another would lose the folds by chance, and leave other ranks in a collective.
    """
    if isinstance(error, QuantdError):
        raise error
    if is_out_of_memory(error):
        raise StateError(
            f"memory ran out while finding the model's units ({type(error).__name__}: {error}); "
            "leave room for F32 copies of its four largest tensors, or give the units yourself "
            "and calibrate with units=False",
            "RESOURCE_EXHAUSTED",
        ) from error
    if torch.distributed.is_available() and isinstance(error, torch.distributed.DistError):
        raise error


def _warn_of_no_producers(reason: str) -> None:
    warnings.warn(
        f"no fold could be checked, because {reason}. The units have no producers, so only the raw "
        "format can smooth them; to name producers yourself, use session.set_units",
        stacklevel=3,
    )


def _traced_units(layout: Layout, shadow: Shadow, batch: Batch, producers: bool) -> list[Unit]:
    batch, trace = _traced(shadow, shadow.broadcast_batch(batch))
    names = UnitNames(layout, trace)
    groups = connected_components(
        {key: consumer.identities for key, consumer in trace.consumers.items()}
    )
    if not producers:
        return _in_order(layout, (unit for group in groups for unit in names.units(group, None)))
    options = {
        group: [fold for fold in candidates(trace, group) if names.can_express(fold)]
        for group in groups
    }
    folds = FoldChecker(shadow, batch, trace).choose(options)
    if folds is None:
        _warn_of_no_producers("the model returns no tensors, or other values on every pass")
    by_group = {fold.group: fold for fold in folds or ()}
    return _in_order(layout, (u for g in groups for u in names.units(g, by_group.get(g))))


def _traced(shadow: Shadow, batch: Batch) -> tuple[Batch, Trace]:
    def run(batch: Batch) -> tuple[Batch, Trace]:
        trace = Trace()
        trace.finish(shadow.run(batch, {}, trace.add_weight, trace))
        return batch, trace

    # Which axes run over sequences and tokens is a guess, which the model may not accept.
    try:
        return run(shortened(batch))
    except Exception as error:
        reraise_unless_model_error(error)
    return run(batch)


def shortened(batch: Batch) -> Batch:
    """A few tokens of the sequence with the least padding, or else a few rows."""
    tensors = [x for x in tensors_in(batch) if x.dim() > 1]
    first = batch[1].get("input_ids")
    first = tensors[0] if first is None else first
    rows, length = first.shape[:2]
    if first.dim() > 2 or first.is_floating_point():
        return copied(batch, lambda x: x[:_SAMPLE_ROWS] if x.shape[:1] == (rows,) else x)
    mask, row, start = batch[1].get("attention_mask"), 0, 0
    if isinstance(mask, torch.Tensor) and mask.shape == first.shape:
        row = int(mask.sum(1).argmax())
        start = int(mask[row].int().argmax())
    tokens = slice(start, start + _SAMPLE_TOKENS)

    def shorten(x: torch.Tensor) -> torch.Tensor:
        if x.shape == (length,):
            return x[tokens]
        x = x[row : row + 1] if x.shape[:1] == (rows,) else x
        return x[:, tokens] if x.shape[:2] == (1, length) else x

    return copied(batch, shorten)


def connected_components(inputs: Mapping[_Item, Iterable[object]]) -> list[tuple[_Item, ...]]:
    """Groups the items that have an input in common, directly or through others."""
    groups: dict[_Item, list[_Item]] = {item: [item] for item in inputs}
    first_consumer: dict[object, _Item] = {}
    for item, identities in inputs.items():
        for identity in identities:
            ours, theirs = groups[item], groups[first_consumer.setdefault(identity, item)]
            if ours is not theirs:
                theirs += ours
                groups.update(dict.fromkeys(ours, theirs))
    return [tuple(group) for group in {id(group): group for group in groups.values()}.values()]


def _in_order(layout: Layout, units: Iterable[Unit]) -> list[Unit]:
    """In the checkpoint's order, since that of a pass depends on the batch."""
    places = {name: place for place, name in enumerate(layout.slots)}

    def place(consumer: Mapping[str, Any]) -> int:
        return places[consumer["layer"] + ".weight"]

    ordered = [unit | {"consumers": sorted(unit["consumers"], key=place)} for unit in units]
    return sorted(ordered, key=lambda unit: place(unit["consumers"][0]))


def _units_by_hooks(layout: Layout, batch: Batch) -> list[Unit]:
    """Groups the modules that the model itself passes the same tensor to."""
    inputs: dict[str, list[object]] = defaultdict(list)
    identities = WeakIdKeyDictionary()

    def note(name: str, module: torch.nn.Module, args: Sequence[Any]) -> None:
        if args:
            inputs[name].append(identities.setdefault(args[0], object()))

    with ExitStack() as stack:
        stack.enter_context(quiet_pass(device_of(layout.root)))
        for module in layout.root.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for name, layer in layout.layers.items():
            if layer.kind != "expert" and f"{name}.weight" in layout.slots:
                hook = partial(note, name)
                stack.enter_context(
                    layer.weight.module.register_forward_pre_hook(hook, prepend=True)
                )
        args, kwargs = copied(batch, torch.Tensor.clone)
        layout.root(*args, **kwargs)

    def consumer(name: str) -> dict[str, Any]:
        return {"layer": name, "input_axis": layout.layers[name].input_axis}

    return _in_order(
        layout, ({"consumers": list(map(consumer, g))} for g in connected_components(inputs))
    )
