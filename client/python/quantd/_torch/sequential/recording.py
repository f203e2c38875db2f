"""Every block's arguments for every batch, and the hidden states that go from one to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from quantd._errors import InvalidInputError
from quantd._torch.model.batches import Arguments
from quantd._torch.model.devices import CPU
from quantd._torch.model.padding import Masks
from quantd._torch.sequential.blocks import Call, Recorder
from quantd._torch.sequential.source import Source
from quantd._torch.sequential.spill import Spill
from quantd._torch.sequential.survey import Survey
from quantd._torch.sequential.twin import Batch

# Of hidden states that need not outlast the process, this many bytes are spared the disk.
IN_MEMORY_BYTES = 256 << 20
OTHER_IN_MEMORY_BYTES = 32 << 20


class Recording:
    """For one rank's batches. Its files are in `folder`, and start with `prefix`."""

    def __init__(
        self,
        source: Source,
        survey: Survey,
        held_out: Mapping[int, float],
        folder: Path,
        prefix: str,
        durable: bool,
    ) -> None:
        """`held_out` has the `held_out_shares` of its batches, by their numbers among all."""
        self.held_out = held_out
        self.masks = Masks(source.layout.root)
        self._source = source
        self._survey = survey
        self._folder, self._prefix = folder, prefix
        self._durable = durable
        self._modules = survey.modules(source.layout.root)
        self._calls: list[dict[int, Call]] = [{} for _ in self._modules]
        # The hidden states that come from the model's own code, by block and batch,
        self._inputs = Spill(self._path("inputs"), IN_MEMORY_BYTES)
        # and those from the block before. The earlier ones stay until the new are accounted for.
        self._states: Spill | None = None
        self._earlier: Spill | None = None
        # A block reads its states for each step. That many bytes of them may stay on its device.
        self.room = 0
        self._at_hand: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._bytes_at_hand = 0

    def record(
        self, batches: Mapping[int, Arguments], first: int, end_pass: Callable[[], None]
    ) -> None:
        """For the blocks from `first` on. An earlier run has left that one's states."""
        self._folder.mkdir(parents=True, exist_ok=True)  # A rank may have a disk of its own.
        with self._source.running():
            for number, batch in batches.items():
                for block, call in list(enumerate(self._calls_of(batch)))[first:]:
                    if call.hidden is not None:
                        self._inputs[f"{block} {number}"] = call.hidden
                    self._calls[block][number] = call.given(None)
                end_pass()
        if first and self.is_chained(first):
            self._states = Spill.saved_at(self._path(f"states-{first}"))

    def is_chained(self, block: int) -> bool:
        """Whether there is such a block, and it takes the output of the one before in any batch."""
        numbers = self._calls[block] if block < len(self._calls) else ()
        return any(f"{block} {number}" not in self._inputs for number in numbers)

    def call(self, block: int, number: int) -> tuple[Call, torch.Tensor | None]:
        """With its hidden state, unless that is the output of the block before."""
        device, key = self._source.device, f"{block} {number}"
        hidden = self._inputs.get(key, device) if key in self._inputs else None
        return self._calls[block][number].to(device), hidden

    def tokens(self) -> int:
        """At the first block."""
        states = (self._inputs.get(f"0 {number}", CPU) for number in self._calls[0])
        return sum(state.shape[:-1].numel() for state in states)

    def spill(self, name: str, durable: bool = False) -> Spill:
        """For other tensors of this rank. A `durable` one is on disk, if the states are."""
        return Spill(self._path(name), 0 if durable and self._durable else OTHER_IN_MEMORY_BYTES)

    def saved_spill(self, name: str) -> Spill:
        return Spill.saved_at(self._path(name))

    def batches(self, block: int, only_held_out: bool = False) -> Iterator[Batch]:
        numbers = (n for n in self._calls[block] if self.held_out[n] or not only_held_out)
        return (self.batch(block, number) for number in numbers)

    def batch(self, block: int, number: int) -> Batch:
        if (states := self._at_hand.get(number)) is None:
            states = self._read_states(block, number)
            if (size := sum(each.nbytes for each in states)) <= self.room - self._bytes_at_hand:
                self._at_hand[number] = states
                self._bytes_at_hand += size
        call = self._calls[block][number].to(self._source.device)
        return Batch(number, call, *states, self.held_out[number])

    def _read_states(self, block: int, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The float model's and the quantized one's."""
        device, states = self._source.device, self._states
        if states is None or f"{block} {number}" in self._inputs:
            given = self._inputs.get(f"{block} {number}", device)
            return given, given
        quantized = states.get(f"quantized {number}", device)
        has_floats = f"float {number}" in states
        return states.get(f"float {number}", device) if has_floats else quantized, quantized

    def advance(self, block: int, outputs: Iterable[tuple[Any, Any]]) -> None:
        """Keeps a block's outputs as the next one's states. They are computed only if needed."""
        states = None
        if self.is_chained(block + 1):
            allowance = 0 if self._durable else IN_MEMORY_BYTES
            states = Spill(self._path(f"states-{block + 1}"), allowance)
            for number, (floats, quantized) in zip(self._calls[block], outputs, strict=True):
                for key, state in ((f"float {number}", floats), (f"quantized {number}", quantized)):
                    if isinstance(state, torch.Tensor):
                        is_visiting = self._source.device is not None
                        states[key] = state.cpu() if is_visiting else state
            if self._durable:
                states.save()
        self._earlier, self._states = self._states, states
        self._calls[block] = {}
        self._at_hand, self._bytes_at_hand = {}, 0

    def forget_earlier(self) -> None:
        """Once the output has recorded the block as finished."""
        if self._earlier is not None:
            self._earlier.delete()

    def close(self) -> None:
        self._inputs.delete()

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._prefix}-{name}"

    def _calls_of(self, batch: Arguments) -> list[Call]:
        root, survey = self._source.layout.root, self._survey
        calls = (
            Recorder(self.masks, self._modules).run(root, batch, survey.skipped, survey.stops).calls
        )
        after_skipped = calls[len(calls) - len(survey.skipped) + 1 :]
        if any(call.hidden is not None for _, call in after_skipped):
            # For this batch the model changes the states between blocks, as it may for an image.
            calls = Recorder(self.masks, self._modules).run(root, batch, (), survey.stops).calls
        if [module for module, _ in calls] != self._modules:
            raise InvalidInputError(
                "a batch runs other blocks of the model than the first batch does; give batches of "
                "one kind, or use session.calibrate(model, gram=True)"
            )
        return [call for _, call in calls]
