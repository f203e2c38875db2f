"""The nets with threat features: Stockfish 18's big one, and SFNNv16. No engine here loads them."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from chess_nets import FEATURES, L1
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

# The version; the rows of the I8 features; the dense layers; and at an L1 of 1024, the hashes of
# the network, the transformer and a stack.
FORMATS = {
    "18": (0x7AF32F20, [79856], [(16, 0), (32, 30), (1, 32)], (0xEC102EF2, 0x8F2344B8, 0x63336A4A)),
    "SFNNv16": (
        0x6A448AFA,
        [59808, 4560],
        [(32, 0), (32, 64), (1, 128)],
        (0xA85B2205, 0xCB685313, 0x63337116),
    ),
}
each_format = pytest.mark.parametrize("engine", FORMATS)


def leb128(values):
    """Of values within +-8191."""
    values = values.reshape(-1)
    is_long = (values < -64) | (values > 63)
    pairs = np.stack(
        [np.uint8(values & 127) | np.uint8(is_long) << 7, np.uint8(values >> 7 & 127)], 1
    )
    data = pairs[np.stack([np.ones_like(is_long), is_long], 1)].tobytes()
    return b"COMPRESSED_LEB128" + struct.pack("<I", len(data)) + data


def random_net(engine, rows=None):
    """At the real size, and with every I8 code among the features."""
    version, usual_rows, dense, hashes = FORMATS[engine]
    random = np.random.default_rng(0)

    def draw(most, *shape):
        return random.integers(-most, most + 1, shape, np.int16)

    weights = [random.bytes(count * 1024) for count in rows or usual_rows]
    weights.append(leb128(draw(300, FEATURES, 1024)))
    psqt = [draw(8000, count, 8) for count in (*(rows or usual_rows), FEATURES)]
    parts = [
        struct.pack("<3I3sI", version, hashes[0], 3, b"net", hashes[1]),
        leb128(draw(999, 1024)),
    ]
    if engine == "18":
        parts += [*weights, leb128(np.concatenate(psqt))]
    else:
        parts += [
            part
            for own, values in zip(weights, psqt, strict=True)
            for part in (own, leb128(values))
        ]
    for _ in range(8):
        parts.append(struct.pack("<I", hashes[2]))
        for outputs, inputs in dense:
            padded = np.pad(draw(127, outputs, inputs or 1024), [(0, 0), (0, -inputs % 32)])
            parts += [np.int32(draw(30000, outputs)).tobytes(), np.int8(padded).tobytes()]
    return b"".join(parts)


def checkpoint(engine, l1=4):
    _, rows, dense, _ = FORMATS[engine]
    shapes = {"input.bias": (l1 + 8,)}
    if engine == "18":
        shapes["input.weight"] = (rows[0] + FEATURES + 768, l1 + 8)
    else:
        for index, count in enumerate([*rows, 24576]):
            shapes[f"input.features.{index}.weight"] = (count, l1 + 8)
        shapes["input.features.2.virtual_weight"] = (768, l1 + 8)
    for name, (outputs, inputs) in zip(("l1", "l2", "output"), dense, strict=True):
        shapes[f"layer_stacks.{name}.linear.weight"] = (8 * outputs, inputs or l1)
        shapes[f"layer_stacks.{name}.linear.bias"] = (8 * outputs,)
    random = np.random.default_rng(1)
    return {name: np.float32(random.uniform(-0.45, 0.45, shape)) for name, shape in shapes.items()}


@each_format
def test_a_net_comes_back_byte_for_byte(quantctl, engine):
    net = random_net(engine)
    Path("net.nnue").write_bytes(net)
    quantctl("dequantize", "net.nnue", "-o", "floats.safetensors")
    with safe_open("floats.safetensors", "np") as floats:
        shapes = {name: tuple(floats.get_slice(name).get_shape()) for name in floats.offset_keys()}
    assert shapes.keys() - checkpoint(engine).keys() == {
        f"layer_stacks.l1.factorized_linear.{role}" for role in ("weight", "bias")
    }
    done = quantctl("quantize", "floats.safetensors", "--recipe", "nnue", "-o", "again.nnue")
    assert f"Stockfish {engine}, L1 1024" in done.stdout
    is_same = Path("again.nnue").read_bytes() == net
    assert is_same
    for name in ("net.nnue", "again.nnue", "floats.safetensors"):
        Path(name).unlink()


def test_a_development_net_is_refused_by_its_size(quantctl):
    Path("net.nnue").write_bytes(random_net("18", rows=[60720]))
    done = quantctl("dequantize", "net.nnue", "-o", "floats.safetensors", status=1)
    assert "input.threats.weight has 60720 rows and not 79856" in done.stderr


@pytest.mark.parametrize(
    ("engine", "scales"),
    [
        ("18", [255, 64, 8128, 64, 8128, 9600 / 127, 9600]),
        ("SFNNv16", [256, 128, 16384, 64, 8192, 128, 16384]),
    ],
)
def test_each_tensor_has_its_architectures_scale(make_net, engine, scales):
    tensors = checkpoint(engine)
    make_net(tensors, output="raw.safetensors")
    codes = load_file("raw.safetensors")
    threats = tensors["input.weight" if engine == "18" else "input.features.0.weight"]
    threats = threats[: FORMATS[engine][1][0]]
    pairs = [
        ("input.threats.weight", threats[:, :4]),
        ("input.threats.psqt_weight", threats[:, 4:]),
    ]
    for layer in ("layer_stacks.l1", "layer_stacks.l2", "layer_stacks.output"):
        pairs += [
            (f"{layer}.{role}", tensors[f"{layer}.linear.{role}"]) for role in ("weight", "bias")
        ]
    for (name, floats), scale in zip(pairs, [scales[0], 9600, *scales[1:]], strict=True):
        assert np.array_equal(codes[name], np.rint(floats * np.float32(scale))), name


def test_twelve_planes_become_eleven_and_sets_go_by_their_rows(make_net):
    tensors = checkpoint("SFNNv16")
    make_net(tensors, output="raw.safetensors")
    planes = tensors["input.features.2.weight"].reshape(32, 768, 12)
    planes = (planes + tensors["input.features.2.virtual_weight"]).reshape(32, 12, 64, 12)
    for bucket in range(32):
        king = 63 - 8 * (bucket // 4) - bucket % 4
        planes[bucket, 11, king] = planes[bucket, 10, king]
    wanted = np.delete(planes, 10, 1).reshape(FEATURES, 12)[:, :4]
    assert np.array_equal(load_file("raw.safetensors")["input.weight"], np.rint(wanted * 256))

    make_net(tensors, output="usual.nnue")
    swap = {"features.0.": "features.2.", "features.2.": "features.0."}
    moved = {
        "model." + (name[:6] + swap.get(name[6:17], name[6:17]) + name[17:]): tensor
        for name, tensor in tensors.items()
    }
    done = make_net(moved | {"jitter_buffer_value": np.zeros(1, np.float32)})
    assert Path("net.nnue").read_bytes() == Path("usual.nnue").read_bytes()
    assert "no place" not in done.stderr

    tensors["input.features.0.weight"] = tensors["input.features.0.weight"][:-1]
    assert "has shape [59807, 12]" in make_net(tensors, status=1).stderr
    done = make_net(checkpoint("SFNNv16"), "--engine", "18", status=1)
    assert "choose the engine SFNNv16" in done.stderr


def test_the_bound_adds_the_worst_128_of_each_set(make_net):
    tensors = {name: np.zeros_like(x) for name, x in checkpoint("SFNNv16").items()}
    tensors["input.features.0.weight"][:200, 0] = 10 / 256
    tensors["input.features.0.weight"][7, 0] = 1  # It saturates.
    tensors["input.features.1.weight"][:5, 0] = 3 / 256
    tensors["input.features.1.weight"][:300, 1] = -2 / 256
    make_net(tensors, "--report", "report.json")
    report = json.loads(Path("report.json").read_text())
    reach = [int(report["nnue"][f"accumulator_{end}"]) for end in ("min", "max")]
    assert reach == [-2 * 128, 127 + 127 * 10 + 5 * 3]
    clipped = {layer["name"]: int(layer["nnue"]["clipped"]) for layer in report["layers"]}
    assert (clipped["input.threats"], clipped["input.pawn_pairs"]) == (1, 0)


@each_format
def test_compensating_helps_where_inputs_are_correlated(make_net, engine):
    random = np.random.default_rng(2)
    inputs = (random.normal(size=(8000, 6)) @ random.normal(0, 0.1, (6, 64)) + 0.2).clip(0, 0.99)
    save_file({"inputs": np.float32(inputs), "stacks": np.arange(8000) % 8}, "sample.safetensors")
    tensors = checkpoint(engine, 64)
    tensors[f"{L1}.weight"] /= 3
    make_net(tensors, "--sample", "sample.safetensors", "--report", "report.json")
    figures = json.loads(Path("report.json").read_text())["nnue"]["evaluation"]
    assert int(figures["held_out"]) == 1000 and figures["error"] < 0.8 * figures["nearest_error"]
