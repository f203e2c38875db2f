"""The options of a run, as plain data, and the form in which they cross to C++."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from quantd import _native
from quantd._errors import InvalidInputError
from quantd._files import PathLike
from quantd._progress import Progress

Units = Sequence[Mapping[str, Any]] | PathLike
Recipe = PathLike | Mapping[str, Any]  # A preset, a JSON file, or what that would hold.


def _json_float(value: float) -> str:
    """As text, which is how protobuf's JSON can hold NaN and infinity too."""
    return json.dumps(float(value))


_AS_THEY_ARE = (
    "format",
    "description",
    "architecture",
    "dry_run",
    "allow_partial",
    "assume_ranges",
)
_CONVERTED: dict[str, Callable[[Any], Any]] = {
    "output": os.fspath,
    "assets": os.fspath,
    "imatrix": os.fspath,
    "sample": os.fspath,
    "engine": str,
    "group_size": operator.index,
    "concurrency": operator.index,
    "min_sqnr": _json_float,
    "target_bits": _json_float,
    "writer_wait": _json_float,
}


def unit_list(units: Units) -> list[dict[str, Any]]:
    if isinstance(units, str | os.PathLike):
        return [json.loads(text) for text in _native.load_units(os.fspath(units))]
    if isinstance(units, Mapping):
        raise InvalidInputError('the units are a dict; give the list under its "units", or a file')
    return [dict(unit) for unit in units]


class QuantizeOptions(TypedDict, total=False):
    """The keywords of `quantize`. See `Options` for their meanings and defaults."""

    format: Literal["raw", "compressed-tensors", "gguf", "nnue"] | None
    group_size: int | None
    ignore: str | Sequence[str]
    units: Units | None
    assets: PathLike | None
    imatrix: PathLike | None
    engine: str | None
    description: str | None
    sample: PathLike | None
    min_sqnr: float | None
    target_bits: float | None
    dry_run: bool
    verify: bool
    writer_wait: float
    allow_partial: bool
    progress: bool | Progress | None
    timeout: float | None
    concurrency: int | None


@dataclass(frozen=True)
class Options:
    """All that describes one quantization, except its model and the service that runs it."""

    recipe: Recipe
    output: PathLike | None = None  # None keeps the result in the report.
    format: str | None = None  # By default, as the output's name says.
    group_size: int | None = None
    ignore: str | Sequence[str] = ()  # Patterns for the layers or modules to leave in float.
    units: Units | None = None  # Default: the session's.
    assets: PathLike | None = None  # The folder with config.json and the tokenizer's files.
    imatrix: PathLike | None = None  # An importance matrix of llama.cpp, to weigh errors by.
    engine: str | None = None  # For a net: the Stockfish release, such as "15.1".
    description: str | None = None  # For a net's header.
    sample: PathLike | None = None  # For a net: inputs of its dense layers, to round them by.
    min_sqnr: float | None = None  # In dB. If a layer is below it, nothing is written.
    target_bits: float | None = None  # Choose each unit's format, for this many bits a weight.
    dry_run: bool = False
    verify: bool = False  # Load the output in transformers, and compare it with the float model.
    writer_wait: float = 30  # For the next unfinished writer, in seconds.
    allow_partial: bool = False
    progress: bool | Progress | None = None
    timeout: float | None = None
    concurrency: int | None = None  # Units in flight: by default 4, or 1 for a sharded model.
    # The rest are set by quantd, and are not the caller's to give.
    tied_layers: Sequence[str] = ()  # Layers whose weight is stored under another's name.
    source_files: Sequence[str] = ()  # Those that a dict's tensors are read from.
    architecture: str = ""  # As JSON, what the loader will do with the tensors.
    notes: Sequence[str] = ()  # Warnings to add to the report's.
    quiet: bool = False  # Whether to keep the warnings in the report alone.
    assume_ranges: bool = False  # In a dry run: plan as if every input had been observed.

    def __post_init__(self) -> None:
        if self.verify and (self.output is None or self.dry_run or not self.is_for_runtimes()):
            raise InvalidInputError(
                "verify loads a compressed-tensors folder; name one as the output of a run that "
                "is not dry, or leave verify out"
            )

    @classmethod
    def of(cls, recipe: Recipe, output: PathLike | None, keywords: QuantizeOptions) -> Options:
        """From a caller's arguments."""
        names = QuantizeOptions.__annotations__
        if unknown := sorted(keywords.keys() - names.keys()):
            raise TypeError(f"there is no option {unknown[0]!r}; choose from {', '.join(names)}")
        return cls(recipe, output, **keywords)

    def loaded_recipe(self) -> dict[str, Any]:
        return dict(json.loads(_native.recipe_of(self.to_native())))

    def resolved_format(self) -> str:
        """The format, with the default filled in."""
        return _native.format_of(os.fspath(self.output or ""), self.format or "")

    def is_for_runtimes(self) -> bool:
        return self.resolved_format() == "compressed-tensors"

    def to_native(self) -> str:
        """As the JSON of a `quantd.v1.RunOptions`, which has most fields under the same names."""
        message: dict[str, Any] = {name: getattr(self, name) for name in _AS_THEY_ARE}
        if isinstance(self.recipe, Mapping):
            message["recipe_json"] = json.dumps(self.recipe)
        else:
            message["recipe_name"] = os.fspath(self.recipe)
        if self.units is not None:
            message["units_json"] = json.dumps({"units": unit_list(self.units)})
        message["ignore"] = [self.ignore] if isinstance(self.ignore, str) else list(self.ignore)
        message["tied_layers"] = list(self.tied_layers)
        for name, convert in _CONVERTED.items():
            if (value := getattr(self, name)) is not None:
                message[name] = convert(value)
        return json.dumps(message)
