"""Starts the programs that the wheel carries."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def quantd() -> NoReturn:
    _become("quantd")


def quantctl() -> NoReturn:
    _become("quantctl")
