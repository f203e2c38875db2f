"""What a run holds itself, beside what the server needs for its calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from quantd._torch.model.batches import Arguments
from quantd._torch.model.devices import release_idle_memory
from quantd._torch.model.layout import Layout
from quantd._torch.sequential.held_out import held_out_shares
from quantd._torch.sequential.plan import Plan
from quantd._torch.sequential.recording import IN_MEMORY_BYTES, OTHER_IN_MEMORY_BYTES
from quantd._torch.sequential.source import Source
from quantd._torch.sequential.steps import consumers_of, steps_of
from quantd._torch.sequential.survey import elements_of
from quantd._torch.sequential.sweep import sampled_batches
from quantd._torch.units.unit_names import Unit

# A fixed size, so that a result does not depend on the memory that happens to be free.
_MOST_TRAINED_ON_CPU = 1 << 30


@dataclass(frozen=True)
class Needs:
    """In bytes, beyond what the process held before."""

    host: int
    device: int  # Where the blocks run, if that is not the host.
    disk: int  # For the hidden states of all ranks.

    def added_to(self, forecast: dict[str, Any]) -> dict[str, Any]:
        """The fields of `quantd.v1.Forecast`."""
        own = {
            "memory_bytes": self.host,
            "device_memory_bytes": self.device,
            "disk_bytes": self.disk,
        }
        return forecast | {name: str(int(forecast[name]) + size) for name, size in own.items()}


def needs_of(source: Source, plan: Plan, batches: Sequence[Arguments], corrects: bool) -> Needs:
    layout, survey = source.layout, plan.survey
    sizes = layer_bytes(layout)
    states = [int(survey.state_bytes * elements_of(batch)) for batch in batches]
    # In a batch, at most, since an element has 2 bytes or more.
    tokens = max(states) // (2 * survey.state_width)
    element_bytes = next(layout.root.parameters()).element_size()
    all_tokens = sum(states) // (element_bytes * survey.state_width)
    count = len(batches) if plan.needs_gradients else 0
    sampled = sampled_batches(count, all_tokens, survey.state_width)
    working = largest_block = 0
    for names, units in zip(survey.layers, plan.units[1:], strict=True):
        part = layout.part(layout.root, set(names))
        steps = (_step_bytes(part, s, tokens, corrects) for s in steps_of(part, survey, units))
        block = sum(sizes[name] for name in names)
        gradients = _gradient_bytes(part, consumers_of(units), tokens) if sampled else 0
        # The float block, its twin, and a step's weights as they come back.
        working = max(working, 3 * block + max(steps, default=0) + gradients)
        largest_block = max(largest_block, block)
    working = max(working, _step_bytes(layout, plan.units[0], tokens, corrects=False))
    # The first block's inputs, and the states before and after a block.
    streams = 2 if plan.follows_floats(corrects) else 1
    disk = sum(states) * (1 + 2 * streams) if len(survey.blocks) > 1 else 0
    if plan.needs_gradients:  # Every block's outputs, and their gradients in BF16.
        held_out = held_out_shares(batches)
        swept = len(survey.blocks) * sum(
            x for n, x in enumerate(states) if n in sampled or held_out[n]
        )
        disk += max(0, swept - OTHER_IN_MEMORY_BYTES) + swept * 2 // element_bytes
        working = max(
            working, 4 * tokens * _most_outputs(layout)
        )  # The logits, and their gradient.
    host = min(sum(states), IN_MEMORY_BYTES)
    if source.is_in_memory:  # The report keeps the result.
        host += int(plan.report["totals"]["bytes_after"])
    else:
        host += sum(sizes.values()) - sum(sizes[name] for names in survey.layers for name in names)
    if plan.trains_scales:
        working = max(working, _training_bytes(source, plan, batches))
        disk += int(plan.report["totals"]["bytes_after"])
    if _device_of(source).type == "cpu":
        return Needs(host + working, 0, disk)
    returned = sum(sizes.values()) if plan.trains_scales else 2 * largest_block
    return Needs(host + returned + _gram_bytes(layout, plan), working, disk)


def why_scales_stay(source: Source, plan: Plan, batches: Sequence[Arguments]) -> str:
    """Why they cannot be trained, which takes the whole model at once. Empty if they can."""
    device = _device_of(source)
    if device.type != "cuda":
        size = sum(layer_bytes(source.layout).values())
        too_large = f"on the CPU that is for models of up to 1 GiB, and this has {size / 2**30:.1f}"
        return too_large if size > _MOST_TRAINED_ON_CPU else ""
    release_idle_memory()
    needed = _training_bytes(source, plan, batches)
    free = sum(torch.cuda.mem_get_info(x)[0] for x in _devices_of(source) if x.type == "cuda")
    too_large = f"that needs {needed / 2**30:.1f} GiB on the GPU, which has {free / 2**30:.1f} free"
    return too_large if needed > free * 0.8 else ""


def _training_bytes(source: Source, plan: Plan, batches: Sequence[Arguments]) -> int:
    layout, survey = source.layout, plan.survey
    sizes = layer_bytes(layout)
    state = int(survey.state_bytes * max(map(elements_of, batches)))
    element_bytes: int = next(layout.root.parameters()).element_size()
    tokens = state // (element_bytes * survey.state_width)
    # The quantized copy, its values as the server returns them, and any copy of the float model.
    copies = 1.0 + (_device_of(source).type == "cpu") + (source.device is not None)
    blocks = (_shapes(layout, set(names)) for names in survey.layers)
    # A block's weights in F32 with their gradients, and its activations.
    block = max(
        (sum(12 * k * n + 8 * tokens * (k + n) for k, n, _ in x) for x in blocks), default=0
    )
    logits = 4 * element_bytes * tokens * _most_outputs(layout)
    # Adam keeps about 18 bytes for a scale, and groups have at least 32 weights as a rule.
    copies += 18 / 32 / element_bytes
    return int(copies * sum(sizes.values()) + len(survey.blocks) * state + block + logits)


def spare_gpu_bytes(source: Source, plan: Plan) -> int:
    """What is free where the blocks run, beyond twice the forecast. 0 unless that is one GPU."""
    device = _device_of(source)
    if device.type != "cuda" or len(_devices_of(source)) > 1:
        return 0
    release_idle_memory()
    needed = int(plan.report["forecast"]["device_memory_bytes"])
    return max(0, int(torch.cuda.mem_get_info(device)[0]) - 2 * needed)


def _devices_of(source: Source) -> set[torch.device]:
    return {source.device or each.device for each in source.layout.root.parameters()}


def _device_of(source: Source) -> torch.device:
    return source.device or next(source.layout.root.parameters()).device


def layer_bytes(layout: Layout) -> dict[str, int]:
    sizes = {slot.layer: 0 for slot in layout.slots.values()}
    for slot in layout.slots.values():
        sizes[slot.layer] += slot.of(slot.whole).nbytes
    return sizes


def _shapes(layout: Layout, names: set[str]) -> list[tuple[int, int, bool]]:
    """Each matrix's inputs and outputs, and whether it is an expert."""
    layers = (layout.layers[name] for name in names & layout.layers.keys())
    shapes = ((x, x.weight.of(x.weight.whole).shape) for x in layers if x.kind != "convolution")
    return [(s[x.input_axis], s[1 - x.input_axis], x.kind == "expert") for x, s in shapes]


def _most_outputs(layout: Layout) -> int:
    return max((n for _, n, _ in _shapes(layout, set(layout.layers))), default=0)


def _triangles(layout: Layout, units: Sequence[Unit]) -> int:
    """A unit's layers share one Gram matrix, except that each expert has its own."""
    total = 0
    for unit in units:
        shapes = _shapes(layout, consumers_of([unit]))
        total += max((2 * inputs**2 for inputs, _, _ in shapes), default=0)
        total += sum(2 * inputs**2 for inputs, _, is_expert in shapes[1:] if is_expert)
    return total


def _gram_bytes(layout: Layout, plan: Plan) -> int:
    return max(_triangles(layout, units) for units in plan.units)


def _gradient_bytes(layout: Layout, names: set[str], tokens: int) -> int:
    """A block's Gram matrices of gradients, one's copy and factor, and what a pass back keeps."""
    dense = [(k, n) for k, n, is_expert in _shapes(layout, names) if not is_expert]
    factoring = max((8 * n * n for _, n in dense), default=0)
    return sum(2 * n * n + 4 * tokens * (k + n) for k, n in dense) + factoring


def _step_bytes(layout: Layout, step: Sequence[Unit], tokens: int, corrects: bool) -> int:
    dense = [(k, n) for k, n, is_expert in _shapes(layout, consumers_of(step)) if not is_expert]
    # A pass has a few copies of the inputs and outputs, some of them in F32.
    size = _triangles(layout, step) + 12 * tokens * sum(k + n for k, n in dense)
    if corrects and dense:  # The cross products, and for one layer a square, its factor and solves.
        size += sum(6 * k * n for k, n in dense) + max(8 * k * k + 8 * k * n for k, n in dense)
    return size
