"""`python -m quantd quantize` on GGUF files, with llama.cpp as their judge."""

import json
from pathlib import Path

import llama_cpp
import pytest
import torch
from gguf_models import CONTEXT, byte_tokenizer, keys_in, small, types_in, write

from quantd._command import main
from quantd._programs import needs_python

TEXT = Path(__file__).parents[2] / "LICENSE"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANTD_SERVER", raising=False)
    monkeypatch.setenv("TQDM_DISABLE", "1")


def save(kind, **changes):
    model = small(kind, **changes)
    model.save_pretrained("original")
    byte_tokenizer().save_pretrained("original")
    write(model, "f16.gguf")
    return model


def quantize(recipe, *flags, output="out.gguf"):
    data = ["--text", str(TEXT), "--windows", "48", "--report", "report.json"]
    main(["quantize", "f16.gguf", "-o", output, "--recipe", recipe, *data, *flags])
    return json.loads(Path("report.json").read_text())


def judge():
    """On the part of the text that the command holds out."""
    text = TEXT.read_text()
    Path("held-out.txt").write_text(text[len(text) * 4 // 5 :])
    return llama_cpp.Judge("f16.gguf", "held-out.txt", "logits", CONTEXT, 32)


def is_near(report, kl):
    """llama.cpp leaves out the first half of each window, where these models lose most."""
    return 0.8 * kl < report["evaluation"]["kl"]["value"] < 1.6 * kl


@pytest.mark.parametrize(
    ("kind", "changes", "mix", "flags"),
    [
        ("gpt2", {"n_inner": 1024, "n_positions": 1024}, "q4_0", ["--window-length", "64"]),
        ("gpt2", {}, "iq4_nl", ["--model", "original"]),
        ("llama", {}, "q4_k_m", []),
        ("llama", {"tie_word_embeddings": True}, "q3_k_m", ["--model", "original"]),
        ("mixtral", {}, "q4_k_m", ["--model", "original"]),
        ("qwen3_moe", {"norm_topk_prob": True}, "q3_k_m", ["--model", "original"]),
        ("qwen2", {}, "q2_k", []),
        ("gemma", {"initializer_range": 0.02}, "iq4_xs", ["--model", "original"]),
        ("phi3", {}, "q4_k_s", ["--model", "original"]),
    ],
)
def test_fitting_loses_less_in_llama_cpp_and_says_how_much(kind, changes, mix, flags):
    save(kind, **changes)
    plain = quantize(mix, *flags, output="plain.gguf")
    best = quantize(f"{mix}-best", *flags)
    assert types_in("out.gguf") == types_in("plain.gguf")
    assert keys_in("out.gguf") == keys_in("plain.gguf")
    assert {x["name"] for x in best["layers"]} == {x["name"] for x in plain["layers"]}
    assert best["totals"]["bytes_after"] == plain["totals"]["bytes_after"]
    assert "rounded to nearest" not in " ".join(best["advice"])
    assert any(layer.get("smoothing", {}).get("alpha") for layer in best["layers"])
    measured = [judge().kl(name) for name in ("plain.gguf", "out.gguf")]
    assert measured[1] < 0.6 * measured[0]
    for report, kl in zip((plain, best), measured, strict=True):
        assert is_near(report, kl)


def test_a_target_of_bits_is_fitted_too():
    save("llama")
    report = quantize("q4_k_m-best", "--target-bits", "3.7")
    assert 3.6 < report["bits_per_weight"] <= 3.7
    assert len({layer["format"] for layer in report["layers"]}) > 1
    assert is_near(report, judge().kl("out.gguf"))


def test_another_model_is_refused():
    model = save("llama")
    with torch.no_grad():
        model.model.layers[1].self_attn.k_proj.weight[3, 5] += 0.01
    model.save_pretrained("original")
    with pytest.raises(SystemExit, match=r"is not the model in.*blk\.1\.attn_k"):
        quantize("q4_0-best", "--model", "original")
    assert not list(Path().glob("out*"))


def test_a_file_that_transformers_misreads_needs_its_original():
    save("gpt2")  # transformers takes every GPT-2 in a GGUF file to have the usual sizes.
    with pytest.raises(SystemExit, match=r'expects another "transformer\..*with --model'):
        quantize("q4_0-best")


def test_a_file_that_does_not_fit_in_memory_is_refused(monkeypatch):
    save("llama")
    monkeypatch.setattr("quantd._torch.language.gguf_twin.host_bytes", lambda: 1 << 20)
    with pytest.raises(SystemExit, match=r"by itself takes.*--model"):
        quantize("q4_0-best")


def test_a_result_above_the_limit_does_not_take_the_outputs_name():
    save("llama")
    with pytest.raises(SystemExit, match="above the 1e-09 allowed"):
        quantize("q4_0", "--max-kl", "1e-9")
    assert not Path("out.gguf").exists()
    quantize("q4_0", "--max-kl", "1")
    assert [path.name for path in Path().glob("out*")] == ["out.gguf"]


def test_only_fitting_needs_python():
    save("llama")
    for recipe, in_python in ("q4_0", False), ("q4_0-best", True):
        line = ["quantize", "f16.gguf", "-o", "out.gguf", "--recipe", recipe]
        assert needs_python(line) == in_python
