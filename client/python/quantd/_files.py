"""Files that Python writes: whole or not at all, and never over an input."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from quantd._errors import InvalidInputError, NotFoundError

PathLike = str | os.PathLike[str]


def check_output(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raises unless a file can be put there without replacing one of the inputs."""
    path = Path(output)
    if not path.parent.is_dir():
        raise NotFoundError(f'the output "{path}" is in no folder; create that first')
    if path.exists() and not path.is_file():
        raise InvalidInputError(f'the output "{path}" is not a regular file; name a file')
    if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise InvalidInputError(f'the output "{path}" would replace an input; choose another name')


@contextmanager
def staged(output: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the output's place when the block ends, unless by an exception."""
    temporary = Path(output).with_name(f".quantd-{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(output)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def scratch_beside(output: PathLike) -> Iterator[Path]:
    """A folder from which files can be renamed to the output's."""
    with tempfile.TemporaryDirectory(".partial", ".quantd-", Path(output).parent) as folder:
        yield Path(folder)
