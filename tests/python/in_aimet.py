"""Run in aimet-onnx's environment, on a folder of NAME.onnx and NAME.encodings.

Each model gives NAME.npz, with its weights as AIMET's simulation computes them from the floats.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from aimet_onnx.quantsim import QuantizationSimModel, load_encodings_to_sim

for path in Path(sys.argv[1]).glob("*.onnx"):
    model = onnx.load(path)
    floats = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    simulation = QuantizationSimModel(model)
    load_encodings_to_sim(simulation, str(path.with_suffix(".encodings")), strict=False)
    weights = {
        name: quantizer.quantize_dequantize(floats[name])
        for name, quantizer in simulation.qc_quantize_op_dict.items()
        if name in floats and quantizer.enabled
    }
    np.savez(path.with_suffix(".npz"), **weights)
