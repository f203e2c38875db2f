"""Compares quantd's ONNX models with those of ONNX Runtime's quantize_static.

Both tools get the same float model and calibration batches. The figures are the SQNR of the
model's output against the float model's on other data, and how often the largest output is the
same one.
"""

import argparse
import logging
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import quantd
import quantd.onnx

sys.path.insert(0, str(Path(__file__).parent.parent / "python"))
import onnx_models

LAYERS = ["Conv", "Gemm", "MatMul"]
RANGES = ["mse", "max", "percentile", "entropy"]


def compare(real, client, output, only):
    expected = real.outputs(real.path)

    def show(name, quantize):
        if not re.search(only, name):
            return
        quantize()
        cells = []
        for load in (onnx_models.runtime, onnx_models.default_session):
            found = real.outputs(output, load)
            same = (found.argmax(1) == expected.argmax(1)).mean()
            cells.append(f"{onnx_models.sqnr(expected, found):6.2f} dB {same:6.1%}")
        print(f"{name:50}", *cells, sep="   ", flush=True)

    print(f"{'':50}   {'as written':>16}   {'default session':>16}")
    for method in ("MinMax", "Percentile", "Entropy"):
        show(
            f"quantize_static {method}",
            partial(real.quantize_static, output, [*LAYERS, "Relu"], method),
        )
    session = client.session()
    quantd.onnx.calibrate(session, real.path, real.calibration)
    variants = [{"range": each} for each in RANGES]
    variants += [{"residuals": "both"}, {"residuals": "skip"}, {"format": "fp8"}]
    variants += [{"smooth": True}, {"smooth": True, "attention": True}, {"reduce_range": True}]
    variants += [{"target": "onnx"}, {"target": "onnx", "smooth": True}]
    for options in variants:
        name = " ".join(["quantd", *(f"{key}={value}" for key, value in options.items())])
        show(name, partial(quantd.onnx.quantize, session, real.path, output, **options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet18", "minilm"])
    parser.add_argument("--calibration", type=int, default=64, help="samples, a multiple of 4")
    parser.add_argument("--evaluation", type=int, default=100, help="samples, a multiple of 4")
    parser.add_argument("--text", type=Path, help="for minilm, with a paragraph on each line")
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    arguments = parser.parse_args()
    text = arguments.text and arguments.text.read_text()
    logging.disable(logging.WARNING)
    sizes = (arguments.calibration, arguments.evaluation)
    with tempfile.TemporaryDirectory() as folder:
        is_resnet = arguments.model == "resnet18"
        real = (
            onnx_models.resnet18(folder, *sizes) if is_resnet else onnx_models.minilm(*sizes, text)
        )
        compare(
            real,
            quantd.connect(store=f"sqlite:{folder}/store"),
            Path(folder) / "out.onnx",
            arguments.only,
        )


if __name__ == "__main__":
    main()
