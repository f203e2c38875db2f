"""Finds the attention mask that is in force, by the names that transformers gives arguments."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from quantd._torch.model.devices import is_or_was


class Padding:
    """A [sequences, tokens] mask with at least one padded token."""

    def __init__(self, keep: torch.Tensor, index: torch.Tensor) -> None:
        self.keep = keep
        self._indices = {index.device: index}

    @staticmethod
    def of(mask: torch.Tensor) -> Padding | None:
        keep = mask != 0
        # This waits for the device, but once for all layers.
        index = keep.reshape(-1).nonzero().squeeze(1)
        return None if len(index) == keep.numel() else Padding(keep, index)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape, channels last, has its rows in the mask's order."""
        if len(shape) == 2:
            return bool(shape[0] == self.keep.numel())
        return len(shape) > 2 and tuple(shape[:2]) == tuple(self.keep.shape)

    def is_pooled(self, shape: Sequence[int]) -> bool:
        """Whether it has one row for each sequence, as a classifier's input has."""
        return tuple(shape[:-1]) in ((len(self.keep),), (len(self.keep), 1))

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """Where each stretch of real tokens starts among all the tokens, and its length."""
        flags = torch.nn.functional.pad(self.keep.reshape(-1).to(torch.int8), (1, 1))
        edges = flags.diff().nonzero().view(-1, 2).tolist()
        return [(start, end - start) for start, end in edges]

    def remove(self, batch: torch.Tensor) -> torch.Tensor:
        """A copy of the real tokens of a batch that fits."""
        if batch.device not in self._indices:
            self._indices[batch.device] = next(iter(self._indices.values())).to(batch.device)
        tokens = batch if batch.ndim == 2 else batch.flatten(0, 1)
        return tokens.index_select(0, self._indices[batch.device])


def rows_of(batch: torch.Tensor, padding: Padding | None = None) -> torch.Tensor:
    """A batch, channels last, as a matrix. With `padding`, it is a copy without that."""
    if padding is not None:
        batch = padding.remove(batch)
    if batch.ndim == 2:
        return batch
    return batch[None] if batch.ndim == 1 else batch.flatten(0, -2)


def unpadded_rows(batch: torch.Tensor, padding: Padding | None) -> torch.Tensor:
    """As `rows_of`, for a batch that may not fit the padding, and then keeps all its rows."""
    return rows_of(batch, padding if padding is not None and padding.fits(batch.shape) else None)


@dataclass(frozen=True)
class Scope:
    module: torch.nn.Module
    mask: Any
    padding: Padding | None
    # What cross-attention reads is padded as the encoder's input was.
    encoded: torch.Tensor | None
    encoded_padding: Padding | None


def _is_mask(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.ndim == 2


class Masks:
    """Follows calls of the model, and of the models inside it, such as an encoder and a decoder."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.modules: dict[torch.nn.Module, list[str]] = {}  # With their arguments' names.
        self._scopes: list[Scope] = []
        for module in root.modules():
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            takes_tokens = "input_ids" in names or "inputs_embeds" in names
            if module is root or (takes_tokens and "attention_mask" in names):
                self.modules[module] = names

    @property
    def idle(self) -> bool:
        return not self._scopes

    def enter(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        names = self.modules[module]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        # Outside its two halves, an encoder-decoder works on the decoder's tokens.
        prefix = "decoder_" if "decoder_attention_mask" in names else ""
        mask = given.get(prefix + "attention_mask")
        outer = self._scopes[-1] if self._scopes else None
        padding = None
        if outer is not None and mask is not None and (mask is outer.mask or not _is_mask(mask)):
            padding = outer.padding
        elif isinstance(mask, torch.Tensor) and _is_mask(mask):
            tokens = given.get(prefix + "input_ids")
            tokens = given.get(prefix + "inputs_embeds") if tokens is None else tokens
            # With a cache, the mask also covers the tokens of earlier calls.
            start = -tokens.shape[1] if tokens is not None and tokens.ndim > 1 else 0
            padding = Padding.of(mask[:, start:])
        elif mask is not None:
            warnings.warn(
                "attention_mask is not a [sequences, tokens] tensor, so any padding is observed "
                "too; pass a mask of that shape, or batches without padding",
                stacklevel=2,
            )
        encoded, encoded_mask = map(given.get, ("encoder_hidden_states", "encoder_attention_mask"))
        encoded_padding = Padding.of(encoded_mask) if _is_mask(encoded_mask) else None
        self._scopes.append(Scope(module, mask, padding, encoded, encoded_padding))

    def leave(self, module: torch.nn.Module) -> None:
        while any(scope.module is module for scope in self._scopes):
            self._scopes.pop()

    @property
    def scope(self) -> Scope:
        """Of the innermost call."""
        return self._scopes[-1]

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Puts an earlier call's masks in force again."""
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.pop()

    def padding(self, batch: torch.Tensor) -> Padding | None:
        if not self._scopes:
            return None
        scope = self._scopes[-1]
        is_encoded = scope.encoded is not None and is_or_was(batch, scope.encoded)
        return scope.encoded_padding if is_encoded else scope.padding
