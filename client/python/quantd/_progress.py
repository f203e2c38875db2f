"""What the argument `progress` stands for: a function, a bar, or nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int], None]  # Told of the bytes done, and of their total.


@contextmanager
def progress_bar(
    label: str, wanted: bool | Progress | None, unit: str = "B"
) -> Iterator[Progress | None]:
    """By default there is a bar only on a terminal."""
    if callable(wanted):
        yield wanted
        return
    if sys.stderr is None or not (sys.stderr.isatty() if wanted is None else wanted):
        yield None
        return
    # Only now, since in a notebook without ipywidgets the import gives a warning.
    from tqdm.auto import tqdm

    with tqdm(desc=label, unit=unit, unit_scale=unit == "B", unit_divisor=1024, leave=False) as bar:

        def draw(done: int, total: int) -> None:
            if total != bar.total:
                bar.reset(total)
                # What an earlier run has done tells nothing of the time that is left.
                bar.initial = bar.last_print_n = bar.n = done
                bar.refresh()
            bar.update(done - bar.n)

        yield draw
