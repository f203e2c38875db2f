"""Measures, in Stockfish 15.1, the error that rounding a net's dense layers adds to its evaluation.

The float checkpoint is the engine's own net, with each dense weight moved by up to half a step. Its
transformer stays on the grid, and the float evaluation starts from that one's outputs as the engine
has them, so all of the error is the dense layers'. The positions are from two sets of games.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import quantd

sys.path.insert(0, str(Path(__file__).parent.parent / "e2e"))
import chess_nets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, nargs="+", default=[10_000, 100_000], help="sizes")
    parser.add_argument("--unseen", type=int, default=10_000)
    options = parser.parse_args()
    seen = chess_nets.played_positions(max(options.sample), seed=1)
    unseen = chess_nets.played_positions(options.unseen, seed=2)
    with tempfile.TemporaryDirectory() as folder:
        client = quantd.connect(store=f"sqlite:{folder}/store")
        net, floats, sample = (
            f"{folder}/{name}" for name in ("a.nnue", "floats.safetensors", "sample.safetensors")
        )
        chess_nets.stockfish(f"export_net {net}")
        client.dequantize(net, floats)
        tensors = load_file(floats)
        chess_nets.move_dense_weights_off_the_grid(tensors, seed=1)
        wanted = [chess_nets.float_evaluation(tensors, fen, engine_inputs=True) for fen in unseen]
        print("| Positions in the sample | Mean error, centipawns | As reported |\n|---|---|---|")
        for size in (0, *options.sample):
            if size:
                save_file(chess_nets.sample_of(tensors, seen[:size], engine_inputs=True), sample)
            report = client.quantize(
                tensors, "nnue", net, engine="15.1", sample=sample if size else None
            )
            error = np.abs(np.subtract(chess_nets.engine_evaluations(net, unseen), wanted)).mean()
            reported = report.data["nnue"].get("evaluation", {}).get("error", np.nan)
            print(f"| {size} | {100 * error:.2f} | {reported:.2f} |", flush=True)


if __name__ == "__main__":
    main()
