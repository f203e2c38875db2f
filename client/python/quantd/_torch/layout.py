"""Where each tensor of a model's checkpoint lives in the model.

Sessions and artifacts use the checkpoint's names. A model's own may differ, through wrappers
(torch.compile, DDP, FSDP, activation checkpointing) and through what transformers does on loading.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True, eq=False)
class Slot:
    """A checkpoint's tensor: all of a parameter or buffer, or one expert's share of it."""

    name: str  # In the checkpoint: "model.layers.0.mlp.experts.3.up_proj.weight".
    module: torch.nn.Module
    attribute: str
    expert: int | None = None  # An index into the first axis.
    rows: slice | None = None  # Then a range of the next.

    @property
    def whole(self) -> torch.Tensor:
        """The parameter or buffer as it is now. It may be a DTensor."""
        tensor: torch.Tensor = getattr(self.module, self.attribute)
        return tensor

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """This slot's view of a plain tensor that is shaped like `whole`."""
        part = whole if self.expert is None else whole[self.expert]
        return part if self.rows is None else part[self.rows]


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight that inputs are multiplied by."""

    name: str  # The weight's name without ".weight".
    weight: Slot
    # "transposed" is stored [in, out], as GPT-2's Conv1D is. The first three are modules whose
    # first argument is the input; an "expert" is a part of a bare 3-D parameter.
    kind: Literal["linear", "transposed", "convolution", "expert"]


class Layout:
    """Reads no values and communicates with no other rank."""

    root: torch.nn.Module  # The model without its outer wrappers.
    slots: dict[str, Slot]  # What save_pretrained would write: a tied tensor once.
    layers: dict[str, Layer]  # Also those whose weight is tied to another's, as a head may be.

    def __init__(self, model: torch.nn.Module) -> None:
        raise NotImplementedError
