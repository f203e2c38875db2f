"""PyTorch support. Nothing here is imported until a model is passed in.

The rest of the package uses only the names below. Each part imports only those before it in this
list, which tests/e2e/test_imports.py checks:

    private      the interfaces of PyTorch and transformers that a release may drop
    model        what a model is made of, and how to call it
    units        which layers share an input, and where smoothing can be folded
    emulate      simulated quantization
    observe      calibration
    checkpoint   quantizing a module, and verifying the output
    sequential   quantizing block by block
    training     quantization-aware training, and exports while it runs
    language     from a text to a measured language model

A model need not be one of transformers, so that package is imported only inside functions.
"""

from quantd._torch.checkpoint.comparison import compare
from quantd._torch.checkpoint.export import emulate_run, needs_of, quantize_module
from quantd._torch.language.evaluation import Reference, windows_for
from quantd._torch.language.gguf_job import run_gguf_job
from quantd._torch.language.job import accept, run_job
from quantd._torch.model.describe import describe_folder
from quantd._torch.model.wrappers import is_of_transformers
from quantd._torch.observe.calibrate import Calibration, CalibrationOptions, pausing_calibrations
from quantd._torch.sequential.run import SequentialOptions, quantize_sequentially
from quantd._torch.sequential.sensitivity import measure_sensitivity
from quantd._torch.training.aware import FakeQuantization
from quantd._torch.training.exports import Exports

__all__ = [
    "Calibration",
    "CalibrationOptions",
    "Exports",
    "FakeQuantization",
    "Reference",
    "SequentialOptions",
    "accept",
    "compare",
    "describe_folder",
    "emulate_run",
    "is_of_transformers",
    "measure_sensitivity",
    "needs_of",
    "pausing_calibrations",
    "quantize_module",
    "quantize_sequentially",
    "run_gguf_job",
    "run_job",
    "windows_for",
]
