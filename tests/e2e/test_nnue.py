"""Stockfish nets, with Debian's Stockfish 15.1 as the consumer."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from chess_nets import (
    FACTORIZER,
    FEATURES,
    L1,
    checkpoint,
    engine_evaluations,
    float_evaluation,
    move_dense_weights_off_the_grid,
    pieces_of,
    played_positions,
    sample_of,
    stockfish,
)
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

# Both sides to move, kings on either wing, and every one of the eight stacks.
POSITIONS = [
    "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w",
    "r1bqk2r/pppp1ppp/2n2n2/2b1p3/2B1P3/2N2N2/PPPP1PPP/R1BQK2R b",
    "2kr3r/ppp2ppp/2n1bn2/4p3/4P3/2N1BN2/PPP2PPP/R4RK1 w",
    "r4rk1/pp3ppp/2p1bn2/8/3P4/2NB4/PP3PPP/2KR3R b",
    "r4rk1/pp3ppp/2p1b3/8/3P4/2N5/PP3PPP/2KR3R b",
    "3r2k1/pp3ppp/8/3p4/8/2N5/PP3PPP/3R2K1 w",
    "8/pp3kp1/2n4p/8/3B4/1P4P1/P4PKP/8 b",
    "8/5pk1/6p1/7p/R6P/6P1/r4PK1/8 w",
    "8/8/2k5/1p1p4/1P1P4/2K2N2/8/8 b",
    "8/1k6/8/8/4P3/4K3/8/8 w",
    "1k6/8/8/8/8/8/1r6/5R1K b",
]


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    net = tmp_path_factory.mktemp("net") / "official.nnue"
    stockfish(f"export_net {net}")
    return net


def test_the_engines_own_net_comes_back_byte_for_byte(quantctl, server, official):
    quantctl("dequantize", official, "-o", "floats.safetensors")
    done = quantctl("quantize", "floats.safetensors", "--recipe", "nnue", "-o", "again.nnue")
    assert Path("again.nnue").read_bytes() == official.read_bytes()
    assert "Stockfish 15.1, L1 1024" in done.stdout and not done.stderr

    # And by way of LEB128, through a server.
    remote = ["--server", server.address]
    nnue = ["--recipe", "nnue", *remote, "--engine"]
    done = quantctl("quantize", "floats.safetensors", *nnue, "16", "-o", "small.nnue")
    assert "the engine 15.1 fits" in done.stderr
    assert Path("small.nnue").stat().st_size < 0.7 * official.stat().st_size
    quantctl("dequantize", "small.nnue", "-o", "floats.safetensors", *remote)
    quantctl("quantize", "floats.safetensors", *nnue, "15.1", "-o", "again.nnue")
    assert Path("again.nnue").read_bytes() == official.read_bytes()


def test_the_engine_evaluates_a_factorized_checkpoint_as_the_floats_do(
    quantctl, make_net, official
):
    # The real net's weights, moved off the grid, and with random parts in the factors.
    quantctl("dequantize", official, "-o", "floats.safetensors")
    tensors = load_file("floats.safetensors")
    random = np.random.default_rng(0)
    shared = random.normal(0, 0.2, (768, 1032)).astype(np.float32)
    weight = tensors["input.weight"].reshape(32, 704, 1032)
    weight += random.uniform(-0.5 / 127, 0.5 / 127, (704, 1032)).astype(np.float32)
    for bucket in range(32):
        rows = np.r_[:640, 704:768]
        rows[640 + 63 - 8 * (bucket // 4) - bucket % 4] -= 64
        weight[bucket] -= shared[rows]
    tensors["input.weight"] = np.concatenate([weight.reshape(FEATURES, 1032), shared])
    for role in ("weight", "bias"):
        factor = tensors[f"{FACTORIZER}.{role}"]
        factor += random.normal(0, 0.2, factor.shape).astype(np.float32)
        tensors[f"{L1}.{role}"] -= np.concatenate([factor] * 8)
    wanted = [float_evaluation(tensors, fen) for fen in POSITIONS]
    assert {(len(pieces_of(fen)) - 1) // 4 for fen in POSITIONS} == set(range(8))

    make_net({f"model.{name}": tensor for name, tensor in tensors.items()}, "--engine", "15.1")
    # The engine's shifts round down, which the float model does not.
    np.testing.assert_allclose(engine_evaluations("net.nnue", POSITIONS), wanted, atol=0.15)

    make_net({**tensors, "input.weight": tensors["input.weight"][:FEATURES]}, "--engine", "15.1")
    assert np.abs(np.subtract(engine_evaluations("net.nnue", POSITIONS), wanted)).mean() > 1
    Path("net.nnue").write_bytes(official.read_bytes()[:-1])
    assert engine_evaluations("net.nnue", POSITIONS) == []


def test_compensated_rounding_brings_the_engine_nearer_to_the_floats(quantctl, make_net, official):
    quantctl("dequantize", official, "-o", "floats.safetensors")
    tensors = load_file("floats.safetensors")
    move_dense_weights_off_the_grid(tensors, seed=0)
    # Openings, so that two stacks get most of them.
    seen, unseen = played_positions(5000, 0, plies=30), played_positions(600, 1, plies=30)
    save_file(sample_of(tensors, seen), "sample.safetensors")
    wanted = [float_evaluation(tensors, fen) for fen in unseen]

    def centipawns(net):
        return 100 * np.abs(np.subtract(engine_evaluations(net, unseen), wanted)).mean()

    make_net(tensors, "--engine", "15.1", "--report", "nearest.json", output="nearest.nnue")
    options = ["--engine", "15.1", "--sample", "sample.safetensors", "--report", "report.json"]
    done = make_net(tensors, *options)
    assert centipawns("net.nnue") < 0.7 * centipawns("nearest.nnue")
    assert "stacks 0, 1, 2, 3" in done.stderr and "centipawns" in done.stdout

    report, nearest = (
        json.loads(Path(f"{name}.json").read_text()) for name in ("report", "nearest")
    )
    figures = report["nnue"]["evaluation"]
    assert figures["error"] == pytest.approx(centipawns("net.nnue"), rel=0.25)
    assert figures["nearest_error"] == pytest.approx(centipawns("nearest.nnue"), rel=0.25)
    assert report["layers"][1]["noise"] > nearest["layers"][1]["noise"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stacks": None}, 'has no tensor "stacks"'),
        ({"inputs": np.zeros((16, 5), np.float32)}, "[positions, 4]"),
        ({"inputs": np.full((16, 4), 127, np.float32)}, "in the trainer's units"),
        ({"inputs": np.full((16, 4), np.nan, np.float32)}, "position 0 has the input nan"),
        ({"stacks": np.zeros(15, np.int64)}, '"stacks" is I64 [15]'),
        ({"stacks": np.arange(16, dtype=np.int32)}, "position 8 has no stack"),
    ],
)
def test_bad_samples_are_refused(make_net, changes, message):
    sample = {"inputs": np.zeros((16, 4), np.float32), "stacks": np.zeros(16, np.int64)} | changes
    save_file({name: x for name, x in sample.items() if x is not None}, "sample.safetensors")
    assert message in make_net(checkpoint(4), "--sample", "sample.safetensors", status=1).stderr
    assert not Path("net.nnue").exists()


def test_both_generations_of_names_give_one_net(make_net):
    tensors = checkpoint()
    make_net(tensors, output="new.nnue")
    older = {
        "module.model." + name.replace(".factorized_linear", "_fact").replace(".linear", ""): tensor
        for name, tensor in tensors.items()
    }
    done = make_net({**older, "step": np.array(3)}, output="old.nnue")
    assert Path("old.nnue").read_bytes() == Path("new.nnue").read_bytes()
    assert '"step", have no place' in done.stderr


@pytest.mark.parametrize(
    ("l1", "engine", "hashes"),
    [
        (128, "17.1", (0x1C103C92, 0x7F234DB8, 0x6333712A)),
        (1536, "16", (0x1C102B72, 0x7F2340B8, 0x63336BCA)),
    ],
)
def test_newer_engines_get_their_hashes_and_leb128(make_net, quantctl, l1, engine, hashes):
    tensors = {name: np.zeros_like(x) for name, x in checkpoint(8, FEATURES).items()}
    for name, shape in [("input.weight", (FEATURES, l1 + 8)), ("input.bias", l1 + 8)]:
        tensors[name] = np.zeros(shape, np.float32)
    for name, rows in [(L1, 128), (FACTORIZER, 16)]:
        tensors[f"{name}.weight"] = np.zeros((rows, l1), np.float32)
    tensors["input.bias"][:7] = np.array([0, -1, 63, 64, -64, -65, -32768]) / 127
    make_net(tensors, "--engine", engine, "--description", "né\\t")
    values = bytes.fromhex("00 7F 3F C000 40 BF7F 80807E").ljust(l1 + 4, b"\0")
    start = struct.pack("<3I5sI", 0x7AF32F20, hashes[0], 5, "né\\t".encode(), hashes[1])
    net = Path("net.nnue").read_bytes()
    assert net.startswith(start + b"COMPRESSED_LEB128" + struct.pack("<I", len(values)) + values)
    stack = 4 + 4 * (16 + 32 + 1) + 16 * l1 + 32 * 32 + 32
    assert net[-stack:] == struct.pack("<I", hashes[2]).ljust(stack, b"\0")

    quantctl("dequantize", "net.nnue", "-o", "back.safetensors")
    with safe_open("back.safetensors", "np") as back:
        assert back.metadata()["quantd.nnue.engine"] == engine
        assert {name: back.get_tensor(name).shape for name in back.offset_keys()} == {
            name: tensor.shape for name, tensor in tensors.items()
        }
    quantctl("quantize", "back.safetensors", "--recipe", "nnue", "-o", "again.nnue")
    assert Path("again.nnue").read_bytes() == net


def test_the_report_has_clipping_and_the_worst_accumulator(make_net):
    tensors = checkpoint(l1=2, rows=FEATURES)
    tensors["input.weight"][:] = tensors["input.bias"][:] = 0
    bucket = tensors["input.weight"].reshape(32, 11, 64, 10)[5]  # Its king is on g7.
    bucket[:, :40, 0] = 4  # Only 31 of these squares can be filled,
    bucket[3, 0, 0] = 6  # each with one piece,
    bucket[:10, 54, 0] = 100  # and none but the king's own stands on its square.
    bucket[10, 54, 0] = 2
    bucket[4, 7, 1] = -3
    tensors["input.bias"][:2] = [1, -1]
    tensors[f"{L1}.weight"][17, 0] = tensors[f"{FACTORIZER}.weight"][1, 0] = 1.25

    done = make_net(tensors, "--report", "report.json")
    report = json.loads(Path("report.json").read_text())
    assert report["nnue"].pop("engine") == "17.1"
    assert {name: int(value) for name, value in report["nnue"].items()} == {
        "l1": 2,
        "accumulator_min": -4 * 127,
        "accumulator_max": (1 + 2 + 6 + 30 * 4) * 127,
        "accumulator_limit": 16383,
    }
    assert "accumulators" not in done.stderr
    assert [int(layer["nnue"]["clipped"]) for layer in report["layers"]] == [0, 1, 0, 0]
    assert "layer_stacks.l1: 1 of 256 weights to +-1.984, by up to 0.516" in done.stdout

    tensors["input.bias"][0] += 1 / 127
    assert "beyond the 16383 that Stockfish 17.1 holds" in make_net(tensors).stderr
    assert "accumulators" not in make_net(tensors, "--engine", "16.1").stderr


def test_the_raw_format_holds_the_same_net(make_net, quantctl):
    make_net(checkpoint())
    make_net(checkpoint(), output="raw.safetensors")
    for source in ("net.nnue", "raw.safetensors"):
        quantctl("dequantize", source, "-o", f"{source}.safetensors")
    np.testing.assert_equal(
        *map(load_file, ["net.nnue.safetensors", "raw.safetensors.safetensors"])
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input.features.0.weight": (4, 4)}, '"input.features.0.weight" has shape [4, 4]'),
        ({"input.weight": (66864 + FEATURES, 12)}, "a development version"),
        ({"input.weight": (41024, 12)}, "as with other features"),
        ({"layer_stacks.l2.linear.weight": (256, 62)}, "where this net needs [256, 30]"),
        ({"layer_stacks.l3.linear.weight": (2, 2)}, "has no place in a net"),
        ({"ema.layer_stacks.l1.weight": (2, 2)}, "several networks"),
        ({"input.bias": None}, '"input.bias" is missing'),
    ],
)
def test_other_checkpoints_are_refused_by_name(make_net, changes, message):
    tensors = checkpoint(4) | {name: np.zeros(s or (), np.float32) for name, s in changes.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if changes.get(name, True)}
    assert message in make_net(tensors, status=1).stderr
    assert not Path("net.nnue").exists()


def test_values_and_options_that_do_not_fit_are_refused(make_net, quantctl):
    tensors = checkpoint(4)
    assert "choose one of Stockfish 15.1" in make_net(tensors, "--engine", "14", status=1).stderr
    assert (
        "loads no net with HalfKAv2_hm" in make_net(tensors, "--engine", "sfnnv16", status=1).stderr
    )
    done = make_net(tensors, "--engine", "16", output="a.safetensors", status=1)
    assert "are for nets" in done.stderr
    done = quantctl("quantize", "trainer.safetensors", "--recipe", "int8", "-o", "a.nnue", status=1)
    assert "only the method nnue" in done.stderr
    tensors["input.weight"][[0, FEATURES], 0] = 150
    assert "do not fit I16" in make_net(tensors, status=1).stderr
    assert not Path("net.nnue").exists()


def test_other_and_damaged_nets_are_refused_by_name(make_net, quantctl):
    make_net(checkpoint(4), "--description", "")
    net = Path("net.nnue").read_bytes()

    def with_word(offset, word):
        return net[:offset] + struct.pack("<I", word) + net[offset + 4 :]

    for contents, message in [
        (with_word(0, 0x6A448AFA), "another architecture (version 6A448AFA"),
        (with_word(0, 0x7AF32F16), "an older Stockfish"),
        (with_word(12, 0x8F2344B8), "another architecture"),
        (with_word(4, 0x1C102EF2), "another architecture"),
        (with_word(8, 0xFFFFFFFF), "bytes early"),
        (with_word(33, 2), "input.bias is not valid LEB128"),
        (with_word(37, 0xFFFFFFFF), "input.bias is not valid LEB128"),
        (net[:-1], "1 bytes early"),
        (net + b"\0", "1 bytes follow its end"),
        (b"<html>Not found</html>", "not a Stockfish net"),
    ]:
        Path("bad.nnue").write_bytes(contents)
        done = quantctl("dequantize", "bad.nnue", "-o", "out.safetensors", status=1)
        assert message in done.stderr
    done = quantctl("dequantize", "net.nnue", "-o", "out.ckpt", status=1)
    assert "writes safetensors, not .ckpt" in done.stderr
