"""Times quantd and its peers in turn, on the same data and cores, and checks that they agree."""

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path

import gguf_speeds
import kernel_speeds
import large_models
import service
from timing import NotRunError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"a regular expression for {list(SUITES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the lines there too")
    parser.add_argument("--check", action="store_true", help="fail on a missed or unrun goal")
    for needed in ("--library", "--ggml", "--peer-python"):
        parser.add_argument(needed, required=True, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = [name for name in SUITES if re.search(options.only, name)]
    if not chosen:
        parser.error(f"--only {options.only!r} matches none of {list(SUITES)}")

    print(f"Medians of {options.rounds} rounds. A ratio above 1 is in quantd's favour.")
    print(f"{'':44}{'against':24}{'quantd':>10}{'peer':>10}{'':4}{'ratio':>7}{'goal':>7}")
    lines, unrun = [], {}
    for name in chosen:
        try:
            for line in SUITES[name](options):
                lines.append(dataclasses.asdict(line) | {"met": line.ratio >= (line.goal or 0)})
                goal = f"{line.goal:7.2f}" if line.goal else ""
                print(
                    f"{line.name:44}{line.against:24}{line.ours:10.3f}{line.peer:10.3f} "
                    f"{line.unit:3}{line.ratio:7.2f}{goal}{'' if lines[-1]['met'] else '  MISSED'}",
                    flush=True,
                )
        except NotRunError as error:
            unrun[name] = str(error)
            print(f"{name}: NOT RUN, as {error}")
    if options.json:
        options.json.write_text(json.dumps({"lines": lines, "not_run": unrun}, indent=2) + "\n")
    return int(options.check and bool(unrun or not all(line["met"] for line in lines)))


SUITES = kernel_speeds.SUITES | service.SUITES | gguf_speeds.SUITES | large_models.SUITES

if __name__ == "__main__":
    sys.exit(main())
