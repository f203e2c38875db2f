"""ONNX models for tests: tiny ones written as text, and two real ones with data for them."""

import itertools
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def parse(text, opset=17, dtype=np.float32, **shapes):
    """A model from ONNX's text syntax, with a random initializer for each of `shapes`."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {text}')
    for seed, (name, shape) in enumerate(shapes.items(), 1):
        values = noise(*shape, seed=seed, dtype=dtype)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def runtime(model, optimize=False):
    """Unoptimized, ONNX Runtime computes what the nodes say."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # Otherwise its integer kernels saturate on x86 processors without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def values_of(path, names, feed):
    """Any tensors of a model, by name."""
    model = onnx.load(path)
    names = list(dict.fromkeys(names))
    del model.graph.output[:]
    for name in names:
        model.graph.output.add(name=name)
    return dict(zip(names, runtime(model).run(names, feed), strict=True))


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def sqnr(reference, values):
    reference = np.asarray(reference, np.float64)
    return 10 * np.log10(np.square(reference).sum() / np.square(reference - values).sum())


def pairs(model):
    """For each pair: the tensor that it is for, and its output."""
    producer = {node.output[0]: node for node in model.graph.node}
    for node in model.graph.node:
        first = producer.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if first is not None:
            yield first.input[0], node.output[0]


def with_f16_scales(session, tensors, report, qdq):
    """The same emulation, with each scale raised to the next F16."""
    (layer,) = report.layers
    scale = report.artifact.tensors[f"{layer}.scale"].numpy()
    every_f16 = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    amax = every_f16[np.searchsorted(every_f16, scale)] * (448 if qdq.get("exponent_bits") else 127)
    recipe = {"rules": [{"match": ".*", "method": {"qdq": qdq}}]}
    return session.quantize(tensors | {f"{layer}.amax": np.atleast_1d(amax)}, recipe)


def default_session(path):
    return onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def check_pairs(session, path, feed, **qdq):
    """Asserts that each pair gives the bytes of the service's emulation. Returns their number."""
    model = onnx.load(path)
    found = list(pairs(model))
    values = values_of(path, [name for ends in found for name in ends], feed)
    # The pair between a convolution and its Relu has the range of the Relu's result.
    relus = {n.input[0]: n.output[0] for n in model.graph.node if n.op_type == "Relu"}
    recipe = {"rules": [{"match": ".*", "method": {"qdq": {"range": "mse", **qdq}}}]}
    for name, after in found:
        layer = relus.get(after, name)
        tensors = {f"{layer}.input": values[name].reshape(1, -1)}
        report = session.quantize(tensors, recipe)
        assert report.layers[layer]["qdq"]["amax_source"] == "session"
        if values[name].dtype == np.float16:
            report = with_f16_scales(session, tensors, report, qdq)
        emulated = report.artifact.tensors[f"{layer}.output"]
        assert emulated.data.tobytes() == values[after].tobytes(), name
    return len(found)


@dataclass
class Real:
    """A trained model, with batches to calibrate on and others to evaluate on."""

    path: Path
    calibration: list
    evaluation: list

    def outputs(self, path, load=runtime):
        """A row for each image, or for each token."""
        session = load(path)
        results = [session.run(None, batch)[0] for batch in self.evaluation]
        return np.concatenate([result.reshape(-1, result.shape[-1]) for result in results])

    def quantize_static(self, output, op_types, method="MinMax"):
        """ONNX Runtime's own quantizer: symmetric INT8 in Q/DQ form, weights per channel."""
        batches = iter(self.calibration)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(batches, None)

        model = onnx.load(self.path)
        if model.opset_import[0].version < 13:  # It would write scales that the opset lacks.
            model = onnx.version_converter.convert_version(model, 13)
        quantization.quantize_static(
            model,
            output,
            Reader(),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=op_types,
            per_channel=True,
            activation_type=quantization.QuantType.QInt8,
            weight_type=quantization.QuantType.QInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            extra_options={"ActivationSymmetric": True, "WeightSymmetric": True},
        )

    def quantize_nbits(self, output, algorithm, symmetric):
        """ONNX Runtime's own quantizer: 4 bits in groups of 32."""
        from onnxruntime.quantization import matmul_nbits_quantizer as peer

        config = {
            "default": lambda: peer.DefaultWeightOnlyQuantConfig(32, is_symmetric=symmetric),
            "k_quant": peer.KQuantWeightOnlyQuantConfig,
            "hqq": lambda: peer.HQQWeightOnlyQuantConfig(32),
            "gptq": lambda: peer.GPTQWeightOnlyQuantConfig(self.calibration, block_size=32),
        }[algorithm]()
        options = {"block_size": 32, "is_symmetric": symmetric, "algo_config": config}
        quantizer = peer.MatMulNBitsQuantizer(onnx.load(self.path), **options)
        quantizer.process()
        quantizer.model.save_model_to_file(str(output))


def _crops(names, count, seed):
    from PIL import Image
    from skimage import data

    random, crops = np.random.default_rng(seed), []
    folder = Path(data.__file__).parent
    photos = [Image.open(folder / name).convert("RGB") for name in names]
    for photo in itertools.islice(itertools.cycle(photos), count):
        side = int(min(photo.size) * random.uniform(0.4, 1))
        left, top = (random.integers(size - side + 1) for size in photo.size)
        crops.append(
            np.asarray(photo.crop((left, top, left + side, top + side)).resize((224, 224)))
        )
    images = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    images = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)
    return [{"image": images[i : i + 4]} for i in range(0, count, 4)]


def resnet18(folder, calibration, evaluation):
    """timm's, on crops of scikit-image's photos. No photo is in both sets."""
    import timm
    import torch

    path = Path(folder) / "resnet18.onnx"
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (torch.zeros(1, 3, 224, 224),),
            path,
            input_names=["image"],
            dynamic_axes={"image": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
    seen = ["astronaut.png", "coffee.png", "rocket.jpg", "grass.png", "coins.png", "ihc.png"]
    unseen = ["chelsea.png", "motorcycle_left.png", "camera.png", "brick.png", "retina.jpg"]
    return Real(path, _crops(seen, calibration, 0), _crops(unseen, evaluation, 1))


def minilm(calibration, evaluation, text=None):
    """A BERT of 6 layers, on windows of 64 tokens from two halves of Python's help, or `text`."""
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(64)
    paragraphs = dict.fromkeys(p for key in sorted(topics) for p in topics[key].split("\n\n"))
    paragraphs = text.splitlines() if text else paragraphs
    ids = [each.ids for each in tokenizer.encode_batch(list(paragraphs)) if len(each.ids) == 64]

    def batches(rows, count):
        chosen = np.int64(rows)[np.linspace(0, len(rows) - 1, count).astype(int)]
        return [
            {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
            for x in chosen.reshape(-1, 4, 64)
        ]

    half = len(ids) // 2
    path = Path(hf_hub_download(name, "onnx/model.onnx"))
    return Real(path, batches(ids[:half], calibration), batches(ids[half:], evaluation))


def assert_is_lpbq(client, values, weight, block_axis, block_size, quant_min=-8):
    """They are the service's, but for ties, where the code on the other side is as near."""
    wanted = lpbq_weight(client, np.float32(weight), block_axis, block_size, quant_min)
    differ = values != wanted
    np.testing.assert_allclose((values + wanted)[differ] / 2, weight[differ], rtol=1e-5)


def lpbq_weight(client, weight, block_axis, block_size, quant_min=-8):
    """A weight quantized and dequantized by the service alone."""
    block = [1, block_size, *[-1] * (weight.ndim - 2)]
    method = {"per_block": {"block_shape": block, "scale_bits": 4, "quant_min": quant_min}}
    tensors = {"w.weight": np.moveaxis(weight, block_axis, 1)}
    report = client.quantize(tensors, {"rules": [{"match": "w", "method": method}]})
    return np.moveaxis(client.dequantize(report.artifact)["w.weight"].numpy(), 1, block_axis)


def rebuild(weight, entry, block_axis):
    """What a reader of an AIMET entry of either version makes of a float weight."""
    if "enc_type" in entry:
        bits = entry["compressed_bw"]
        multipliers = np.float32(entry["per_block_int_scale"]).reshape(len(entry["scale"]), -1)
        scales = multipliers * np.float32(entry["scale"])[:, None]
        scales = np.moveaxis(scales, 1, block_axis)
        scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - 2))
    else:
        assert entry["axis"] == block_axis
        bits = int(entry["output_dtype"].removeprefix("int"))
        multipliers, floats = entry["per_block_int_scale"], entry["per_channel_float_scale"]
        assert np.ndim(multipliers) == np.ndim(floats) == weight.ndim
        scales = np.float32(multipliers) * np.float32(floats)
    scales = np.repeat(scales, entry["block_size"], block_axis)
    return np.clip(np.rint(weight / scales), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scales


def entries(document):
    found = document["encodings" if document["version"] == "2.0.0" else "param_encodings"]
    return {entry["name"]: entry for entry in found}


CODE_TYPES = {"int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN}
