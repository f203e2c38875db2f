"""ONNX models in, quantized ONNX models out.

import quantd.onnx

quantd.onnx.calibrate(session, "model.onnx", batches)
report = quantd.onnx.quantize(session, "model.onnx", "model.int8.onnx")
"""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "quantd.onnx needs the package onnx; run: pip install onnx onnxruntime", name="onnx"
    )

from quantd.onnx._calibrate import calibrate
from quantd.onnx._lpbq import quantize_lpbq
from quantd.onnx._nbits import quantize_nbits
from quantd.onnx._qdq import quantize

__all__ = ["calibrate", "quantize", "quantize_lpbq", "quantize_nbits"]
