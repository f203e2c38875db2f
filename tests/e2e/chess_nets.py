"""Debian's Stockfish 15.1, positions from it, and the trainer's forward pass for its nets."""

import random
import re
import shutil
import subprocess

import numpy as np

PROGRAM = shutil.which("stockfish") or "/usr/games/stockfish"
FEATURES = 22528
L1 = "layer_stacks.l1.linear"
FACTORIZER = "layer_stacks.l1.factorized_linear"
DENSE_SCALES = {L1: 64, "layer_stacks.l2.linear": 64, "layer_stacks.output.linear": 9600 / 127}


def stockfish(*commands):
    script = "".join(f"{command}\n" for command in (*commands, "quit"))
    return subprocess.run([PROGRAM], input=script, capture_output=True, text=True, timeout=600)


def engine_evaluations(net, positions):
    """In pawns, from White's side."""
    turns = [line for fen in positions for line in (f"position fen {fen} - - 0 1", "eval")]
    output = stockfish(f"setoption name EvalFile value {net}", *turns).stdout
    return [float(x) for x in re.findall(r"NNUE evaluation +([-+][0-9.]+) \(white side\)", output)]


def played_positions(count, seed, plies=160):
    """From quick games of the engine against itself, often by its second or third choice."""
    choose, positions = random.Random(seed), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([PROGRAM], **pipes) as engine:

        def ask(command, last):
            engine.stdin.write(command + "\n")
            lines = [engine.stdout.readline()]
            while lines[-1] and not lines[-1].startswith(last):
                lines.append(engine.stdout.readline())
            return "".join(lines)

        ask("setoption name MultiPV value 3\nsetoption name Use NNUE value false\nisready", "ready")
        while len(positions) < count:
            place = "startpos"
            for ply in range(plies):
                moves = re.findall(r" pv (\w+)", ask(f"position {place}\ngo depth 1", "bestmove"))
                if not moves:
                    break
                move = choose.choice(moves) if ply < 12 or choose.random() < 0.25 else moves[0]
                shown = ask(f"position {place} moves {move}\nd", "Checkers")
                fen = re.search("Fen: (.*)", shown)[1]
                place = f"fen {fen}"
                if ply > 6 and not re.search(r"Checkers: \w", shown):  # `eval` skips checks.
                    positions.append(" ".join(fen.split()[:2]))
        engine.stdin.write("quit\n")
    return positions[:count]


def active_rows(pieces, white):
    """The real and the virtual rows that one side sees."""
    king = next(square for square, piece in pieces.items() if piece == "kK"[white])
    flip = (7 if king % 8 < 4 else 0) ^ (0 if white else 56)
    bucket = 4 * (7 - (king ^ flip) // 8) + 7 - (king ^ flip) % 8
    real, virtual = [], []
    for square, piece in pieces.items():
        plane = 2 * "pnbrqk".index(piece.lower()) + (piece.isupper() != white)
        real.append(704 * bucket + 64 * min(plane, 10) + (square ^ flip))
        virtual.append(FEATURES + 64 * plane + (square ^ flip))
    return real, virtual


def pieces_of(fen):
    board = re.sub(r"\d", lambda empty: "." * int(empty[0]), fen.split()[0]).replace("/", "")
    return {index ^ 56: piece for index, piece in enumerate(board) if piece != "."}


def transformed(tensors, fen):
    """What the dense layers are given, the index of their stack, and the PSQT value."""
    pieces, white = pieces_of(fen), fen.endswith("w")
    stack, weight = (len(pieces) - 1) // 4, tensors["input.weight"]
    sides = []
    for side in (white, not white):
        real, virtual = active_rows(pieces, side)
        sides.append(
            weight[real + virtual * (len(weight) > FEATURES)].sum(0) + tensors["input.bias"]
        )
    x = np.concatenate([side[:-8].clip(0, 1).reshape(2, -1).prod(0) for side in sides]) * 127 / 128
    return x, stack, (sides[0] - sides[1])[-8:][stack] / 2


def float_evaluation(tensors, fen, engine_inputs=False):
    """The trainer's forward pass, with nothing coalesced. In pawns, from White's side."""
    x, stack, psqt = transformed(tensors, fen)
    x = on_the_grid(x) if engine_inputs else x

    def dense(name, x):
        weight = tensors[f"{name}.weight"].reshape(8, -1, len(x))[stack]
        return weight @ x + tensors[f"{name}.bias"].reshape(8, -1)[stack]

    y = dense(L1, x) + tensors[f"{FACTORIZER}.weight"] @ x + tensors[f"{FACTORIZER}.bias"]
    x = np.concatenate([y[:15] ** 2 * 127 / 128, y[:15]]).clip(0, 1)
    x = dense("layer_stacks.l2.linear", x).clip(0, 1)
    value = dense("layer_stacks.output.linear", x)[0] + y[15] + psqt
    return value * 600 / 361 * (1 if fen.endswith("w") else -1)


def on_the_grid(x):
    """As the engine's transformer gives it, if that has the same weights."""
    return np.floor(x * 127 + 1e-3) / np.float32(127)


def sample_of(tensors, positions, engine_inputs=False):
    inputs, stacks, _ = zip(*(transformed(tensors, fen) for fen in positions), strict=True)
    inputs = np.float32(inputs)
    return {"inputs": on_the_grid(inputs) if engine_inputs else inputs, "stacks": np.int64(stacks)}


def move_dense_weights_off_the_grid(tensors, seed):
    """Makes a dequantized net a float checkpoint that rounds to it."""
    draw = np.random.default_rng(seed)
    for name, scale in DENSE_SCALES.items():
        weight = tensors[f"{name}.weight"]
        weight += np.float32(draw.uniform(-0.5, 0.5, weight.shape) / scale)
        weight.clip(-127 / scale, 127 / scale, out=weight)


def checkpoint(l1=40, rows=FEATURES + 768):
    random = np.random.default_rng(l1)
    shapes = {
        "input.weight": (rows, l1 + 8),
        "input.bias": (l1 + 8,),
        f"{L1}.weight": (128, l1),
        f"{L1}.bias": (128,),
        f"{FACTORIZER}.weight": (16, l1),
        f"{FACTORIZER}.bias": (16,),
        "layer_stacks.l2.linear.weight": (256, 30),
        "layer_stacks.l2.linear.bias": (256,),
        "layer_stacks.output.linear.weight": (8, 32),
        "layer_stacks.output.linear.bias": (8,),
    }
    return {
        name: random.uniform(-0.5, 0.5, shape).astype(np.float32) for name, shape in shapes.items()
    }
