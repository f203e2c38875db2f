"""Quantizing a PyTorch module."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from quantd._errors import InvalidInputError, StateError
from quantd._options import Options
from quantd._report import Fingerprint, Report, fingerprint
from quantd._service import Service, calls_of
from quantd._tensors import LazyTensor, SteadyTensor
from quantd._torch import private
from quantd._torch.checkpoint.comparison import verify_if_asked
from quantd._torch.emulate.emulate import Emulation, refuse_if_emulating
from quantd._torch.model import sharded
from quantd._torch.model.assets import config_of, write_assets
from quantd._torch.model.describe import describe_module
from quantd._torch.model.layout import Layout, Slot, merged_layout


@contextmanager
def checked_layout(model: torch.nn.Module) -> Iterator[Layout]:
    if isinstance(model, torch.nn.Module):
        sharded.reshard(model)
    with merged_layout(model) as layout:
        refuse_if_emulating(layout.root)
        is_quantized = getattr(getattr(layout.root, "config", None), "quantization_config", None)
        for name, slot in layout.slots.items():
            if slot.whole.is_meta:
                raise InvalidInputError(
                    f'tensor "{name}" is on the meta device; load the model without offloading, '
                    "or quantize its checkpoint's folder. quantize_sequentially takes that, or a "
                    "model that accelerate has offloaded, and loads one block at a time"
                )
            if is_quantized and ("weight_scale" in name or _holds_codes(slot.whole)):
                raise InvalidInputError(
                    f'the model is quantized already, as tensor "{name}" shows; quantize its '
                    "folder, or load it with dequantize=True in its quantization_config"
                )
        yield layout


def _holds_codes(tensor: torch.Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return tensor.ndim > 1 and not is_float and tensor.dtype not in (torch.int64, torch.bool)


def quantize_module(service: Service, model: torch.nn.Module, options: Options) -> Report:
    """Collective if the model is sharded: every rank calls it, and rank 0 writes."""
    with checked_layout(model) as layout:
        if not sharded.is_sharded(layout):
            return _quantize(service, options, layout, read_slot)
        if options.verify:
            raise InvalidInputError(
                "a sharded model cannot be verified; save it, and run `python -m quantd verify`"
            )
        if options.concurrency is None:
            options = replace(options, concurrency=1)  # Each unit in flight is gathered whole.
        return sharded.collectively(layout, partial(_quantize, service, options, layout))


def emulate_run(
    service: Service,
    options: Options,
    expected: Fingerprint | None,
    model: torch.nn.Module,
    expert_inputs: bool,
) -> Emulation:
    """Repeats a run into memory, and has the model emulate the result.

    Repeating it spares every report from keeping a copy of the quantized model.
    """
    kind = options.resolved_format()
    again = replace(options, output=None, format=kind, dry_run=False, verify=False, quiet=True)
    with ExitStack() as undo:
        layout = undo.enter_context(merged_layout(model))
        report = quantize_module(service, model, again)
        artifact = report.artifact
        if artifact is None:
            raise InvalidInputError("a sharded model cannot be emulated; load it in one process")
        if expected not in (None, fingerprint(report)):
            raise StateError(
                "the model or its statistics have changed since this report; quantize it again"
            )
        floats = service.dequantize(artifact, progress=options.progress, timeout=options.timeout)
        return Emulation(layout, artifact, floats, expert_inputs, undo)


def read_slot(slot: Slot) -> torch.Tensor:
    return slot.of(slot.whole.detach())


def tensors_of(
    options: Options, layout: Layout, read: Callable[[Slot], torch.Tensor] = read_slot
) -> dict[str, LazyTensor]:
    if options.is_for_runtimes():
        slots = {name: slot for name, slot in layout.slots.items() if name not in layout.beside}
    else:
        slots = layout.with_whole_stacks(layout.stacks)
    return {
        name: SteadyTensor(slot.whole.dtype, _shape_of(slot), partial(read, slot))
        for name, slot in slots.items()
    }


@contextmanager
def prepared(options: Options, layout: Layout) -> Iterator[Options]:
    """The options, with what a module knows and its tensors do not."""
    tied = [name for name in layout.layers if f"{name}.weight" not in layout.slots]
    options = replace(options, tied_layers=tied)
    if options.is_for_runtimes() and private.is_instance(layout.root, private.PRETRAINED_MODEL):
        _refuse_if_it_rounds(layout.root.config)
        shapes = {name: tuple(each.shape) for name, each in tensors_of(options, layout).items()}
        architecture = describe_module(layout.root, config_of(layout.root), shapes)
        options = replace(options, architecture=architecture)
    if options.output is None or options.assets is not None or not options.is_for_runtimes():
        yield options
        return
    with tempfile.TemporaryDirectory(prefix="quantd-assets-") as folder:
        notes = write_assets(layout, Path(folder))
        yield replace(options, assets=folder, notes=notes)


def _refuse_if_it_rounds(config: Any) -> None:
    """Some methods keep floats, and round them in each pass. The output would lose that."""
    settings = getattr(config, "quantization_config", None) or {}
    method = (settings if isinstance(settings, dict) else vars(settings)).get("quant_method")
    if settings and method not in ("fp8", "mxfp4", "compressed-tensors"):
        raise InvalidInputError(
            f"the model is quantized already, by {getattr(method, 'value', method)}; start from "
            "the original"
        )


def needs_of(model: torch.nn.Module, options: Options) -> tuple[bool, list[str]]:
    """Whether the recipe needs any calibration, and the layers that need a Gram matrix."""
    layout = Layout(model)
    tensors = {
        name: LazyTensor(slot.whole.dtype, _shape_of(slot), partial(read_slot, slot))
        for name, slot in layout.slots.items()
    }
    # The raw format leaves out no layer that another would take.
    calls = calls_of(tensors, Options(options.recipe, ignore=options.ignore))
    fitted = {each["layer"] for call in calls if call.needs_gram for each in call.consumers}
    matrices = (name for name, layer in layout.layers.items() if layer.kind != "convolution")
    return any(call.needs_calibration for call in calls), [n for n in matrices if n in fitted]


def with_units(service: Service, options: Options, layout: Layout) -> Options:
    """With the units of the options or the session, and their layers' input axes."""
    return with_input_axes(options, layout, service.units(options), service.session is not None)


def with_input_axes(
    options: Options, layout: Layout, given: Sequence[dict[str, Any]], is_calibrated: bool
) -> Options:
    """With units that say which weights have their inputs first. Shapes alone cannot tell."""
    transposed = {
        name
        for name, layer in layout.layers.items()
        if layer.input_axis == 0
        and f"{name}.weight" in layout.slots
        # Without a session, a convolution is quantized along its first axis, as in a folder.
        and (layer.kind == "transposed" or is_calibrated)
    }
    if not transposed:
        return options

    def declared(consumer: dict[str, Any]) -> dict[str, Any]:
        if consumer.get("layer") not in transposed or "inputAxis" in consumer:
            return consumer
        return {"input_axis": 0, **consumer}

    units = [{**unit, "consumers": [*map(declared, unit.get("consumers", ()))]} for unit in given]
    placed = {consumer.get("layer") for unit in units for consumer in unit["consumers"]}
    alone = [{"consumers": [{"layer": n, "input_axis": 0}]} for n in sorted(transposed - placed)]
    return replace(options, units=units + alone)


def _quantize(
    service: Service, options: Options, layout: Layout, read: Callable[[Slot], torch.Tensor]
) -> Report:
    with prepared(with_units(service, options, layout), layout) as ready:
        report = service.quantize(tensors_of(options, layout, read), ready)
    verify_if_asked(report, options, layout.root)
    return report


def _shape_of(slot: Slot) -> tuple[int, ...]:
    # Indexing a DTensor would communicate.
    return tuple(slot.of(torch.empty(slot.whole.shape, device="meta")).shape)
