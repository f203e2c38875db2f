"""Under torchrun: two ranks on the CPU with a server of their own, and one on --device."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import distributed_worker as worker
import one_rank_worker
import pytest
import sequential_worker
import torch
from checkpoints import distance, files, load, logits, quantized_layers, tensors
from models import batches, tiny

import quantd

pytestmark = pytest.mark.ranks


def torchrun(count, *arguments, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([*command, *arguments], env=os.environ | variables) as process:
        try:
            assert process.wait(timeout=600) == 0, "see the captured stderr"
        finally:
            process.terminate()  # Not kill, which would leave the ranks behind.


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    log = folder / "log"
    program = shutil.which("quantd")
    assert program, "quantd is not on the PATH"
    command = [program, "--listen", "127.0.0.1:0", "--store", f"sqlite:{folder}/db"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            while True:
                events = map(json.loads, log.read_text().split("\n")[:-1])
                if serving := [event for event in events if event["event"] == "serving"]:
                    break
                assert process.poll() is None, log.read_text()
                time.sleep(0.01)
            yield serving[0]["address"]
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def ranks(address, tmp_path_factory):
    """The folder that the two ranks wrote to."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(2, worker.__file__, address, folder, CUDA_VISIBLE_DEVICES="")
    return folder


@pytest.fixture(scope="module")
def alone(address, tmp_path_factory):
    """The checkpoint of one process that saw all the batches."""
    folder, model = tmp_path_factory.mktemp("alone"), tiny("llama")
    # As many as a rank has, since sums depend on how they are split.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        session = quantd.connect(address).session()
        worker.calibrate(session, model, batches(worker.BATCHES))
    finally:
        torch.set_num_threads(threads)
    session.quantize(model, worker.RECIPE, output=folder)
    return folder


@pytest.fixture
def seen(ranks):
    return [json.loads((ranks / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_with_half_of_the_batches_write_the_same_bytes(ranks, alone, kind):
    assert files(ranks / kind) == files(alone)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp"])
def test_every_row_counts_once(address, ranks, kind):
    rows = sum(int(batch["attention_mask"].sum()) for batch in batches(worker.BATCHES))
    session = quantd.connect(address).session(kind)
    layers = quantized_layers(ranks / kind)
    assert len(layers) == 14
    for layer in layers:
        width = 256 if layer.endswith("down_proj") else 128
        assert session.statistics(layer).rows.tolist() == [rows] * width, layer


@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_a_sharded_export_loads_and_every_rank_has_its_report(ranks, seen, kind):
    assert distance(logits(load(ranks / kind)), logits(tiny("llama"))) < 0.1
    assert seen[0][kind] == seen[1][kind]
    assert len(seen[1][kind]["layers"]) == 14


def test_tensor_parallel_scales_differ_only_by_the_order_of_sums(ranks, alone):
    got, want = tensors(ranks / "tp"), tensors(alone)
    assert got.keys() == want.keys()
    for name in want:
        if want[name].is_floating_point():
            torch.testing.assert_close(got[name], want[name], rtol=1e-4, atol=0)


@pytest.mark.parametrize(("kind", "name"), [("tp-w4a16", "llama"), ("fsdp-moe", "moe")])
def test_gathered_weights_are_the_whole_models(client, ranks, tmp_path, kind, name):
    client.quantize(tiny(name), "w4a16", output=tmp_path)
    assert files(ranks / kind) == files(tmp_path)


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ("before", "96"),
        ("midway", "layers.1.mlp.down_proj"),
        ("stages", "different tensors"),
        ("emulate", "sharded model cannot be emulated"),
    ],
)
def test_every_rank_raises_the_same_error(ranks, seen, when, words):
    assert seen[0][when] == seen[1][when]
    kind, code, message = seen[1][when]
    assert (kind, code) == ("InvalidInputError", "INVALID_ARGUMENT")
    assert words in message
    assert not list(ranks.glob("no/*"))


def test_followers_hear_from_rank_0_while_it_is_busy(seen):
    assert [each["slow"] for each in seen] == [None, None]


def test_one_rank_on_the_device_writes_the_bytes_of_the_whole_model(device, tmp_path):
    torchrun(1, one_rank_worker.__file__, device.type, tmp_path, NCCL_DEBUG="WARN")
    got, want = tensors(tmp_path / "sharded"), tensors(tmp_path / "whole")
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []
    assert files(tmp_path / "sharded") == files(tmp_path / "whole")
    assert len(quantized_layers(tmp_path / "sharded")) == 14


def test_two_ranks_share_a_run_block_by_block(client, tmp_path):
    for name in sequential_worker.RUNS:
        tiny(name).save_pretrained(tmp_path / name)
    torchrun(2, sequential_worker.__file__, tmp_path, CUDA_VISIBLE_DEVICES="")
    for name, recipe in sequential_worker.RUNS.items():
        data = sequential_worker.DATA
        alone = client.quantize_sequentially(tmp_path / name, data, recipe, tmp_path / "alone")
        first, second = (json.loads((tmp_path / f"{name}-{r}.json").read_text()) for r in (0, 1))
        assert first == second
        shared, single = load(tmp_path / f"{name}-ranks"), load(tmp_path / "alone")
        # Only the first block has the same inputs in both: a code in it may round the other way.
        for key, bias in shared.named_parameters():
            if ".layers.0." in key and key.endswith(".bias"):
                torch.testing.assert_close(bias, single.get_parameter(key))
        ours = quantd.Report(first).layers
        for figure in (lambda x: int(x["rows_observed"]), lambda x: x["output"]["noise"]):
            got, want = (sum(map(figure, each.values())) for each in (ours, alone.layers))
            assert got == pytest.approx(want, rel=0.01)
        floats = logits(tiny(name))
        assert distance(logits(shared), floats) < 1.2 * distance(logits(single), floats)
    assert files(tmp_path / "llama-resumed") == files(tmp_path / "llama-ranks")


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "3", "SLURM_NTASKS": "4"},
        {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "SLURM_PROCID": "0"},
    ],
    ids=["srun", "mpirun"],
)
def test_a_writer_is_named_for_its_job_and_rank_and_shows_its_last_activity(address, variables):
    session = quantd.connect(address).session()
    program = (
        "import quantd, sys; quantd.connect(sys.argv[1]).session(sys.argv[2]).writer().finish()"
    )
    environment = os.environ | variables | {"SLURM_JOB_ID": "77"}
    started = time.time()
    command = [sys.executable, "-c", program, address, session.name]
    subprocess.run(command, env=environment, check=True)
    (writer,) = session.writers()
    assert writer["name"].startswith("77/3/")
    assert started - 1 < datetime.fromisoformat(writer["active_time"]).timestamp() <= time.time()


def test_ranks_that_are_restarted_need_no_operator_and_count_once(address):
    torchrun(2, "--max-restarts=1", Path(__file__).with_name("restarted_worker.py"), address)
    session = quantd.connect(address).session("restarted")
    weights = {"a.weight": torch.ones(2, 2)}
    result = session.quantize(weights, {"rules": [{"match": "a", "method": {"smoothquant": {}}}]})
    calibration = result.data["calibration"]
    assert int(calibration["writers"]) == 2
    assert ["died" in each for each in calibration["warnings"]] == [True, False]
    statistics = session.statistics("a")
    assert (statistics.rows[0], statistics.min[0], statistics.max[0]) == (4, 0, 11)
    writers = session.writers()
    assert sorted(each["name"].split("/")[1] for each in writers) == ["0", "0", "1", "1"]
    assert {each["host"] for each in writers} == {socket.gethostname()}
