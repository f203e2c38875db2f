"""`python -m quantd quantize` and `evaluate`, against a computation of their own."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import files, load, quantized_layers
from models import save_tokenizer, tiny

import quantd
from quantd._command import main
from quantd._programs import needs_python
from quantd._torch.language import windows

TEXT = Path(__file__).parents[2].joinpath("LICENSE").read_text()
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
START, END, LENGTH = 1, 2, 64  # The model's context.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANTD_SERVER", raising=False)
    monkeypatch.setenv("TQDM_DISABLE", "1")
    Path("text.txt").write_text(TEXT)
    save_model("llama")


def save_model(name, chat_template=TEMPLATE, **options):
    tiny(name, **options).save_pretrained("model")
    Path("model/chat_template.jinja").unlink(missing_ok=True)
    save_tokenizer("model", bos_token=chr(START), eos_token=chr(END), chat_template=chat_template)


def quantize(*flags, recipe="w4a16-best", text="text.txt"):
    data = ["--text", text] if text else []
    main(["quantize", "model", "-o", "out", "--recipe", recipe, *data, *flags])


def windows_of(text):
    tokens = torch.tensor([*text.encode(), END])
    whole = tokens[: len(tokens) // (LENGTH - 1) * (LENGTH - 1)].view(-1, LENGTH - 1)
    return torch.nn.functional.pad(whole, (1, 0), value=START)


@torch.no_grad()
def expected(windows):
    """For each window: the KL divergence, each model's loss, and their agreement."""
    floats, quantized = (load(name)(windows).logits[:, :-1].double() for name in ("model", "out"))
    ours, theirs = (torch.distributions.Categorical(logits=each) for each in (quantized, floats))
    return {
        "kl": torch.distributions.kl_divergence(theirs, ours).mean(1),
        "loss": -ours.log_prob(windows[:, 1:]).mean(1),
        "float_loss": -theirs.log_prob(windows[:, 1:]).mean(1),
        "agreement": (floats.argmax(2) == quantized.argmax(2)).double().mean(1),
    }


@pytest.mark.parametrize("name", ["llama", "opt"])
def test_it_ends_with_the_figures_of_the_text_that_it_held_out(capsys, name):
    save_model(name)
    quantize("--report", "report.json", "--evaluation-windows", "99")
    every = windows_of(TEXT)
    want = expected(every[-(len(every) // 5) :])
    report = json.loads(Path("report.json").read_text())
    assert report["evaluation"]["kl"]["value"] == pytest.approx(float(want["kl"].mean()), rel=1e-4)
    assert (report["model"], report["recipe_name"]) == ("model", "w4a16-best")
    assert {layer["format"] for layer in report["layers"]} == {"INT4 in groups of 128"}
    assert {int(layer["rows_observed"]) for layer in report["layers"]} == {128 * LENGTH}
    size, kl, perplexity, agreement = capsys.readouterr().out.splitlines()[-4:]
    assert size.startswith("Size: ") and kl.startswith(f"KL divergence: {want['kl'].mean():.5f} +-")
    assert perplexity.startswith(f"Perplexity: {want['loss'].mean().exp():.2f}"[:-1])
    assert f"{100 * want['agreement'].mean():.1f} +-" in agreement
    assert Path("out/tokenizer.json").exists()


def test_evaluate_gives_standard_errors(client):
    client.quantize("model", "w4a16", "out")
    command = [sys.executable, "-m", "quantd", "evaluate", "model", "out", "--text", "text.txt"]
    got = json.loads(subprocess.check_output([*command, "--windows", "999", "--json"]))
    want = expected(windows_of(TEXT))
    count = len(want["kl"])
    assert got["tokens"] == count * (LENGTH - 1)
    for name, means in (("kl", want["kl"]), ("top_1_agreement", want["agreement"])):
        assert got[name] == pytest.approx(float(means.mean()), rel=1e-4)
        error = float(means.std()) / math.sqrt(count)
        assert got[f"{name}_standard_error"] == pytest.approx(error, rel=1e-3)
    assert got["perplexity"] == pytest.approx(float(want["loss"].mean().exp()), rel=1e-4)
    assert got["float_perplexity"] == pytest.approx(
        float(want["float_loss"].mean().exp()), rel=1e-4
    )
    same = quantd.evaluate(load("model"), "model", "text.txt", windows=1)
    assert (same.kl, same.top_1_agreement.value) == (quantd.Estimate(0, None), 1)


def test_evaluate_refuses_models_that_cannot_be_compared():
    tiny("llama", vocab_size=256).save_pretrained("wider")
    tiny("bert").save_pretrained("bert")
    for other, words in (("wider", "vocabulary"), ("bert", "does not predict the next token")):
        with pytest.raises(quantd.InvalidInputError, match=words):
            quantd.evaluate("model", other, "text.txt", windows=1)


def test_chat_messages_go_through_the_template():
    parts = [TEXT[i : i + 500] for i in range(0, len(TEXT), 500)]
    for name, record in (
        ("chat", lambda part: {"messages": [{"role": "user", "content": part}]}),
        ("plain", lambda part: {"text": f"<user>{part}"}),
    ):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps(record(part)) for part in parts))
    quantize("--windows", "8", text="chat.jsonl")
    want = files(Path("out"))
    quantize("--windows", "8", text="plain.jsonl")
    assert files(Path("out")) == want
    save_model("llama", chat_template=None)
    with pytest.raises(
        SystemExit, match=r'"chat.jsonl", line 1 has chat messages.*no chat template'
    ):
        quantize("-o", "other", text="chat.jsonl")


def test_with_no_text_the_model_writes_its_own(capsys):
    kl = []
    for recipe in ("w4a16", "w4a16-best", "w4a16-best"):
        quantize("--json", "--windows", "64", recipe=recipe, text=None)
        kl.append(json.loads(capsys.readouterr().out)["evaluation"]["kl"]["value"])
    assert kl[0] > kl[1] == kl[2] > 0


def test_too_little_data_is_warned_of(capsys):
    quantize()
    assert "warning" not in capsys.readouterr().err
    for text in (TEXT[:600], "a" * (LENGTH - 1) * 200):
        Path("text.txt").write_text(text)
        quantize()
        assert "quantd: warning: too little data" in capsys.readouterr().err
    Path("text.txt").write_text("Hello")
    with pytest.raises(SystemExit, match="has 6 tokens, and at least 80 are needed"):
        quantize()


def test_it_picks_a_group_size_that_fits(capsys):
    save_model("llama", hidden_size=192, intermediate_size=256)
    quantize(recipe="w4a16")
    assert "Using groups of 64" in capsys.readouterr().err
    assert len(quantized_layers(Path("out"))) == 14


def test_max_kl_fails_a_run_and_leaves_the_earlier_output():
    quantize("--max-kl", "0.5", recipe="fp8")
    earlier = files(Path("out"))
    assert sorted(os.listdir()) == ["model", "out", "text.txt"]
    with pytest.raises(SystemExit, match=r"above the 0\.001 allowed.*out\.quantd-unchecked"):
        quantize("--max-kl", "0.001", "--report", "report.html", recipe="w4a16")
    assert files(Path("out")) == earlier and Path("report.html").exists()
    quantize("--max-kl", "0.5", recipe="w4a16")
    assert files(Path("out")).keys() == earlier.keys() and files(Path("out")) != earlier
    assert not Path("out.quantd-unchecked").exists()


def test_other_recipes_and_models(capsys):
    quantize("--windows", "8", recipe="w8a8-static")
    quantize("--windows", "8", "--target-bits", "5", recipe="w4a16")
    assert "sensitivit" not in capsys.readouterr().err
    quantize("--dry-run", "-o", "dry", text=None)
    assert "of memory and" in capsys.readouterr().out and not Path("dry").exists()
    save_model("bert")
    quantize("--windows", "8", "-o", "bert", recipe="w8a8")
    assert "The outputs agree to" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--max-kl cannot be checked"):
        quantize("--max-kl", "1", recipe="fp8")


@pytest.mark.parametrize(
    ("line", "in_python"),
    [
        ("quantize model -o out --recipe fp8", False),
        ("quantize model -o out --recipe fp8 --text=a.txt", True),
        ("quantize model -o out --recipe fp8 --kv-cache fp8", True),
        ("quantize model -o out --recipe w4a16-best", True),
        ("quantize model -o out --recipe w4a16-best --session s", False),
        ("quantize model -o out.safetensors --recipe w8a8", False),
        ("quantize someone/something -o out --recipe fp8", True),
        ("quantize model/absent -o out --recipe fp8", False),
        ("quantize model -o out --recipe absent", False),
        ("quantize --recipe", False),
        ("evaluate a b", True),
        ("presets", False),
    ],
)
def test_the_wheels_quantctl_takes_what_needs_the_model_to_python(line, in_python):
    assert needs_python(line.split()) == in_python


@pytest.mark.parametrize("line", ["quantize model --recipe fp8 --text a", "evaluate a b --text c"])
def test_the_native_quantctl_says_where_to_get_these(line):
    done = subprocess.run(["quantctl", *line.split()], capture_output=True, text=True)
    assert done.returncode == 2 and "python -m quantd" in done.stderr


@pytest.mark.parametrize("text", ["text.txt", "long.txt", None])
def test_every_recipe_is_measured_on_the_same_text(capsys, monkeypatch, text):
    monkeypatch.setattr(windows, "_WHOLE_CHARACTERS", 2 * len(TEXT))
    monkeypatch.setattr(windows, "_PIECE_CHARACTERS", 500)
    Path("long.txt").write_text(TEXT + TEXT.upper() + TEXT.lower())
    floats = set()
    for recipe, count in (("w4a16", "8"), ("w8a8", "8"), ("w8a8", "3")):
        quantize(
            "--json", "--windows", count, "--evaluation-windows", "4", recipe=recipe, text=text
        )
        floats.add(json.loads(capsys.readouterr().out)["evaluation"]["float_perplexity"]["value"])
    assert len(floats) == 1


def test_experts_need_more_data(capsys):
    save_model("moe", num_local_experts=32, num_experts_per_tok=1)
    quantize("--dry-run")
    assert "at least 16,384" in capsys.readouterr().err


def test_fp4_is_evaluated_in_the_type_that_transformers_takes(capsys):
    quantize(recipe="nvfp4")
    assert "only in BF16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "gpu"], "device 'gpu' cannot be used"),
        (["--report", "model/config.json"], "name a file beside it"),
        (["--recipe", "empty.json"], "has no rules"),
        (["--window-length", "65"], "from 2 to 64"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, words):
    Path("empty.json").write_text('{"rules": []}')
    with pytest.raises(SystemExit, match=words):
        quantize(*flags)
    assert not Path("out").exists()
