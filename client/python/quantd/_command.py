"""The commands that run a model: `python -m quantd`, and the wheel's `quantctl`."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from quantd import _native
from quantd._client import connect
from quantd._errors import InvalidInputError, QuantdError
from quantd._evaluate import EVALUATION_WINDOWS, evaluate
from quantd._files import check_output
from quantd._job import Job
from quantd._options import Options
from quantd._report import MIN_SQNR, Report, json_float
from quantd._service import native_model
from quantd._texts import read_dataset, read_documents
from quantd._verify import need_packages, verify

_INTERRUPTED = 130


def _at_least(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"give a number from {least} up, not {text}")
        return value

    return number


def _add_data(command: argparse.ArgumentParser, is_required: bool) -> None:
    group = command.add_argument_group("data")
    source = group.add_mutually_exclusive_group(required=is_required)
    source.add_argument("--text", metavar="FILE", help="plain text, or JSON Lines (.jsonl)")
    source.add_argument("--dataset", metavar="NAME[:CONFIG[:SPLIT]]", help="from Hugging Face")
    group.add_argument("--field", help="the one with the text (default: text, or messages)")
    group.add_argument(
        "--window-length",
        type=_at_least(2, int),
        metavar="TOKENS",
        help="default: 512, or the model's context if that is shorter",
    )
    command.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
    command.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_quantize(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a folder, a name on the Hugging Face Hub, or a GGUF file")
    add("-o", "--output", required=True, metavar="OUTPUT", help="a folder, or a .gguf file")
    add("--recipe", required=True, help="a preset (see `quantctl presets`) or a JSON file")
    _add_data(command, is_required=False)
    add(
        "--windows",
        type=_at_least(1, int),
        default=128,
        metavar="N",
        help="to calibrate on (default: %(default)s)",
    )
    add(
        "--evaluation-windows",
        type=_at_least(0, int),
        default=EVALUATION_WINDOWS,
        metavar="N",
        help="to hold out and evaluate on; 0 leaves the result unchecked (default: %(default)s)",
    )
    add("--max-kl", type=_at_least(0, float), help="fail, with no output, above this divergence")
    add("--min-sqnr", type=float, metavar="DB", help="likewise if a layer's SQNR is below this")
    add("--group-size", type=int, help="default: the largest of 128, 64 and 32 that fits")
    add("--target-bits", type=float, metavar="BITS", help="choose formats for this size")
    add("--kv-cache", choices=["fp8"], help="add the scales for a key-value cache in that format")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="layers to leave in float")
    add("--model", dest="original", help="for a GGUF file: the model that it was converted from")
    add("--imatrix", metavar="FILE", help="for a GGUF file: an importance matrix of llama.cpp")
    add("--format", choices=["compressed-tensors", "gguf"], help="default: by the output's name")
    add("--report", metavar="FILE", help="write the report to a .html or .json file")
    add("--dry-run", action="store_true", help="check everything, and predict memory and disk")
    add("--restart", action="store_true", help="discard the work of an unfinished run")
    add(
        "--server", default=os.environ.get("QUANTD_SERVER"), help="default: $QUANTD_SERVER, or none"
    )
    add("-q", "--quiet", action="store_true", help="print only problems")
    command.set_defaults(run=_quantize)


def _add_evaluate(command: argparse.ArgumentParser) -> None:
    command.add_argument("original", metavar="FLOAT", help="a folder, or a name on the Hub")
    command.add_argument("quantized", metavar="QUANTIZED", help="any that transformers loads")
    _add_data(command, is_required=True)
    command.add_argument(
        "--windows",
        type=_at_least(1, int),
        default=EVALUATION_WINDOWS,
        metavar="N",
        help="at most this many, evenly spaced (default: %(default)s)",
    )
    command.set_defaults(run=_evaluate)


def _add_verify(command: argparse.ArgumentParser) -> None:
    command.add_argument("original", metavar="FLOAT", help="the float model's folder")
    command.add_argument("quantized", metavar="QUANTIZED", help="a compressed-tensors folder")
    command.add_argument(
        "--min-sqnr",
        type=float,
        default=MIN_SQNR,
        metavar="DB",
        help="fail if the outputs agree to less than this (default: %(default)s)",
    )
    command.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's code in the folders"
    )
    command.set_defaults(run=_verify)


def _quantize(given: argparse.Namespace) -> None:
    options = Options(
        given.recipe,
        given.output,
        given.format,
        imatrix=given.imatrix,
        group_size=given.group_size,
        ignore=given.ignore,
        min_sqnr=given.min_sqnr,
        target_bits=given.target_bits,
        dry_run=given.dry_run,
        progress=False if given.quiet else None,
    )
    options.loaded_recipe()
    is_gguf = options.resolved_format() == "gguf"
    if not is_gguf and not options.is_for_runtimes():
        raise InvalidInputError(
            f'"{given.output}" names a file; name a folder, which runtimes load, or give the '
            "command to quantctl without text"
        )
    if not is_gguf and (given.original or given.imatrix or given.model.endswith(".gguf")):
        raise InvalidInputError(
            "a GGUF model, --model and --imatrix are for a GGUF output; "
            f'end "{given.output}" in .gguf'
        )
    inputs = [each for each in (given.text, given.recipe, given.imatrix) if each]
    if is_gguf:
        inputs += native_model(given.model).files
        check_output(given.output, inputs)
    if given.report is not None:
        check_output(given.report, inputs)
        for folder in (given.model, given.output):
            if Path(given.report).resolve().is_relative_to(Path(folder).resolve()) and (
                folder is given.output or os.path.exists(given.report)
            ):
                raise InvalidInputError(
                    f'the report "{given.report}" is inside "{folder}", which is for the model\'s '
                    "own files; name a file beside it"
                )
    loaders = ["compressed_tensors"] if given.evaluation_windows else []
    need_packages("this command", "torch", "transformers", *(["gguf"] if is_gguf else loaders))
    documents = None
    if given.text is not None:
        documents = read_documents(given.text, given.field)
    elif given.dataset is not None:
        documents = read_dataset(given.dataset, given.field)
    names = (
        "windows",
        "evaluation_windows",
        "window_length",
        "max_kl",
        "device",
        "restart",
        "kv_cache",
        "original",
    )
    job = Job(given.model, documents, **{name: getattr(given, name) for name in names})

    def say(line: str) -> None:
        if not given.quiet:
            print(line, file=sys.stderr, flush=True)

    client = connect(given.server) if given.server else connect(store="sqlite::memory:")
    report, accept = client._run_job(job, options, say)
    if given.report is not None:
        report.save(given.report)
    if given.json:
        print(json.dumps(report.data, indent=2))
    elif not given.quiet:
        print(_ending(report))
    accept()


def _ending(report: Report) -> str:
    """The summary, and last what matters most."""
    rest = Report({name: each for name, each in report.data.items() if name != "evaluation"})
    before, after = (
        int(report.data[f"model_bytes_{when}"]) / 2**20 for when in ("before", "after")
    )
    lines = [rest.summary(), f"Size: {after:,.1f} MiB, from {before:,.1f} MiB"]
    if "evaluation" in report.data:
        lines.append(_native.evaluation_text(json.dumps(report.data["evaluation"])).rstrip())
    if report.verification is not None:
        lines.append(str(report.verification))
    return "\n".join(lines)


def _evaluate(given: argparse.Namespace) -> None:
    names = ("dataset", "field", "windows", "window_length", "device")
    options = {name: getattr(given, name) for name in names}
    evaluation = evaluate(given.original, given.quantized, given.text, **options)
    fields = {name: each and json_float(each) for name, each in evaluation.as_json().items()}
    print(json.dumps(fields, indent=2) if given.json else evaluation)


def _verify(given: argparse.Namespace) -> None:
    options = {"min_sqnr": given.min_sqnr, "trust_remote_code": given.trust_remote_code}
    print(verify(given.original, given.quantized, **options))


def main(arguments: Sequence[str] | None = None, program: str = "python -m quantd") -> None:
    parser = argparse.ArgumentParser(prog=program)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, add, purpose in (
        (
            "quantize",
            _add_quantize,
            "Calibrate a model on text, quantize it, and measure the loss.",
        ),
        ("evaluate", _add_evaluate, "Measure what a quantized language model has lost."),
        (
            "verify",
            _add_verify,
            "Check that any quantized model loads, and agrees with its original.",
        ),
    ):
        add(commands.add_parser(name, help=purpose, description=purpose))
    given = parser.parse_args(arguments)
    if not sys.stderr.isatty() or getattr(given, "quiet", False):
        os.environ.setdefault("TQDM_DISABLE", "1")  # The loaders' bars would fill a log.
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: print(f"quantd: warning: {text}", file=sys.stderr)
        try:
            given.run(given)
        except (QuantdError, OSError) as error:
            sys.exit(f"quantd: {error}")
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
