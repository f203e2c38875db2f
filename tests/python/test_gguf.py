"""GGUF files, with llama.cpp as their judge."""

import functools
import re
import shutil
import struct
import subprocess
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from gguf_models import CONTEXT, keys_in, small, types_in, values_in, write
from safetensors.torch import save_file

import quantd

TEXT = Path(__file__).parents[2] / "LICENSE"
MIXES = subprocess.check_output(["quantctl", "presets"], text=True).splitlines()[-1].split()
SHAPES = {
    "gpt2": {"kind": "gpt2"},
    "llama": {"kind": "llama"},
    "experts": {"kind": "mixtral"},
    "deep": {"kind": "llama", "blocks": 16, "num_key_value_heads": 1, "intermediate_size": 32},
    "deep gpt2": {"kind": "gpt2", "blocks": 16, "width": 32},
    "narrow": {"kind": "llama", "width": 96, "tie_word_embeddings": True},
    "ragged": {"kind": "llama", "width": 96, "intermediate_size": 48},
    "eight experts": {"kind": "mixtral", "num_local_experts": 8, "blocks": 1},
}


class Files:
    def __init__(self, folder):
        self.folder = folder
        self.model, self.imatrix, self.judge = map(
            functools.cache, (self._model, self._imatrix, self._judge)
        )

    def _model(self, shape):
        return write(small(**SHAPES[shape]), self.folder / f"{shape}.gguf")

    def _imatrix(self, shape, form="gguf"):
        path = self.folder / f"{shape}-imatrix.{form}"
        flags = ["-f", TEXT, "-c", CONTEXT, "-b", CONTEXT, "--chunks", 8, "--no-ppl", "-t", 1]
        llama_cpp.run(
            "imatrix", "-m", self.model(shape), *flags, "--output-format", form, "-o", path
        )
        return path

    def _judge(self, shape):
        return llama_cpp.Judge(self.model(shape), TEXT, self.folder / f"{shape}.kld", CONTEXT, 16)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANTD_SERVER", raising=False)


def quantctl(*arguments, fails=False):
    done = subprocess.run(["quantctl", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == int(fails), done.stderr
    return done.stderr


def quantize(model, recipe, *flags, output="out.gguf", fails=False):
    return quantctl("quantize", model, "-o", output, "--recipe", recipe, *flags, fails=fails)


def their_types(model, mix, *flags):
    printed = llama_cpp.run("quantize", "--dry-run", *flags, model, mix)
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size.*?(?:\((\w+)\))?$", printed, re.M)
    return {name: (after or before).upper() for name, before, after in lines}


@pytest.mark.parametrize("shape", ["deep", "deep gpt2", "narrow", "experts", "eight experts"])
def test_every_mix_gives_the_types_that_llama_cpp_does(files, shape):
    for mix in MIXES:
        quantize(files.model(shape), mix)
        assert types_in("out.gguf") == their_types(files.model(shape), mix), mix


@pytest.mark.parametrize("mix", ["q4_0", "q5_0", "iq4_nl"])
def test_an_imatrix_changes_a_mix_as_in_llama_cpp(files, mix):
    model, flags = files.model("deep gpt2"), ["--imatrix", files.imatrix("deep gpt2")]
    quantize(model, mix, *flags)
    assert types_in("out.gguf") == their_types(model, mix, *flags) != their_types(model, mix)


@pytest.mark.parametrize("shape", ["gpt2", "llama", "experts"])
@pytest.mark.parametrize("mix", ["q2_k", "q3_k_m", "iq4_xs", "q4_0", "q5_k_m", "mxfp4_moe"])
def test_llama_cpp_runs_ours_about_as_well_as_its_own(files, shape, mix):
    model, flags = files.model(shape), ["--imatrix", files.imatrix(shape)]
    quantize(model, mix, *flags)
    llama_cpp.run("quantize", *flags, model, "theirs.gguf", mix, 1)
    assert 0 < files.judge(shape).kl("out.gguf") < 1.2 * files.judge(shape).kl("theirs.gguf")
    assert Path("out.gguf").stat().st_size <= Path("theirs.gguf").stat().st_size
    theirs = {k: v for k, v in keys_in("theirs.gguf").items() if not k.startswith("quantize.")}
    assert keys_in("out.gguf") == theirs


def test_fallbacks_and_float_tensors_are_reported(client, files):
    with pytest.warns(UserWarning, match="(q5_0|q8_0) takes the place of q[46]_k in"):
        report = client.quantize(files.model("ragged"), "q4_k_m", "out.gguf")
    reasons = {each["name"]: each["reason"] for each in report.data["left_in_float"]}
    assert reasons["blk.0.ffn_down.weight"] == "its rows do not fill blocks of 32"
    assert int(report.data["model_bytes_after"]) == sum(
        tensor.n_bytes for tensor in gguf.GGUFReader("out.gguf").tensors
    )


@pytest.mark.parametrize(("dtype", "number"), [("f32", 0), ("f16", 1), ("bf16", 32)])
def test_dequantizing_gives_a_file_that_llama_cpp_runs(files, dtype, number):
    quantize(files.model("experts"), "q3_k_m")
    quantctl("dequantize", "out.gguf", "-o", "back.gguf", "--dtype", dtype)
    assert keys_in("back.gguf") == keys_in("out.gguf") | {"general.file_type": number}
    tolerance = {"f32": 0, "f16": 2**-11, "bf16": 2**-8}[dtype]
    wanted = values_in("out.gguf")
    for name, values in values_in("back.gguf").items():
        np.testing.assert_allclose(values, wanted.pop(name), rtol=tolerance, atol=tolerance * 1e-4)
    assert not wanted
    judge = files.judge("experts")
    assert judge.kl("back.gguf") == pytest.approx(judge.kl("out.gguf"), rel=0.1)


@pytest.mark.parametrize("options", [{"dtype": torch.float32}, {"alignment": 256}])
def test_the_type_and_alignment_of_the_source_do_not_show(options):
    model = small("llama").bfloat16().half()
    quantize(write(model, "plain.gguf"), "q4_k_m", output="wanted.gguf")
    quantize(write(model, "other.gguf", **options), "q4_k_m")
    np.testing.assert_equal(values_in("out.gguf"), values_in("wanted.gguf"))


def test_bf16_is_read():
    model = small("llama").bfloat16()
    quantize(write(model, "f32.gguf", dtype=torch.float32), "q4_k_m", output="wanted.gguf")
    quantize(write(model, "bf16.gguf", dtype=torch.bfloat16), "q4_k_m")
    assert Path("out.gguf").read_bytes() == Path("wanted.gguf").read_bytes()


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_any_part_of_a_split_model_gives_the_whole(files, flags):
    quantize(files.model("experts"), "q4_k_m", output="wanted.gguf")
    llama_cpp.run("gguf-split", "--split-max-tensors", 9, *flags, files.model("experts"), "a b")
    parts = sorted(Path().glob("a b-*"))
    for part in parts[0], parts[-1]:
        quantize(part, "q4_k_m")
        assert Path("out.gguf").read_bytes() == Path("wanted.gguf").read_bytes()
    assert "replace" in quantize(parts[0], "q4_k_m", output=parts[1], fails=True)
    parts[1].rename("moved.gguf")
    assert f'"{parts[1]}" is missing' in quantize(parts[0], "q4_k_m", fails=True)
    assert "give them their names again" in quantize("moved.gguf", "q4_k_m", fails=True)
    parts[1].write_bytes(parts[2].read_bytes())
    assert "is not part 2" in quantize(parts[0], "q4_k_m", fails=True)


def test_the_old_form_of_imatrix_weighs_as_the_new(files):
    for form in "gguf", "dat":
        flags = ["--imatrix", files.imatrix("experts", form)]
        quantize(files.model("experts"), "q4_k_m", *flags, output=f"{form}.gguf")
    quantize(files.model("experts"), "q4_k_m")
    new, old, without = (values_in(f"{name}.gguf") for name in ("gguf", "dat", "out"))
    name = "blk.1.ffn_down_exps.weight"
    assert (new[name] != old[name]).mean() < 0.02 and (new[name] != without[name]).mean() > 0.5


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_last_norm_stands_in_for_the_heads_importance(files, kind):
    model = small(kind)
    norm = model.transformer.ln_f if kind == "gpt2" else model.model.norm
    norm.weight.data = torch.where(torch.arange(256) % 16 == 3, 15.0, 1.0)
    head = "token_embd.weight" if kind == "gpt2" else "output.weight"
    wanted = values_in(write(model, "f16.gguf"))[head]
    errors = []
    for flags in [], ["--imatrix", files.imatrix(kind)]:
        quantize("f16.gguf", "q4_k_m", *flags)
        errors.append(np.square(values_in("out.gguf")[head] - wanted)[:, 3::16].sum())
    assert errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize("gram", [False, True])
def test_a_sessions_imatrix_is_the_one_that_llama_cpp_measures(files, gram):
    model = small("llama").half().float()
    printed = llama_cpp.run("tokenize", "-m", files.model("llama"), "-f", TEXT, "--ids")
    tokens = list(map(int, re.search(r"^\[([\d, ]+)\]", printed, re.M)[1].split(",")))
    session = quantd.connect(store="sqlite:store.db").session("mine")
    observer = session.calibrate(model, gram=True) if gram else session.writer()
    for name, layer in model.named_modules():
        if not gram and isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda _, x, name=name: observer.observe(name, x[0], moments=True)
            )
    with observer, torch.no_grad():
        model(torch.tensor(tokens[: 8 * CONTEXT]).view(8, CONTEXT))
    quantctl("sessions", "imatrix", "mine", "-o", "ours.gguf", "--store", "sqlite:store.db")
    ours, theirs = values_in("ours.gguf"), values_in(files.imatrix("llama"))
    for name in (name for name in theirs if name.endswith((".in_sum2", ".counts"))):
        np.testing.assert_allclose(ours[name].ravel(), theirs[name].ravel(), rtol=0.02)
    llama_cpp.run("quantize", "--imatrix", "ours.gguf", files.model("llama"), "q.gguf", "iq2_xs", 1)


def test_a_sessions_imatrix_has_a_place_for_idle_experts(files):
    session = quantd.connect(store="sqlite:store.db").session("mine")
    with session.writer() as writer:
        for block, expert in (0, 1), (1, 3):
            name = f"model.layers.{block}.block_sparse_moe.experts.{expert}.w2"
            writer.observe(name, torch.randn(4, 256), moments=True)
    quantctl("sessions", "imatrix", "mine", "-o", "ours.gguf", "--store", "sqlite:store.db")
    assert values_in("ours.gguf")["blk.0.ffn_down_exps.weight.counts"].tolist() == [
        [0],
        [4],
        [0],
        [0],
    ]
    model, flags = files.model("experts"), ["--imatrix", "ours.gguf"]
    assert "has nothing for" in quantize(model, "q4_k_m", *flags)
    llama_cpp.run("quantize", *flags, model, "theirs.gguf", "q4_k_m", 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_an_imatrix_with_no_sum_of_squares_is_refused(files, value):
    shutil.copy(files.imatrix("llama"), "bad.gguf")
    tensors = gguf.GGUFReader("bad.gguf", "r+").tensors
    next(x for x in tensors if x.name == "blk.1.attn_q.weight.in_sum2").data.flat[5] = value
    message = quantize(files.model("llama"), "q4_0", "--imatrix", "bad.gguf", fails=True)
    assert "bad.gguf" in message and "blk.1.attn_q" in message


@pytest.mark.parametrize("bits", [3.1, 5])
def test_a_target_of_bits_gives_each_tensor_its_type(client, files, bits):
    with pytest.warns(UserWarning, match="sensitivities"):
        report = client.quantize(files.model("experts"), "q4_k_m", "out.gguf", target_bits=bits)
    tensors = [x for x in gguf.GGUFReader("out.gguf").tensors if x.tensor_type.name != "F32"]
    taken = 8 * sum(x.n_bytes for x in tensors) / sum(x.n_elements for x in tensors)
    assert bits - 0.1 < taken <= bits and report.data["bits_per_weight"] == pytest.approx(taken)
    assert len({x.tensor_type for x in tensors}) > 1
    assert files.judge("experts").kl("out.gguf") > 0


def test_what_is_ignored_stays_in_float(files):
    quantize(files.model("experts"), "q8_0", "--ignore", "blk.0.ffn_up_exps", "--ignore", "output")
    types = types_in("out.gguf")
    assert types["blk.0.ffn_up_exps.weight"] == types["output.weight"] == "F16"
    assert types["blk.1.ffn_up_exps.weight"] == "Q8_0"
    flags = ["--ignore", "blk.0.ffn_up_exps.1"]
    assert "all one rule" in quantize(files.model("experts"), "q8_0", *flags, fails=True)


def test_what_does_not_go_together_is_refused(files):
    model, imatrix = files.model("llama"), files.imatrix("llama")
    quantize(model, "q8_0", output="q8.gguf")
    save_file({"a.weight": torch.ones(2, 32)}, "a.safetensors")
    for arguments, words in [
        (("q8.gguf", "q4_0"), "quantized already"),
        ((model, "w4a16"), "only block codecs"),
        ((imatrix, "q4_0"), "give it as --imatrix"),
        (("a.safetensors", "q4_0"), "convert_hf_to_gguf"),
        ((model, "q4_0", "--imatrix", "q8.gguf"), "no importance matrix"),
        ((model, "q4_0", "--imatrix", TEXT), "no importance matrix"),
        ((model, "q4_0", "--imatrix", files.imatrix("narrow")), "the one for this model"),
        ((model, "q4_k"), "q4_k_"),
        ((model, "q4_0-best"), "python -m quantd"),
    ]:
        assert words in quantize(*arguments, fails=True)
    assert not Path("out.gguf").exists()


def _at(marker, skipped, form, value):
    def damage(data):
        place = data.index(marker) + len(marker) + skipped
        return data[:place] + struct.pack(form, value) + data[place + struct.calcsize(form) :]

    return damage


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-100], "cut off"),
        (lambda data: data[:300], "cut off"),
        (lambda data: b"", "empty"),
        (lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "twice"),
        (lambda data: data.replace(b"ggml.eos_", b"ggml.bos_"), "twice"),
        (_at(b"GGUF", 0, "<I", 1), "version 1"),
        (_at(b"GGUF", 0, ">I", 3), "big-endian"),
        (_at(b"GGUF", 4, "<Q", 1 << 60), "limits"),
        (_at(b"ggml.tokens", 8, "<Q", 1 << 62), "damaged"),
        (_at(b"general.name", 0, "<I", 99), "type 99"),
        (_at(b"token_embd.weight", 0, "<I", 5), "5 axes"),
        (_at(b"token_embd.weight", 4, "<q", -1), "token_embd"),
        (_at(b"token_embd.weight", 20, "<I", 16), "iq2_xxs"),
        (_at(b"token_embd.weight", 24, "<q", 64), "starts at byte 64"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(files, damage, words):
    Path("bad.gguf").write_bytes(damage(files.model("llama").read_bytes()))
    message = quantize("bad.gguf", "q4_0", fails=True)
    assert words in message and "bad.gguf" in message
