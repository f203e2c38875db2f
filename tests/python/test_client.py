"""The package without a model: tensors, errors, signals, fork and output folders."""

import html
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import quantd


def per_block(**options):
    return {"rules": [{"match": ".*", "method": {"per_block": options}}]}


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.numpy(),
        lambda x: x.numpy().astype(">f2"),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.bfloat16().requires_grad_(),
        lambda x: x.T.contiguous().T,
        lambda x: OnlyDlpack(x.bfloat16()),
    ],
)
def test_arrays_of_every_kind_are_read_alike(session, convert):
    session.observe("a", convert(torch.tensor([[1.0, -2, 3], [0.5, 4, -6]])), moments=True)
    seen = session.statistics("a")
    assert (seen.min.tolist(), seen.max.tolist()) == ([0.5, -2, -6], [1, 4, 3])
    assert (seen.rows.tolist(), seen.sum.tolist()) == ([2, 2, 2], [1.5, 2, -3])


def test_one_tensor_goes_there_and_back_through_dlpack(client):
    weight = torch.tensor([[7.0, -3, 0, 1], [14, 2, -6, 0]], dtype=torch.bfloat16)
    report = client.quantize({"a.weight": weight}, per_block(group_size=4))
    codes = np.from_dlpack(report.artifact.tensors["a.weight"])
    assert codes.tolist() == [[7, -3, 0, 1], [7, 1, -3, 0]]
    assert report.layers["a"]["bytes_before"] == 16
    assert "exact" in str(report)
    assert torch.equal(torch.from_dlpack(client.dequantize(report.artifact)["a.weight"]), weight)


def test_clipping_counts_virtual_weights(client):
    weight, extra = np.float32([[1.5], [0]]), np.float32([[1]])
    clipped, figures = client.clip_weights(weight, {"role": "hidden"}, virtual_weight=extra)
    assert (clipped.numpy().tolist(), figures["clipped"]) == ([[63 / 64], [0]], 1)


def test_failures_come_as_the_familys_exceptions(client, session):
    with pytest.raises(quantd.NotFoundError, match='"a"'):
        session.statistics("a")
    with pytest.raises(quantd.InvalidInputError, match="channel 1 holds NaN"):
        session.observe("a", np.float32([1, np.nan]))
    with pytest.raises(quantd.InvalidInputError, match="is a list"):
        session.observe("a", [1.0])
    with pytest.raises(quantd.StateError, match="no statistics") as failure:
        session.quantize({"a.weight": np.ones((2, 2), np.float32)}, "smoothquant")
    assert failure.value.code == "FAILED_PRECONDITION"
    assert {writer["state"] for writer in session.writers()} == {"STATE_FINISHED"}


def test_lazy_tensors_are_loaded_once_and_their_failures_pass_through(client):
    loads = []

    def load():
        loads.append(1)
        return np.ones((1024, 1024), np.float32)

    client.quantize({"a.weight": quantd.LazyTensor(np.float32, (1024, 1024), load)}, "int8")
    assert len(loads) == 1
    with pytest.raises(quantd.InvalidInputError, match=r"declared as F32 \[2, 2\]"):
        client.quantize({"a.weight": quantd.LazyTensor(np.float32, (2, 2), load)}, "int8")
    with pytest.raises(ZeroDivisionError):
        client.quantize({"a.weight": quantd.LazyTensor("F32", (2, 2), lambda: 1 / 0)}, "int8")


def test_lazy_tensors_of_one_unit_may_be_loaded_into_one_buffer(client):
    values = np.random.default_rng(0).standard_normal((2, 16, 32), np.float32)
    scratch = np.empty_like(values[0])

    def into_scratch(weight):
        return quantd.LazyTensor(np.float32, weight.shape, lambda: np.add(weight, 0, out=scratch))

    options = {"units": [{"consumers": [{"layer": "a"}, {"layer": "b"}]}], "concurrency": 1}
    weights = {"a.weight": values[0], "b.weight": values[1]}
    want = client.quantize(weights, "nvfp4", **options).artifact.tensors
    lazy = {name: into_scratch(weight) for name, weight in weights.items()}
    got = client.quantize(lazy, "nvfp4", **options).artifact.tensors
    assert {name: each.data.tobytes() for name, each in got.items()} == {
        name: each.data.tobytes() for name, each in want.items()
    }


@pytest.fixture
def ctrl_c():
    """A job that a shell starts in the background ignores SIGINT, so Python installs no handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_wait_lets_other_threads_run_and_ends_on_ctrl_c(client, ctrl_c):
    session = client.session(expected_writers=1)
    interrupt = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    interrupt.start()
    with pytest.raises(KeyboardInterrupt):
        session.quantize({"a.weight": np.ones((2, 2), np.float32)}, "int8", writer_wait=600)
    assert session.writers() == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_spares_workers_and_refuses_those_that_use_the_client(session):
    with session.writer() as writer:
        rows = torch.ones(6, 2)
        for batch in torch.utils.data.DataLoader(
            rows, num_workers=2, multiprocessing_context="fork"
        ):
            writer.observe("a", batch)
        if (child := os.fork()) == 0:
            try:
                writer.observe("a", rows)
            except quantd.StateError as error:
                os._exit(0 if "spawn" in str(error) else 2)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert session.statistics("a").rows.tolist() == [6, 6]


def test_pytorch_is_optional():
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import numpy, quantd
client = quantd.connect(store="sqlite::memory:")
print(client.quantize({"a.weight": numpy.ones((2, 2), "f")}, "int8").totals["layers"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.fixture
def checkpoint(tmp_path):
    from safetensors.torch import save_file

    folder = tmp_path / "model"
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    names = ("l.q_proj", "l.k_proj", "l.o_proj")
    weights = {f"{name}.weight": torch.randn(8, 128, generator=generator) for name in names}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "toy"}')
    (folder / "tokenizer.json").write_text("{}")
    return folder


def test_a_folder_is_sharded_and_replaces_only_an_earlier_output(checkpoint, tmp_path):
    def quantize(output, *more):
        command = ["quantctl", "quantize", checkpoint, "-o", output, "--recipe", "w4a16", *more]
        errors = subprocess.run(command, capture_output=True, text=True).stderr
        return re.sub(r'.*unverified: .* no model of type "toy".*\n', "", errors)

    out = tmp_path / "out"
    assert quantize(out, "--max-shard-size", "600") == ""
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == 3
    assert quantize(out) == ""
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
    (out / "notes").write_text("mine")
    assert '"notes", which is no part of an earlier output' in quantize(out)
    assert "would replace the model" in quantize(checkpoint)
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]


def test_what_the_format_cannot_hold_is_refused_before_any_work(client, checkpoint, tmp_path):
    half = {"rules": [{"match": "l.q_proj", "method": {"per_block": {"group_size": 32}}}]}
    for recipe, message in [
        ("lpbq", "raw format"),
        (per_block(group_size=48), r"(?s)l\.o_proj.*l\.q_proj.*l\.k_proj"),
        (per_block(block_shape=[128, 128], format="fp8_e4m3"), r"l\.q_proj"),
        (half, 'fused.*"l.k_proj"'),
        (per_block(group_size=32, scale_type="f16"), 'weight\'s type.*"l.q_proj", "l.k_proj"'),
    ]:
        with pytest.raises(quantd.InvalidInputError, match=message):
            client.quantize(checkpoint, recipe, tmp_path / "out", dry_run=True)
    assert os.listdir(tmp_path) == ["model"]


def test_schemes_that_transformers_misreads_come_with_a_warning(client):
    def quantize(name, dtype, preset):
        weights = {f"{name}.weight": torch.ones(2, 32, dtype=dtype)}
        notes = client.quantize(weights, preset, format="compressed-tensors").data["warnings"]
        return [note for note in notes if "unverified" not in note]

    assert quantize("mlp.experts.0.w2", torch.bfloat16, "fp8") == []
    with pytest.warns(UserWarning, match="transformers cannot load.*no experts in NVFP4"):
        quantize("mlp.experts.0.w2", torch.bfloat16, "nvfp4")
    with pytest.warns(UserWarning, match="dtype=torch.bfloat16"):
        quantize("mlp.w2", torch.float16, "mxfp4")


def test_no_output_replaces_an_input_or_anothers_folder(client, checkpoint, tmp_path):
    weights = checkpoint / "model.safetensors"
    before = weights.read_bytes()
    with pytest.raises(quantd.InvalidInputError, match="would replace"):
        client.quantize(checkpoint, "int4", weights)
    other = shutil.copytree(checkpoint, tmp_path / "other")
    (other / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    with pytest.raises(quantd.InvalidInputError, match="no part of an earlier output"):
        client.quantize(checkpoint, "w4a16", other)
    assert weights.read_bytes() == (other / "model.safetensors").read_bytes() == before


def test_units_that_split_fused_layers_come_with_a_warning(client, checkpoint, tmp_path):
    units = [{"consumers": [{"layer": "l.q_proj"}]}]
    with pytest.warns(UserWarning) as warned:
        client.quantize(checkpoint, "nvfp4", tmp_path / "out", units=units)
    assert any("vLLM may fuse" in str(warning.message) for warning in warned)


def test_a_daemon_thread_inside_a_call_does_not_spoil_the_exit():
    script = """
import threading, time, quantd
client = quantd.connect(store="sqlite::memory:")
def ask():
    while True:
        client.info()
threading.Thread(target=ask, daemon=True).start()
time.sleep(0.2)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_a_report_is_a_page_in_files_and_notebooks(client, tmp_path):
    model = {'<b>"a".weight': np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)}
    report = client.quantize(model, "int8", min_sqnr=30)
    report.save(tmp_path / "report.html")
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text()) == report.data
    page = (tmp_path / "report.html").read_text()
    assert '\\u003cb>\\"a\\"' in page
    frame = re.fullmatch(r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', report._repr_html_())
    assert html.unescape(frame[1]) == page

    with pytest.raises(quantd.StateError, match="below 80 dB"):
        client.quantize(model, "int8", tmp_path / "out.safetensors", min_sqnr=80)
    assert not (tmp_path / "out.safetensors").exists()


def test_histograms_go_in_and_out(session):
    session.observe("a", np.array([[1, -1], [0, 2]], np.float32), histogram=True)
    with session.writer() as writer:
        writer.observe_statistics("a", session.statistics("a"))
    counts = session.statistics("a").histogram
    assert {bin: counts[bin] for bin in counts.nonzero()[0]} == {0: 2, 0x3F80: 4, 0x4000: 2}


def test_units_in_flight_change_nothing_and_load_each_tensor_once(client):
    weights = np.random.default_rng(0).normal(size=(12, 600, 1024)).astype(np.float32)
    results = []
    for concurrency in (1, 4):
        loads, seen = [], []

        def lazy(index, loads=loads):
            return quantd.LazyTensor(
                "F32", (600, 1024), lambda: loads.append(index) or weights[index]
            )

        report = client.quantize(
            {f"{index}.weight": lazy(index) for index in range(12)},
            "int4",
            concurrency=concurrency,
            progress=lambda done, total, seen=seen: seen.append(done / total),
        )
        assert sorted(loads) == list(range(12)) and seen == sorted(seen) and seen[-1] == 1
        codes = {name: tensor.data.tobytes() for name, tensor in report.artifact.tensors.items()}
        results.append((report.data, codes))
    assert results[0] == results[1]
    with pytest.raises(quantd.InvalidInputError, match="concurrency is 0"):
        client.quantize({"a.weight": weights[0]}, "int4", concurrency=0)


def test_one_alias_and_a_units_file_are_not_taken_letter_by_letter(session, tmp_path):
    session.observe("q", np.ones(2, np.float32), aliases="k_proj")
    assert session.entries()[0]["aliases"] == ["k_proj"]
    (tmp_path / "units.json").write_text('{"units": [{"consumers": [{"layer": "q"}]}]} // One.')
    session.set_units(str(tmp_path / "units.json"))
    assert session.units() == [{"consumers": [{"layer": "q"}]}]
