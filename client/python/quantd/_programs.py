"""Starts the programs that the wheel carries."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from quantd._command import main
from quantd._errors import QuantdError
from quantd._options import Options
from quantd._service import calls_of

_PYTHON_FLAGS = re.compile(
    r"--(text|dataset|field|max-kl|windows|evaluation-windows|window-length|device|json|model"
    r"|kv-cache)(=.*)?"
)


def _become(name: str) -> NoReturn:
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def needs_python(arguments: Sequence[str]) -> bool:
    """Whether a command line of quantctl has to run the model, or to download it."""
    if arguments[:1] != ["quantize"]:
        return arguments[:1] in (["evaluate"], ["verify"])
    if any(map(_PYTHON_FLAGS.fullmatch, arguments)):
        return True
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("model", nargs="?", default="")
    for flags in (["--recipe"], ["--session"], ["--format"], ["-o", "--output"]):
        parser.add_argument(*flags)
    try:
        given, _ = parser.parse_known_args(arguments[1:])
        options = Options(given.recipe or "", given.output, given.format)
        if given.session or find_spec("transformers") is None:
            return False
        if options.resolved_format() == "gguf":
            return any(call.needs_gram for call in calls_of(given.model, options))
        if not options.is_for_runtimes():
            return False
        if not os.path.exists(given.model):
            owner, _, name = given.model.partition("/")
            return bool(name) and not os.path.exists(owner or "/") and arguments[1] == given.model
        calls = calls_of(given.model, options)
        return os.path.isdir(given.model) and any(call.needs_calibration for call in calls)
    except (argparse.ArgumentError, QuantdError):  # The native program will say what is wrong.
        return False


def quantd() -> NoReturn:
    _become("quantd")


def quantctl() -> None:
    if not needs_python(sys.argv[1:]):
        _become("quantctl")
    main(program="quantctl")
