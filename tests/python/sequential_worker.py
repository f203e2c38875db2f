"""One rank of runs that go block by block: FOLDER, which has the models and gets the outputs."""

import json
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from models import batches
from test_trained_scales import recipe

import quantd

DATA = batches(9)
RUNS = {
    "llama": "w4a16-best",
    # With no folds, a step of experts has units that the ranks can divide.
    "moe": "fp8",
    # Smoothing a ReLU's nearly dead channel can magnify the last bit of a sum into 15% of a scale.
    "opt": recipe("w8a8", shift_inputs=True, transforms=[]),
}


def main(folder):
    dist.init_process_group("gloo")
    client, rank = quantd.connect(store="sqlite::memory:", backend="cpu"), dist.get_rank()

    def run(name, output, data=DATA, **options):
        return client.quantize_sequentially(
            folder / name, data, RUNS[name], folder / output, distributed=True, **options
        )

    for name in RUNS:
        (folder / f"{name}-{rank}.json").write_text(json.dumps(run(name, f"{name}-ranks").data))

    def fail(done, total):
        if done:
            raise OSError("rank 0 has failed")

    with pytest.raises(OSError, match="rank 0 has failed"):
        run("llama", "llama-resumed", progress=fail)
    run("llama", "llama-resumed")
    with pytest.raises(quantd.InvalidInputError, match="differ in the batches"):
        run("llama", "nothing", DATA[rank::2])
    with pytest.raises(quantd.InvalidInputError, match="differ in the options"):
        run("llama", "nothing", group_size=32 << rank)
    with pytest.raises(quantd.InvalidInputError, match="2 ranks cannot share 1"):
        run("llama", "nothing", DATA[:1])
    dist.barrier()  # PyTorch aborts if it exits while gloo is freeing an earlier call's tensors.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
