"""SmoothQuant (Xiao et al., 2022, arXiv:2211.10438) on a float graph.

Each channel of an activation is divided by a factor, and the weights that read it are multiplied
by it. So outlying channels no longer set the one scale that all of them share.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from quantd._errors import NotFoundError, StateError
from quantd._sessions import BaseSession
from quantd.onnx._edit import Editor
from quantd.onnx._folding import find_folds
from quantd.onnx._graph import Graph
from quantd.onnx._job import Job
from quantd.onnx._layers import Layer, Weight, channels_of, reads_last_axis
from quantd.onnx._scales import Floats

_WORTH_SMOOTHING = 0.8  # Of the noise without it, so 1 dB.
_MOST_FACTOR = 256  # Keeps channels that were quiet in calibration, and F16 weights, within range.
_MOST_CODE = 127


@dataclass(frozen=True)
class Smoothed:
    tensor: str  # As the layers now read it.
    amax: float
    noise: float  # Expected in one element, with the factors undone.
    max_error: float
    alpha: float | None
    folded_into: str  # Empty if a Mul was added.

    def figures(self, plain: dict[str, Any]) -> dict[str, Any]:
        """Its report, from that of the activation as it was."""
        noise = self.noise * plain["elements"]
        figures: dict[str, Any] = plain | {
            "name": self.tensor,
            "noise": noise,
            "max_error": self.max_error,
            "clipped_share": 0,
            "fallbacks": [],
            "qdq": plain["qdq"] | {"amax": self.amax, "observed_amax": self.amax},
            "smoothing": {"alpha": self.alpha, "folded_into": self.folded_into},
        }
        return figures | {"sqnr_db": 10 * math.log10(plain["signal"] / noise) if noise else None}


@dataclass(frozen=True)
class _Unit:
    """An activation, and the weights that read it."""

    magnitudes: Floats
    mean_squares: Floats
    weights: list[Floats]  # Their magnitudes, as [outputs, inputs].

    def _least_noise_factors(self) -> Floats:
        """Each channel fills the range, unless its weights would then be rounded too coarsely.

        With a factor s, a channel's input adds s^2 |its weights|^2 to the output's noise, and its
        weights add (its mean square) / s^2 times the sum of the rows' squared ranges. Their sum is
        least where the two are equal.
        """
        norms = sum(np.einsum("oi,oi->i", w, w, dtype=np.float64) for w in self.weights)
        ranges = sum(
            np.square((w * self.magnitudes).max(1), dtype=np.float64).sum() for w in self.weights
        )
        balanced = (ranges * self.mean_squares / norms) ** 0.25
        return np.asarray(np.maximum(self.magnitudes, balanced), np.float32)

    def factors(self, alpha: float | None) -> Floats:
        of_weights = np.max([weight.max(0) for weight in self.weights], 0)
        with np.errstate(all="ignore"):
            if alpha is None:
                wanted = self._least_noise_factors()
            else:
                wanted = self.magnitudes**alpha / of_weights ** (1 - alpha)
        is_live = (self.magnitudes > 0) & (of_weights > 0) & np.isfinite(wanted)
        factors = np.ones_like(self.magnitudes)
        if is_live.any():
            live = wanted[is_live] / np.median(wanted[is_live])
            factors[is_live] = np.clip(live, 1 / _MOST_FACTOR, _MOST_FACTOR)
            # A channel that no weight reads must not set the range.
            most = (self.magnitudes / factors)[is_live].max()
            factors[~is_live] = np.clip(self.magnitudes[~is_live] / most, 1, _MOST_FACTOR)
        return factors

    def amax(self, factors: Floats) -> float:
        return float((self.magnitudes / factors).max())

    def input_noise(self, factors: Floats) -> Floats:
        steps = self.amax(factors) / _MOST_CODE * factors
        return np.minimum(steps**2 / 12, self.mean_squares).astype(np.float32)

    def output_noise(self, factors: Floats, input_noise: Floats) -> float:
        """For one row of the input, were all rounding errors independent."""
        energy = float((self.mean_squares / factors**2).sum())
        total = 0.0
        for weight in self.weights:
            steps = (weight * factors).max(1) / _MOST_CODE
            total += float(np.einsum("oi,oi->i", weight, weight) @ input_noise)
            total += float(np.square(steps).sum()) / 12 * energy
        return total

    def gains(self, factors: Floats, plain: dict[str, Any]) -> bool:
        """Against the activation as it is, of which `plain` is the report."""
        ones = np.ones_like(factors)
        as_it_is = self.output_noise(ones, ones * (plain["noise"] / max(plain["elements"], 1)))
        return self.output_noise(factors, self.input_noise(factors)) < _WORTH_SMOOTHING * as_it_is


def _axes(weight: Weight) -> tuple[int, int]:
    """The initializer's, of output and input channels."""
    assert weight.axes is not None
    return weight.order[weight.axes[0]], weight.order[weight.axes[1]]


def _readers(job: Job) -> dict[str, list[tuple[Layer, Weight]]]:
    found = defaultdict(list)
    for layer in job.layers:
        if layer.weight is None or not reads_last_axis(layer):
            continue
        if job.graph.is_private(layer.node, layer.weight.index, is_weight=True):
            found[layer.node.input[0]].append((layer, layer.weight))
        else:
            job.notes.add("not smoothed, since other nodes read it too", layer.weight.tensor.name)
    return found


def _unit(
    job: Job, session: BaseSession, name: str, weights: Iterable[Weight], headroom: bool
) -> _Unit:
    try:
        seen = session.statistics(channels_of(name))
    except NotFoundError:
        raise StateError(
            f'the session has no ranges for the channels of "{name}"; calibrate again in a new one'
        ) from None
    assert seen.sum_squares is not None
    magnitudes = np.maximum(-seen.min, seen.max)
    # Were each channel to fill the range just as it was seen, other data would be clipped, most of
    # all where it was quiet. Outliers get next to no more.
    return _Unit(
        np.hypot(magnitudes, np.median(magnitudes)) if headroom else magnitudes,
        (seen.sum_squares / seen.rows).astype(np.float32),
        [np.abs(job.model.array(w.tensor).transpose(_axes(w)), dtype=np.float32) for w in weights],
    )


def _divide(editor: Editor, name: str, kind: int, factors: Floats) -> str:
    values = (1 / factors).astype(helper.tensor_dtype_to_np_dtype(kind))
    return editor.node(
        "Mul", [name, editor.constant(name, "smoothing", kind, values)], f"{name}_smoothed"
    )


def _is_only_read_by(graph: Graph, name: str, layers: list[Layer]) -> bool:
    own = {layer.node.output[0] for layer in layers}
    others = (node for node in graph.consumers[name] if node.output[0] not in own)
    is_first_only = all(name not in layer.node.input[1:] for layer in layers)
    return name not in graph.outputs and is_first_only and all(n.op_type == "Shape" for n in others)


def smooth_inputs(job: Job, session: BaseSession, alpha: float | None) -> dict[str, Smoothed]:
    """Gives the job a smoothed model. The result is by the activations' earlier names.

    With no `alpha`, each gets the factors with the least estimated noise, or is left as it is.
    """
    editor, done = Editor(job.model, job.graph), {}
    for name, readers in _readers(job).items():
        unit = _unit(job, session, name, (weight for _, weight in readers), headroom=alpha is None)
        factors, layers = unit.factors(alpha), [layer for layer, _ in readers]
        if layers[0].type == TensorProto.FLOAT16:  # Powers of two, which round nothing.
            factors = np.exp2(np.rint(np.log2(factors)))
        if not unit.magnitudes.any() or (
            alpha is None and not unit.gains(factors, job.figures[name])
        ):
            continue
        for _, weight in readers:
            editor.model.rescale(weight.tensor, _axes(weight)[1], factors)
        is_free = _is_only_read_by(job.graph, name, layers)
        folds = find_folds(job.graph, name, factors.size) if is_free else []
        for fold in folds:
            editor.model.rescale(fold.tensor, fold.axis, factors**-fold.power)
        tensor = name
        for layer in [] if folds else layers:
            divide = partial(_divide, editor, name, layer.type, factors)
            tensor = editor.replace(layer.node, 0, name, divide)
        into = ", ".join(fold.tensor.name for fold in folds)
        noise = float(unit.input_noise(factors).mean())
        amax = unit.amax(factors)
        half_step = amax / _MOST_CODE / 2 * float(factors.max())
        done[name] = Smoothed(tensor, amax, noise, half_step, alpha, into)
    job.continue_with(editor.finish(job.notes))
    return done
