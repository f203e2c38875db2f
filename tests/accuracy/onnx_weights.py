"""Compares 4-bit weights of MiniLM with those of ONNX Runtime's own quantizer, in groups of 32.

The SQNR is of the model's output against the float model's, on data that neither tool saw. The
speed is against the float model's, on one token and one thread; the two take turns.
"""

import logging
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import quantd
import quantd.onnx

sys.path.insert(0, str(Path(__file__).parent.parent / "python"))
import onnx_models


def speedup(real, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(str(each), options) for each in (real.path, path)]
    feed = {name: values[:1, :1] for name, values in real.evaluation[0].items()}

    def seconds(session):
        started = time.perf_counter()
        for _ in range(10):
            session.run(None, feed)
        return time.perf_counter() - started

    return np.median([seconds(sessions[0]) / seconds(sessions[1]) for _ in range(9)])


def main():
    real = onnx_models.minilm(64, 100)
    expected = real.outputs(real.path)
    with tempfile.TemporaryDirectory() as folder:
        client, output = quantd.connect(store=f"sqlite:{folder}/store"), Path(folder) / "out.onnx"
        session = client.session()
        quantd.onnx.calibrate(session, real.path, real.calibration, gram=True)

        def ours(function, service, **options):
            return partial(function, service, real.path, output, **options)

        nbits, lpbq = quantd.onnx.quantize_nbits, quantd.onnx.quantize_lpbq
        runs = {
            "Its default, symmetric": partial(real.quantize_nbits, output, "default", True),
            "Its default, zero points": partial(real.quantize_nbits, output, "default", False),
            "Its k_quant, zero points": partial(real.quantize_nbits, output, "k_quant", False),
            "Its HQQ, float zero points": partial(real.quantize_nbits, output, "hqq", False),
            "Its GPTQ, zero points": partial(real.quantize_nbits, output, "gptq", False),
            "No data": ours(nbits, client),
            "No data, zero points": ours(nbits, client, zero_points=True),
            "GPTQ": ours(nbits, session),
            "GPTQ, zero points": ours(nbits, session, zero_points=True),
            "GPTQ, INT8 products": ours(nbits, session, int8_products=True),
            "LPBQ for onnxruntime": ours(lpbq, client, target="onnxruntime"),
            "LPBQ for qualcomm": ours(lpbq, client),
        }
        logging.disable(logging.WARNING)
        print("| Weights | SQNR, dB | Speed |\n|---|---|---|")
        for name, run in runs.items():
            run()
            sqnr = onnx_models.sqnr(expected, real.outputs(output, onnx_models.default_session))
            print(f"| {name} | {sqnr:.1f} | {speedup(real, output):.2f} |", flush=True)


if __name__ == "__main__":
    main()
