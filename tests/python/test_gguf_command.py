"""`python -m quantd quantize` on GGUF files, with llama.cpp as their judge."""

import json
import re
from pathlib import Path

import llama_cpp
import pytest
import torch
import transformers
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
    return saved(small(kind, **changes))


def saved(model):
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


def test_an_original_in_bf16_is_the_model_of_its_f16_file():
    model = small("llama").bfloat16()
    model.lm_head.weight.data[0, :2] = torch.tensor([3e-8, 1e-6])
    saved(model)
    assert "evaluation" in quantize("q4_0", "--model", "original")


@pytest.mark.parametrize("rows", [258, 320])
def test_a_vocabulary_may_be_padded_on_either_side(rows):
    model = save("llama", vocab_size=288, tie_word_embeddings=True)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.save_pretrained("original")
    report = quantize("q8_0-best", "--model", "original")
    assert "evaluation" in report and all("output" in layer for layer in report["layers"])


def test_the_original_may_also_take_images():
    text = save("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(num_attention_heads=2, **sizes)
    whole = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text.config, image_token_index=0)
    )
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained("original")
    assert is_near(quantize("q4_0-best", "--model", "original"), judge().kl("out.gguf"))


def test_biases_that_transformers_drops_need_the_original():
    save("llama", mlp_bias=True)
    with pytest.raises(SystemExit, match=r'leaves out "blk\.0\.ffn_down\.bias".*with --model'):
        quantize("q4_0-best")


def test_what_the_original_lacks_is_rounded_and_named(capsys):
    model = save("llama")
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    model.save_pretrained("original")
    report = quantize("q4_0-best", "--model", "original")
    printed = capsys.readouterr().err
    assert re.search(r"blk\.1\.attn_k.*get no GPTQ", printed) and "will not be measured" in printed
    assert "evaluation" not in report and types_in("out.gguf")["blk.1.attn_k.weight"] == "Q4_0"


def test_a_dry_run_checks_the_original_and_writes_nothing():
    save("llama")
    report = quantize("q4_0-best", "--dry-run")
    assert int(report["forecast"]["memory_bytes"]) > 0 and not list(Path().glob("out*"))
    with pytest.raises(SystemExit, match="nowhere"):
        quantize("q4_0-best", "--dry-run", "--model", "./nowhere")


@pytest.mark.parametrize("flags", [[], ["--max-kl", "1"]])
def test_the_output_never_replaces_the_model(flags):
    save("llama")
    before = Path("f16.gguf").read_bytes()
    with pytest.raises(SystemExit, match="would replace an input"):
        quantize("q4_0", *flags, output="f16.gguf")
    assert Path("f16.gguf").read_bytes() == before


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
