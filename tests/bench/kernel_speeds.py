"""The CPU kernels against memory, PyTorch, torchao, ggml and ONNX Runtime."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import torch
from onnx import TensorProto, helper
from timing import NotRunError, race, require

SHAPE = (4096, 14336)
# These show what fixed costs and tails take. They fit in the cache, so few have goals.
NARROW = (20_000, 72)
OTHER_SHAPES = [(576, 1536), (1000, 1001), NARROW]
THREADS = len(os.sched_getaffinity(0))
EPSILON = 1e-5


def pointer(tensor):
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


@functools.cache
def matrix(dtype, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


class Kernel:
    """One of ours on one matrix. `out` has its result, and a call returns its squared error."""

    def __init__(self, options, name, x, out, group=None, given=None):
        self.library = ctypes.CDLL(options.library)
        self.library.RunKernel.restype = ctypes.c_double
        group = x.shape[1] if group is None else group
        self.out = torch.zeros_like(out)
        self.scales = torch.zeros(x.numel() // group if group else 1)
        scale_bytes = 1 if name.endswith("fp4") else 4
        self.bytes = x.nbytes + self.out.nbytes + scale_bytes * len(self.scales)
        if name in ("smoothquant", "nvfp4"):
            self.bytes += x.nbytes  # No row can be rounded before all have been read.
        self._kept = x, given
        sizes = map(ctypes.c_int64, (*x.shape, group))
        buffers = map(pointer, (given, self.out, self.scales))
        self._arguments = (name.encode(), pointer(x), x.dtype == torch.bfloat16, *sizes, *buffers)
        self.noise = self()

    def __call__(self):
        return self.library.RunKernel(*self._arguments)


def checked(options, name, x, expected, **arguments):
    kernel = Kernel(options, name, x, expected, **arguments)
    require(torch.equal(kernel.out, expected), name)
    return kernel


def observe(x):
    return x.abs().amax(dim=0).float()


def smoothquant(weight, activations):
    weight = weight.to(torch.float32, copy=True)
    columns = weight.abs().amax(dim=0).clamp_min(EPSILON)
    # In double, since PyTorch's f32 square root is not correctly rounded.
    a, w = (x.double().pow(0.5).float() for x in (activations.clamp_min(EPSILON), columns))
    weight *= a / w
    scales = weight.abs().amax(dim=1, keepdim=True).clamp_min(EPSILON) / 127
    return weight.div_(scales).round_().clamp_(-128, 127).to(torch.int8)


def fp8(weight):
    scales = weight.abs().amax(dim=1, keepdim=True).float() / 448
    return (weight / scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def packed(codes):
    pairs = codes.to(torch.int8).view(torch.uint8).view(-1, 2) & 15
    return pairs[:, 0] | pairs[:, 1] << 4


def int4(x, group):
    blocks = x.view(-1, group)
    return packed((blocks / (blocks.abs().amax(1, keepdim=True) / 7.5)).round_().clamp_(-8, 7))


def lpbq(x, group):
    blocks = x.view(len(x), -1, group)
    scales = blocks.abs().amax(2, keepdim=True) / 7
    channels = scales.amax(1, keepdim=True) / 16
    return packed(
        (blocks / ((scales / channels).round().clamp(1, 16) * channels)).round_().clamp_(-7, 7)
    )


def nvfp4_codes(x):
    blocks, whole = x.view(-1, 16), torch.tensor(448.0 * 6) / x.abs().max()
    scales = (whole * (blocks.abs().amax(1, keepdim=True) / 6)).to(torch.float8_e4m3fn).float()
    steps = (blocks / (scales / whole)).abs_()
    codes = torch.zeros(steps.shape, dtype=torch.uint8)
    for below, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
        codes += steps >= tie if below % 2 else steps > tie
    return packed(codes + 8 * blocks.signbit())


def memory_cases(options, x):
    activations, amax = observe(x).flip(0), x.abs().max()[None]
    scale = amax / 127
    yield (
        "SmoothQuant",
        checked(options, "smoothquant", x, smoothquant(x, activations), given=activations),
    )
    yield "NNUE", checked(options, "nnue", x, (x * 127).round_().to(torch.int16))
    for group in (16, 32, 64, 128):
        if x.shape[1] % group == 0:
            yield (
                f"INT4 in groups of {group}",
                checked(options, "int4", x, int4(x, group), group=group),
            )
    if x.shape[1] % 32 == 0:
        yield "LPBQ", checked(options, "lpbq", x, lpbq(x, 32), group=32)
    yield "Q/DQ", checked(options, "qdq", x, (x / scale).round_() * scale, group=0, given=amax)


def against_memory(options, shape=SHAPE):
    label = "" if shape == SHAPE else " {} x {}".format(*shape)
    for dtype in (torch.bfloat16, torch.float32):
        x = matrix(dtype, shape)
        kernel = checked(options, "observe", x, observe(x))
        size = ctypes.c_int64(x.nbytes)
        peers = {"a plain read": functools.partial(kernel.library.ReadBytes, pointer(x), size)}
        yield race(
            f"Observe, {str(dtype)[6:]}{label}",
            kernel,
            peers,
            None if label else 0.85,
            options.rounds,
        )
    for name, kernel in memory_cases(options, x):
        goal = 0.75 if name.startswith(("INT4", "LPBQ")) else 0.6
        if label:
            goal = 0.3 if (name, shape) == ("SmoothQuant", NARROW) else None
        yield against_memcpy(options, name + label, kernel, x, goal)


def against_memcpy(options, name, kernel, x, goal):
    copy, size = torch.zeros_like(x), ctypes.c_int64(x.nbytes)
    peers = {"memcpy, by bytes": lambda: kernel.library.CopyBytes(pointer(copy), pointer(x), size)}
    return race(name, kernel, peers, goal, options.rounds, kernel.bytes / (2 * x.nbytes))


def from_bfloat16(options):
    x = matrix(torch.bfloat16)
    activations = observe(x).flip(0)
    kernels = {
        "FP8": checked(options, "fp8", x, fp8(x)),
        "INT4 in groups of 128": checked(options, "int4", x, int4(x.float(), 128), group=128),
        "NVFP4": checked(options, "nvfp4", x, nvfp4_codes(x.float()), group=16),
        "SmoothQuant": checked(
            options, "smoothquant", x, smoothquant(x, activations), given=activations
        ),
    }
    for name, kernel in kernels.items():
        yield against_memcpy(options, f"{name}, bfloat16", kernel, x, 0.6)


def other_shapes(options):
    for shape in OTHER_SHAPES:
        yield from against_memory(options, shape)


def eager_and_compiled(name, function, *arguments):
    compiled = torch.compile(function, dynamic=False)
    compiled(*arguments)
    return {
        f"{name}, eager": lambda: function(*arguments),
        f"{name}, compiled": lambda: compiled(*arguments),
    }


def against_torch(options):
    x = matrix(torch.bfloat16)
    activations = observe(x).flip(0)
    for label, function, extra, goal in [
        ("Observe", observe, (), None),
        ("SmoothQuant", smoothquant, (activations,), None),
        ("FP8", fp8, (), 3),
    ]:
        kernel = checked(
            options, label.lower(), x, function(x, *extra), given=extra[0] if extra else None
        )
        peers = eager_and_compiled("PyTorch", function, x, *extra)
        yield race(f"{label}, bfloat16", kernel, peers, goal, options.rounds)


def against_torchao(options):
    try:
        from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    except ImportError as error:
        raise NotRunError(f"torchao cannot be imported: {error}") from error

    def nvfp4(x):
        scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        return nvfp4_tensor.nvfp4_quantize(x, 16, scale)[1].view(torch.uint8)

    def mxfp4(x):
        mode = mx_tensor.ScaleCalculationMode.EVEN
        return mx_tensor.to_mx(x, torch.float4_e2m1fn_x2, 32, mode)[1].view(torch.uint8)

    x = matrix(torch.bfloat16)
    for function, group in ((nvfp4, 16), (mxfp4, 32)):
        name, theirs = function.__name__, function(x)
        kernel = Kernel(options, name, x, theirs, group)
        # For NVFP4 it multiplies by reciprocals, which moves some values across a tie.
        require((kernel.out != theirs).count_nonzero() < 0.005 * theirs.numel(), name)
        peers = eager_and_compiled("torchao", function, x)
        yield race(f"{name.upper()}, bfloat16", kernel, peers, 6, options.rounds)


def against_ggml(options):
    try:
        base, cpu = (ctypes.CDLL(options.ggml / f"libggml-{part}.so") for part in ("base", "cpu"))
    except OSError as error:
        raise NotRunError(f"ggml cannot be loaded: {error}") from error
    cpu.ggml_cpu_init()
    x = matrix(torch.float32)
    with ThreadPoolExecutor(THREADS) as pool:

        def on_threads(function, source, target):
            parts = zip(x.chunk(THREADS), source.chunk(THREADS), target.chunk(THREADS), strict=True)
            list(
                pool.map(
                    lambda p: function(pointer(p[1]), pointer(p[2]), ctypes.c_int64(p[0].numel())),
                    parts,
                )
            )

        for bits in (4, 8):
            blocks = torch.zeros(len(x), x.shape[1] // 32 * (4 * bits + 2), dtype=torch.uint8)
            theirs = functools.partial(on_threads, cpu[f"quantize_row_q{bits}_0"], x, blocks)
            theirs()
            restored = torch.zeros_like(x)
            on_threads(base[f"dequantize_row_q{bits}_0"], blocks, restored)
            codes = torch.empty(x.numel() * bits // 8, dtype=torch.uint8)
            kernel = Kernel(options, f"int{bits}", x, codes, group=32)
            # The scales follow other rules, so only the size of the error can agree.
            require(0.8 < kernel.noise / float((x - restored).square().sum()) < 1.25, f"Q{bits}_0")
            yield race(
                f"INT{bits} in groups of 32",
                kernel,
                {f"ggml's Q{bits}_0": theirs},
                1.5,
                options.rounds,
            )


def against_onnxruntime(options):
    x = matrix(torch.float32)
    amax = x.abs().max()[None]
    graph = helper.make_graph(
        [helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["y"])],
        "quantize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info("y", TensorProto.INT8, SHAPE)],
        [
            helper.make_tensor("scale", TensorProto.FLOAT, [], (amax / 127).tolist()),
            helper.make_tensor("zero", TensorProto.INT8, [], [0]),
        ],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    codes, binding = torch.zeros(SHAPE, dtype=torch.int8), runtime.io_binding()
    binding.bind_cpu_input("x", x.numpy())
    binding.bind_output("y", "cpu", 0, codes.numpy().dtype, SHAPE, codes.data_ptr())
    theirs = functools.partial(runtime.run_with_iobinding, binding)
    theirs()
    kernel = checked(options, "int8", x, codes, group=0, given=amax)
    yield race("INT8 with a given scale", kernel, {"ONNX Runtime": theirs}, 1, options.rounds)


SUITES = {
    "memory": against_memory,
    "bfloat16": from_bfloat16,
    "shapes": other_shapes,
    "pytorch": against_torch,
    "torchao": against_torchao,
    "ggml": against_ggml,
    "onnxruntime": against_onnxruntime,
}
