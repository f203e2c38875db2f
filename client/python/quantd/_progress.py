"""A progress bar that needs no other package."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int], None]  # Told of the bytes done, and of their total.


@contextmanager
def progress_bar(label: str, wanted: bool | Progress | None) -> Iterator[Progress | None]:
    """By default there is a bar only on a terminal."""
    if callable(wanted):
        yield wanted
        return
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield None
        return
    shown = ""

    def draw(done: int, total: int) -> None:
        nonlocal shown
        share = done / max(total, 1)
        shown = f"{label} [{'#' * int(24 * share):24}] {share:4.0%} of {total / 2**20:.1f} MiB"
        print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        print("\r" + " " * len(shown), end="\r", file=sys.stderr, flush=True)
