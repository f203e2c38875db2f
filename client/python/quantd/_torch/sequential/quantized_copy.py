"""A copy of a part of the model, which comes to compute as its quantized layers do."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

import torch

from quantd._report import Artifact
from quantd._tensors import Tensor
from quantd._torch.emulate.emulate import quantize_inputs
from quantd._torch.model.devices import Values, copies_of
from quantd._torch.model.layout import Layout


def copy_of(
    layout: Layout, device: torch.device | None = None, values: Values = torch.detach
) -> Layout:
    """Of its root, as `copies_of` makes it."""
    copies = copies_of(layout.root, device, values)
    slots = (*layout.slots.values(), *layout.stacks.values())
    slots += tuple(layer.weight for layer in layout.layers.values())
    copy = layout.part(layout.root, {x.layer for x in slots if id(x.module) in copies}, copies)
    # A wrapper such as torch.compile's is not copied, and would run the original.
    if vars(copy.root).get("forward", False) is vars(layout.root).get("forward"):
        del copy.root.forward
    return copy


class QuantizedCopy:
    """It shares each weight with the original until that weight is quantized."""

    def __init__(self, original: Layout) -> None:
        self.layout = copy_of(original)
        self._owned: set[int] = set()  # The ids of the tensors that have memory of their own.
        self._undo = ExitStack()

    def apply(self, artifact: Artifact, dequantized: Mapping[str, Tensor]) -> None:
        """Makes it emulate these quantized layers, as well as those before."""
        for name, slot in self.layout.with_whole_stacks(dequantized).items():
            if name not in dequantized:
                continue
            if id(slot.whole) not in self._owned:
                self._owned.add(id(slot.whole))
                slot.whole.data = slot.whole.data.clone()
            slot.of(slot.whole.data).copy_(dequantized[name].torch())
        quantize_inputs(self.layout, artifact, self._undo)

    def close(self) -> None:
        """The copy and its quantizers refer to each other, which would keep it on the device."""
        self._undo.close()
