"""The fewest nodes to leave in float, for the model's output to reach an SQNR."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence

from quantd._errors import StateError


def fewest_in_float(
    nodes: Sequence[str], sqnr_with: Callable[[frozenset[str]], float], least: float
) -> frozenset[str]:
    """`sqnr_with` measures the model with those nodes in float.

    Nodes are ranked by what each costs alone, since their noise roughly adds up. The shortest head
    of that list that reaches `least` is then thinned, so that none of what is left can be spared.
    """
    measure = functools.cache(sqnr_with)
    if measure(frozenset()) >= least:
        return frozenset()
    alone = {node: measure(frozenset(nodes) - {node}) for node in nodes}
    ranked = sorted(nodes, key=alone.__getitem__)
    if alone[ranked[-1]] < least:
        raise StateError(
            f"min_output_sqnr is {least:g} dB, but with even one node quantized the output has "
            f"{alone[ranked[-1]]:.1f} dB; ask for less, or for more bits"
        )
    count = bisect.bisect_left(
        range(len(ranked) - 1), True, key=lambda n: measure(frozenset(ranked[:n])) >= least
    )
    kept = frozenset(ranked[:count])
    for node in reversed(ranked[:count]):
        if measure(kept - {node}) >= least:
            kept -= {node}
    return kept
