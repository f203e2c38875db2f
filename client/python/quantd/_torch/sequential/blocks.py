"""A model's blocks, and the recording of how its passes call them.

A block is a member of a list of modules that a pass calls once, on a tensor: its hidden state. With
its other arguments recorded, such as masks and positions, it can be run on its own.

Recording need not run the blocks. In most models a block only passes its output to the next, so one
that returns its input in that place leaves the others' arguments as they are. `survey` finds out
from which block on that holds.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from quantd._torch import private
from quantd._torch.model.batches import Arguments, main_output
from quantd._torch.model.devices import moved
from quantd._torch.model.padding import Masks, Scope
from quantd._torch.model.wrappers import replace_forward, unwrapped
from quantd._torch.observe.hooks import first_argument

_BARE_LISTS = torch.nn.ModuleList | torch.nn.ModuleDict  # Which cannot be called.


class StopForwardError(Exception):
    """Ends a pass once the modules of interest have run."""


@dataclass(frozen=True)
class Call:
    """How the float model called a block. The first argument is the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: Scope

    @property
    def hidden(self) -> torch.Tensor | None:
        """None if that was the output of the block before."""
        hidden: torch.Tensor | None = first_argument(self.args, self.kwargs)
        return hidden

    def given(self, hidden: torch.Tensor | None) -> Call:
        if self.args:
            return Call((hidden, *self.args[1:]), self.kwargs, self.scope)
        return Call((), {**self.kwargs, next(iter(self.kwargs)): hidden}, self.scope)

    def to(self, device: torch.device | None) -> Call:
        return (
            self if device is None else Call(*moved((self.args, self.kwargs), device), self.scope)
        )

    def run(self, module: torch.nn.Module, hidden: torch.Tensor) -> Any:
        call = self.given(hidden.clone())  # The block may overwrite it.
        kwargs = {name: _detached(value) for name, value in call.kwargs.items()}
        return main_output(module(*map(_detached, call.args), **kwargs))


def listed_modules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists of modules."""
    for child in map(unwrapped, module.children()):
        is_list = isinstance(module, _BARE_LISTS | torch.nn.Sequential)
        if is_list and not isinstance(child, _BARE_LISTS):
            yield child
        else:
            yield from listed_modules(child)


def _detached(argument: Any) -> Any:
    """What a block leaves in its arguments must not reach another call, as through a cache."""
    if private.is_instance(argument, "transformers.cache_utils.Cache"):
        return None
    return copy.copy(argument) if isinstance(argument, MutableMapping | list) else argument


def _pass_on(length: int | None, /, *args: Any, **kwargs: Any) -> Any:
    hidden = first_argument(args, kwargs)
    return hidden if length is None else (hidden, *[None] * (length - 1))


def skip_blocks(
    modules: Sequence[torch.nn.Module], skipped: Sequence[int | None], undo: ExitStack
) -> None:
    """As many of the last modules as there are `skipped` lengths pass on their inputs."""
    for module, length in zip(reversed(modules), reversed(skipped), strict=False):
        replace_forward(module, partial(_pass_on, length), undo)


class Recorder:
    """One pass of the model, and the calls that it made of some modules."""

    def __init__(self, masks: Masks, modules: Sequence[torch.nn.Module]) -> None:
        self._masks = masks
        self._modules = modules
        self.calls: list[tuple[torch.nn.Module, Call]] = []
        # How many values each module returned, or None if it returned no tuple.
        self.lengths: dict[torch.nn.Module, int | None] = {}
        self._last: tuple[Any, int] | None = None

    def run(
        self,
        root: torch.nn.Module,
        batch: Arguments,
        skipped: Sequence[int | None] = (),
        stops: bool = False,
    ) -> Recorder:
        """See `skip_blocks`. If it `stops`, the pass ends at the call of the very last."""
        with ExitStack() as undo:
            keep = undo.enter_context
            for module in self._masks.modules:
                keep(module.register_forward_pre_hook(self._masks.enter, with_kwargs=True))
                keep(module.register_forward_hook(self._leave, always_call=True))
            for module in self._modules:
                before = partial(self._before, stops and module is self._modules[-1])
                keep(module.register_forward_pre_hook(before, with_kwargs=True))
                keep(module.register_forward_hook(self._after))
            skip_blocks(self._modules, skipped, undo)
            try:
                root(*batch[0], **batch[1])
            except StopForwardError as stop:
                stop.__traceback__ = None  # Its frames would keep the batch until a collection.
        self._last = None
        return self

    def _leave(self, module: torch.nn.Module, *rest: Any) -> None:
        self._masks.leave(module)

    def _before(self, stops: bool, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        hidden, last = first_argument(args, kwargs), self._last
        if not isinstance(hidden, torch.Tensor):
            return
        chained = last is not None and last[0] is hidden and last[1] == _version(hidden)
        args = tuple(map(_detached, args))
        kwargs = {name: _detached(value) for name, value in kwargs.items()}
        call = Call(args, kwargs, self._masks.scope).given(None if chained else hidden.clone())
        self.calls.append((module, call))
        if stops:
            raise StopForwardError

    def _after(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        self.lengths[module] = len(output) if isinstance(output, tuple | list) else None
        hidden = main_output(output)
        self._last = (hidden, _version(hidden)) if isinstance(hidden, torch.Tensor) else None


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)
