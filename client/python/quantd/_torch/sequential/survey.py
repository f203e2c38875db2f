"""What a few tokens show of a model: its blocks, the order of its layers, and its units."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from quantd._torch.model.batches import Arguments
from quantd._torch.model.devices import copies_of
from quantd._torch.model.layout import Layout
from quantd._torch.model.padding import Masks
from quantd._torch.observe.hooks import first_argument
from quantd._torch.sequential.blocks import Call, Recorder, listed_modules
from quantd._torch.sequential.source import Source
from quantd._torch.units.shifts import Shift, find_shifts, has_biases
from quantd._torch.units.trace import tensors_in
from quantd._torch.units.unit_names import Unit
from quantd._torch.units.units import find_units, reraise_unless_model_error, shortened


@dataclass(frozen=True)
class Survey:
    """Plain data, which ranks share and a resumed run reads back."""

    blocks: list[str]  # The names of their modules, in the order that they run.
    layers: list[list[str]]  # For each block, every layer with a tensor in it, such as norms.
    order: dict[str, int]  # Of the layers' first calls.
    dense: list[str]  # Linear layers that take every token of a block once, as no expert does.
    # For each of the last blocks, which recording may skip, the length of the tuple that it gives.
    skipped: list[int | None]
    stops: bool  # Whether recording may end at the last block.
    # What the largest hidden state takes for each element of a batch's first tensor, and its width.
    state_bytes: float
    state_width: int
    units: list[Unit]
    pools_tokens: bool = False  # Whether it gives one row for a whole sequence, like a classifier.
    shifts: list[Shift] = field(default_factory=list)  # Of all blocks, in the order that they run.

    @classmethod
    def of_json(cls, fields: Mapping[str, Any]) -> Survey:
        return cls(**{**fields, "shifts": [Shift(**each) for each in fields.get("shifts", ())]})

    def modules(self, root: torch.nn.Module) -> list[torch.nn.Module]:
        named = dict(root.named_modules())
        return [named[name] for name in self.blocks]


def elements_of(batch: Arguments) -> int:
    """Of its first tensor, which as a rule has one for each token."""
    return next((int(x.numel()) for x in tensors_in([batch[1].get("input_ids"), batch])), 1)


class _Readers(TorchFunctionMode):  # type: ignore[misc]
    """Finds the listed modules whose parameters are also read while they are not running."""

    def __init__(self, listed: Sequence[torch.nn.Module], hooks: ExitStack) -> None:
        super().__init__()
        self.shared: set[torch.nn.Module] = set()
        self._running: list[torch.nn.Module] = []
        self._owners: dict[int, list[torch.nn.Module]] = defaultdict(list)
        for module in listed:
            for parameter in module.parameters():
                self._owners[id(parameter)].append(module)
            hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def _enter(self, module: torch.nn.Module, *rest: object) -> None:
        self._running.append(module)

    def _leave(self, module: torch.nn.Module, *rest: object) -> None:
        self._running.remove(module)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):  # A type or a shape tells nothing of the values.
            for tensor in tensors_in((args, kwargs)):
                self.shared.update(set(self._owners.get(id(tensor), ())).difference(self._running))
        return result


class _Probe:
    """A pass that runs every module."""

    def __init__(self, layout: Layout, masks: Masks, batch: Arguments) -> None:
        self.batch = batch
        self.called: list[torch.nn.Module] = []
        self.hidden: dict[torch.nn.Module, torch.Tensor] = {}  # What each listed module was given.
        self.rows: dict[torch.nn.Module, list[bool]] = {}  # Whether a call had one for each token.
        self.pools_tokens = False
        self._tokens = 0
        listed = list(dict.fromkeys(listed_modules(layout.root)))
        with ExitStack() as hooks:
            keep = hooks.enter_context
            for module in layout.root.modules():
                keep(module.register_forward_pre_hook(lambda each, _: self.called.append(each)))
            for module in listed:
                keep(module.register_forward_pre_hook(self._keep_hidden, with_kwargs=True))
            linear = (x for x in layout.layers.values() if x.kind in ("linear", "transposed"))
            for module in {layer.weight.module for layer in linear}:
                keep(module.register_forward_hook(self._count_rows, with_kwargs=True))
            keep(layout.root.register_forward_hook(self._see_output))
            with _Readers(listed, hooks) as readers:
                recorder = Recorder(masks, listed).run(layout.root, batch)
        self.shared = readers.shared
        counts = Counter(self.called)
        self.lengths = recorder.lengths
        self.calls: dict[torch.nn.Module, Call] = {}
        follows_a_block = False
        for module, call in recorder.calls:
            if counts[module] == 1:
                self.calls[module] = call if follows_a_block else call.given(self.hidden[module])
            follows_a_block = counts[module] == 1

    def _keep_hidden(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if isinstance(hidden := first_argument(args, kwargs), torch.Tensor):
            self.hidden[module], self._tokens = hidden.clone(), hidden.shape[:-1].numel()

    def _see_output(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        logits = output.get("logits") if isinstance(output, Mapping) else None
        found = (x for x in tensors_in([logits, output]) if x.ndim and x.is_floating_point())
        values = next(found, None)  # Not a loss, nor ids.
        tokens = [hidden.shape[:-1] for hidden in self.hidden.values() if hidden.ndim > 2]
        self.pools_tokens = (
            values is not None
            and values.ndim <= 2
            and values.shape not in tokens  # That is a score for each.
            and any(len(values) < each.numel() for each in tokens)
        )

    def _count_rows(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        rows = first_argument(args, kwargs).shape[:-1].numel()
        # A router may be a Linear that returns more than its product.
        is_product = isinstance(output, torch.Tensor) and output.shape[:-1].numel() == rows
        self.rows.setdefault(module, []).append(is_product and rows == self._tokens)


def survey(
    source: Source,
    first: Arguments,
    matched: Collection[str],
    units: bool,
    producers: bool,
    shifts: bool,
) -> Survey:
    """`matched` are the layers to quantize. The last three say what to find."""
    layout, masks = source.layout, Masks(source.layout.root)
    with source.running():
        try:
            args, kwargs = shortened(first)
            probe = _Probe(layout, masks, (tuple(args), dict(kwargs)))
        except Exception as error:  # Which axis runs over the tokens was a guess.
            reraise_unless_model_error(error)
            probe = _Probe(layout, masks, first)
        modules = list(probe.calls)
        layers = _layers_in(layout, modules)
        places = {module: place for place, module in enumerate(dict.fromkeys(probe.called))}
        outside = set(matched).difference(*layers)
        # Those get their inputs from the recording, so all that comes before them must run.
        last_needed = max(
            (
                places.get(layer.weight.module, len(places))
                for name, layer in layout.layers.items()
                if name in outside
            ),
            default=-1,
        )
        later = [module for module in modules if places[module] > last_needed]
        skipped = _skippable(layout, masks, probe, later)

    order = {s.layer: places[s.module] for s in layout.slots.values() if s.module in places}
    dense = [n for n, x in layout.layers.items() if probe.rows.get(x.weight.module) == [True]]
    by_block = units and not (outside and source.is_in_memory)
    found = find_units(layout, *first, producers=producers) if units and not by_block else []
    found_shifts: list[Shift] = []
    holders = _holders(layout.root)
    for module, names in zip(modules, layers, strict=True):
        # What a fold does to a tensor that is used elsewhere would not show in the block.
        is_tied = any(holders[key] > count for key, count in _holders(module).items())
        is_alone = not is_tied and module not in probe.shared
        may_shift = shifts and is_alone and has_biases(layout, names)
        if names.isdisjoint(matched) or not (by_block or may_shift):
            continue
        part = layout.part(module, names, copies_of(module, source.device, source.values))
        call = probe.calls[module].given(probe.hidden[module]).to(source.device)
        find = cache(partial(find_units, part, call.args, call.kwargs, is_part=True))
        if by_block:
            found += find(producers=producers and is_alone)
        if may_shift:
            linear = _linear_units(find(producers=True), dense, matched, order)
            own_order = {name: order[name] for name in names & order.keys()}
            found_shifts += find_shifts(part, (call.args, call.kwargs), linear, own_order)
        del part, find  # Before the next block is copied.

    name_of = {module: name for name, module in layout.root.named_modules()}
    state = max((probe.hidden[module] for module in modules), key=torch.numel, default=None)
    return Survey(
        blocks=[name_of[module] for module in modules],
        layers=[sorted(each) for each in layers],
        order=order,
        dense=dense,
        skipped=skipped,
        stops=bool(later),
        state_bytes=0 if state is None else state.nbytes / max(1, elements_of(probe.batch)),
        state_width=1 if state is None or not state.ndim else state.shape[-1],
        units=found,
        pools_tokens=probe.pools_tokens,
        shifts=found_shifts,
    )


def _layers_in(layout: Layout, modules: Sequence[torch.nn.Module]) -> list[set[str]]:
    layers: list[set[str]] = [set() for _ in modules]
    owners = {
        inner: own for each, own in zip(modules, layers, strict=True) for inner in each.modules()
    }
    for slot in layout.slots.values():
        if slot.module in owners:
            owners[slot.module].add(slot.layer)
    return layers


def _holders(module: torch.nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _linear_units(
    units: Sequence[Unit],
    dense: Collection[str],
    matched: Collection[str],
    order: Mapping[str, int],
) -> list[Unit]:
    """Those with only dense layers, of which one is to be quantized, in the order that they run."""
    layers = ([each["layer"] for each in unit["consumers"]] for unit in units)
    chosen = {
        min(order[name] for name in names): unit
        for unit, names in zip(units, layers, strict=True)
        if all(name in dense for name in names) and any(name in matched for name in names)
    }
    return [chosen[place] for place in sorted(chosen)]


def _skippable(
    layout: Layout, masks: Masks, probe: _Probe, candidates: Sequence[torch.nn.Module]
) -> list[int | None]:
    """The last chain of blocks that each feed the next, if skipping them changes no argument."""
    starts = [i for i, module in enumerate(candidates) if probe.calls[module].hidden is not None]
    chain = candidates[max(starts, default=0) :]
    lengths = [probe.lengths[module] for module in chain]
    if len(chain) < 2:
        return []
    try:
        calls = Recorder(masks, chain).run(layout.root, probe.batch, lengths, stops=True).calls
    except Exception as error:  # The model reads more of a block's result than the hidden state.
        reraise_unless_model_error(error)
        return []
    is_same = [module for module, _ in calls] == list(chain) and all(
        _same(_beside_hidden(call), _beside_hidden(probe.calls[module]))
        and (call.hidden is None or module is chain[0])
        for module, call in calls
    )
    return lengths if is_same else []


def _beside_hidden(call: Call) -> Arguments:
    bare = call.given(None)
    return bare.args, bare.kwargs


def _same(ours: Any, theirs: Any) -> bool:
    """An object that cannot be looked into may hold anything, unless it is the very same one."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, torch.Tensor):
        return bool(torch.equal(ours, theirs))
    if isinstance(ours, Mapping):
        return _same(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return ours is theirs or (isinstance(ours, str | int | float) and ours == theirs)
