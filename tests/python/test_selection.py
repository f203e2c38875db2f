"""Which layers compressed-tensors quantizes, what it says of the others, and where it loads."""

import json
import subprocess

import pytest
import torch
import transformers
from checkpoints import decibels, load, logits, quantized_layers, tensors
from models import batches, build, tiny
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping

import quantd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MOE = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32, "num_local_experts": 4}
FP8 = {
    "method": {"per_block": {"group_size": -1, "format": "fp8_e4m3"}},
    "activations": {"format": "fp8_e4m3"},
}


def gemma3():
    torch.manual_seed(0)
    text = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text | {"head_dim": 32},
        vision_config=tower | {"num_hidden_layers": 1},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def deepseek():
    ranks = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "v_head_dim": 32}
    return build("DeepseekV3ForCausalLM", **ranks, intermediate_size=128, num_key_value_heads=4)


def reasons(report):
    return {each["name"]: each["reason"] for each in report.data["left_in_float"]}


def loads(report):
    return {each["name"]: each.get("loads") for each in report.data["runtimes"]}


def assert_loads_near(folder, model, least=12):
    loaded, found = type(model).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert decibels(logits(loaded), logits(model)) > least


@pytest.fixture(params=["module", "folder"])
def source(request, tmp_path):
    def of(model):
        if request.param == "module":
            return model
        model.save_pretrained(tmp_path / "float")
        return tmp_path / "float"

    return of


def test_a_preset_leaves_towers_and_says_why(client, source, tmp_path):
    model = gemma3()
    report = client.quantize(source(model), "w4a16", tmp_path / "out")
    assert len(report.layers) == 7 and all("language_model" in name for name in report.layers)
    left = reasons(report)
    assert {
        name
        for name, t in tensors(tmp_path / "out").items()
        if t.ndim > 1 and "weight_" not in name
    } == left.keys()
    assert "tower" in next(reason for name, reason in left.items() if "mlp.fc2" in name)
    assert "convolution" in next(reason for name, reason in left.items() if "patch_emb" in name)
    assert "tower" in str(report) and "tower" in report.html()
    assert_loads_near(tmp_path / "out", model, 8)


def test_a_preset_leaves_widths_that_no_group_divides(client, source, tmp_path):
    model = tiny("llama", intermediate_size=192)
    report = client.quantize(source(model), "w4a16", tmp_path / "out")
    assert reasons(report)["model.layers.0.mlp.down_proj.weight"] == (
        "its 192 inputs are no multiple of 128 (a group size of 64 fits)"
    )
    assert_loads_near(tmp_path / "out", model, 8)


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [
        ("llama", "model.embed_tokens", "is an embedding"),
        ("gqa", "model.embed_tokens", "the head may be tied"),
        ("moe", r".*0\.block_sparse_moe\.gate", "is a router"),
        ("gpt2", ".*c_fc", "Conv1D"),
    ],
)
def test_a_rule_that_names_an_unsuitable_layer_is_an_error(client, tmp_path, name, layer, message):
    with pytest.raises(quantd.InvalidInputError, match=message):
        client.quantize(tiny(name), {"rules": [{"match": layer, **FP8}]}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_raw_takes_what_a_runtime_would_not(client):
    report = client.quantize(gemma3(), "int8")
    assert any("patch_embedding" not in name and "vision_tower" in name for name in report.layers)
    stacked = client.quantize(build("GptOssForCausalLM", **MOE), "int8").artifact.tensors
    assert stacked["model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 128, 256)


@pytest.mark.parametrize(
    "patterns", [r".*layers\.0", [r"re:.*\.0\.mlp", "model.layers.0.self_attn"]]
)
def test_ignore_takes_layers_and_modules(client, tmp_path, patterns):
    model = tiny("llama")
    report = client.quantize(model, "fp8", tmp_path, ignore=patterns)
    assert len(report.layers) == 7 and all(".1." in name for name in report.layers)
    assert reasons(report)["model.layers.0.mlp.up_proj.weight"] == "it is ignored"
    assert_loads_near(tmp_path, model)


def test_ignore_takes_fused_partners_along_and_refuses_a_typo(client, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    command = [
        "quantctl",
        "quantize",
        tmp_path / "float",
        "-o",
        tmp_path / "out",
        "--recipe",
        "fp8",
    ]
    done = subprocess.run([*command, "--ignore", ".*k_proj"], capture_output=True, text=True)
    assert "vLLM fuses it with k_proj" in done.stdout
    assert len(quantized_layers(tmp_path / "out")) == 8
    done = subprocess.run([*command, "--ignore", "k_prj"], capture_output=True, text=True)
    assert done.returncode == 1 and '"k_prj", matches no layer' in done.stderr


def test_ignore_holds_block_by_block(client, tmp_path):
    model = tiny("llama")
    report = client.quantize_sequentially(
        model, batches(2), "w4a16-best", tmp_path, ignore=r".*0\.mlp\.up_proj"
    )
    assert len(report.layers) == 12 and sorted(report.layers) == quantized_layers(tmp_path)
    assert_loads_near(tmp_path, model, 8)


def test_a_run_that_leaves_most_bytes_warns_with_the_largest(client):
    with pytest.warns(UserWarning, match=r'\d+% of .* not quantized; "lm_head.weight" has 4.0 MiB'):
        client.quantize(tiny("llama", vocab_size=8192), "fp8", format="compressed-tensors")


def test_an_unknown_model_gets_the_careful_choice(client, tmp_path):
    names = [
        "tok",
        "output_layer",
        "blocks.0.query",
        "blocks.0.moe.experts.0.up",
        "blocks.0.moe.wg",
    ]
    weights = {f"{name}.weight": torch.randn(1 if "wg" in name else 32, 32) for name in names}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "brand-new"}')
    with pytest.warns(UserWarning, match='unverified.*"brand-new"'):
        report = client.quantize(tmp_path, "fp8", tmp_path / "out")
    assert sorted(report.layers) == ["blocks.0.moe.experts.0.up", "blocks.0.query"]


@pytest.mark.parametrize(
    ("kind", "options", "layer"),
    [
        (
            "Qwen3_5MoeForCausalLM",
            {"num_experts": 4, "num_experts_per_tok": 2},
            "linear_attn.out_proj",
        ),
        (
            "Llama4ForCausalLM",
            MOE | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 128},
            "0.feed_forward.up_proj",
        ),
        (
            "Lfm2ForCausalLM",
            {"layer_types": ["conv", "full_attention"], "intermediate_size": 128},
            "conv.in_proj",
        ),
        (
            "GraniteMoeHybridForCausalLM",
            MOE | {"layer_types": ["attention"] * 2},
            "self_attn.q_proj",
        ),
        (
            "Gemma4ForCausalLM",
            {
                "enable_moe_block": True,
                "num_experts": 2,
                "top_k_experts": 1,
                "moe_intermediate_size": 32,
                "intermediate_size": 128,
                "vocab_size_per_layer_input": 128,
            },
            "experts.1.up_proj",
        ),
    ],
)
def test_the_table_has_the_layers_that_options_bring(client, tmp_path, kind, options, layer):
    build(kind, **options).save_pretrained(tmp_path / "float")
    command = [
        "quantctl",
        "quantize",
        tmp_path / "float",
        "-o",
        tmp_path / "out",
        "--recipe",
        "fp8",
    ]
    subprocess.run(command, check=True)
    report = client.quantize(tmp_path / "float", "fp8", tmp_path / "python")
    assert quantized_layers(tmp_path / "out") == sorted(report.layers)
    assert any(name.endswith(layer) for name in report.layers)


@pytest.mark.parametrize(("name", "tied"), [("llama", True), ("gemma", False)])
def test_a_head_is_tied_as_the_config_says(tmp_path, name, tied):
    model = tiny(name, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    save_file({n: t.clone() for n, t in model.state_dict().items()}, tmp_path / "model.safetensors")
    (tmp_path / "r.json").write_text(json.dumps({"rules": [{"match": ".*_proj|lm_head", **FP8}]}))
    command = [
        "quantctl",
        "quantize",
        tmp_path,
        "-o",
        tmp_path / "out",
        "--recipe",
        tmp_path / "r.json",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "may be tied" in done.stderr) == (tied, tied)


def test_a_folder_needs_no_particular_transformers(client, tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path / "float")
    monkeypatch.delattr(conversion_mapping, "get_model_conversion_mapping")
    with pytest.warns(UserWarning, match="went by its own table"):
        assert len(client.quantize(tmp_path / "float", "fp8", tmp_path / "out").layers) == 14


def test_a_renamed_layer_that_is_kept_stays_float(client, source, tmp_path):
    options = {"intermediate_size": 128, "image_size": 16, "patch_size": 8, "num_labels": 32}
    model, images = build("ViTForImageClassification", **options), torch.randn(4, 3, 16, 16)
    client.quantize(source(model), "fp8", tmp_path / "out", ignore=r".*layer\.0")
    assert quantd.verify(model, tmp_path / "out", [images]).sqnr_db > 20


def test_stacked_experts_are_quantized_and_calibrated(client, source, tmp_path):
    model = build("Llama4ForCausalLM", **MOE, intermediate_size_mlp=128)
    session = client.session()
    with torch.no_grad(), session.calibrate(model, gram=True):
        for batch in batches(4):
            model(batch["input_ids"])
    report = session.quantize(source(model), "w8a8-best", tmp_path / "out")
    expert = report.layers["model.layers.1.feed_forward.experts.3.up_proj"]
    assert int(expert["rows_observed"]) > 0 and expert["output"]["sqnr_db"] > 30
    got = logits(load(tmp_path / "out"))
    with report.emulate(model):
        assert decibels(got, logits(model)) > 60


def test_experts_that_only_vllm_takes_come_with_a_warning(client, source, tmp_path):
    model = build("GraniteMoeForCausalLM", **MOE)
    with pytest.warns(UserWarning, match="transformers cannot load .* experts only in float"):
        report = client.quantize(source(model), "fp8", tmp_path / "out")
    assert (loads(report)["transformers"], loads(report)["vLLM"]) == (False, True)
    assert sum("experts" in name for name in report.layers) == 24
    report = client.quantize(source(model), "fp8", tmp_path / "out", ignore=".*experts")
    assert loads(report)["transformers"]
    assert_loads_near(tmp_path / "out", model)


@pytest.mark.parametrize("preset", ["w4a16", "mxfp4"])
def test_experts_in_float_load_beside_packed_layers(client, tmp_path, preset):
    model = tiny("moe").bfloat16()
    assert loads(client.quantize(model, preset, tmp_path, ignore=".*experts"))["transformers"]
    assert_loads_near(tmp_path, model, 6)


def test_experts_in_float_beside_packed_ones_are_warned_of(client, tmp_path):
    with pytest.warns(UserWarning, match="transformers cannot load"):
        client.quantize(tiny("moe"), "w4a16", tmp_path, ignore=r".*layers\.0")
    with pytest.raises(quantd.StateError):
        quantd.verify(tiny("moe"), tmp_path)


def test_a_scheme_that_no_runtime_takes_is_refused(client, session, tmp_path):
    model = tiny("moe")
    with torch.no_grad(), session.calibrate(model):
        for batch in batches(8):
            model(**batch)
    with pytest.raises(quantd.InvalidInputError, match=r"no runtime .* INT8 with static input"):
        session.quantize(model, "w8a8-static", tmp_path / "out")
    with pytest.warns(UserWarning, match="vLLM cannot load .* groups other than"):
        client.quantize(tiny("llama"), "w4a16", tmp_path / "out", group_size=16)


def test_experts_that_calibration_missed_are_rounded_to_nearest(session, tmp_path):
    model = tiny("moe", num_local_experts=16)
    with torch.no_grad(), session.calibrate(model, gram=True) as seen:
        model(torch.tensor([[5, 6]]))
    with pytest.warns(UserWarning, match=f"did not reach {len(seen.unseen)} layers"):
        session.quantize(model, "w4a16-best", tmp_path)
    assert_loads_near(tmp_path, model, 3)


def test_the_fused_sets_of_this_model_share_scales(client, tmp_path):
    client.quantize(deepseek().bfloat16(), "nvfp4", tmp_path)
    stored, name = tensors(tmp_path), "model.layers.0.self_attn.{}.weight_global_scale"
    assert stored[name.format("q_a_proj")] == stored[name.format("kv_a_proj_with_mqa")]


def test_a_last_tile_may_be_partial(client, tmp_path):
    model = deepseek()
    report = client.quantize(model, "fp8-block", tmp_path)
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa"
    assert int(report.layers[name]["elements"]) == 192 * 128
    assert tensors(tmp_path)[f"{name}.weight_scale"].shape == (2, 1)
    got = logits(load(tmp_path))
    with report.emulate(model):
        assert decibels(got, logits(model)) > 60


def test_target_bits_gives_a_layers_experts_one_format_and_few_patterns(client, tmp_path):
    model = tiny("moe", num_local_experts=16)
    report = client.quantize(model, "w4a16", tmp_path, target_bits=6.5)
    stored = tensors(tmp_path)
    for block in ("layers.0.block", "layers.1.block"):
        experts = [name for name in report.layers if block in name]
        assert (
            len(experts) == 48 and len({stored[f"{n}.weight_packed"].numel() for n in experts}) == 1
        )
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    assert 1 < sum("experts" in target for g in groups.values() for target in g["targets"]) < 10
    assert len(json.dumps(report.recipe)) < 4000


@pytest.mark.parametrize("kind", ["FalconForCausalLM", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("preset", ["w4a16", "w4a16-asym", "w5a16", "w4a8"])
def test_a_model_that_reads_weights_while_loading_loads_packed(client, tmp_path, kind, preset):
    model = build(kind, **({"d_ff": 128, "num_decoder_layers": 1} if "T5" in kind else {}))
    assert client.quantize(model, preset, tmp_path, verify=True).verification.sqnr_db > 6


def test_nothing_of_the_folder_is_lost_unsaid(client, tmp_path):
    folder = tmp_path / "float"
    tiny("llama").save_pretrained(folder)
    extra = {"mtp.fc.weight": torch.randn(128, 256)}
    save_file(
        load_file(folder / "model.safetensors") | extra,
        folder / "model.safetensors",
        {"format": "pt"},
    )
    save_file(extra, folder / "draft.safetensors")
    (folder / "onnx").mkdir()
    for model in (folder, transformers.LlamaForCausalLM.from_pretrained(folder)):
        notes = " ".join(client.quantize(model, "fp8", tmp_path / "out").data["warnings"])
        assert '"draft.safetensors", "onnx"' in notes
        kept = tensors(tmp_path / "out").get("mtp.fc.weight")
        assert torch.equal(kept, extra["mtp.fc.weight"]) if model is folder else "mtp.fc" in notes


def test_a_module_that_its_config_does_not_describe_is_refused(client, tmp_path):
    wrapped, narrowed = tiny("llama"), tiny("llama")
    mlp = wrapped.model.layers[1].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    narrowed.lm_head = torch.nn.Linear(128, 64, bias=False)
    for model, message in ((wrapped, r"lacks .*1\.mlp\.up_proj"), (narrowed, r"\[64, 128\]")):
        with pytest.raises(quantd.InvalidInputError, match=message):
            client.quantize(model, "fp8", tmp_path / "out")


def test_the_tokenizer_is_of_a_known_revision_or_is_warned_of(client, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model, cached = tiny("llama"), tmp_path / "models--some--model"
    model.config.name_or_path = "some/model"
    vars(model.config).pop("_commit_hash", None)

    def quantize_with(revision):
        model.config.save_pretrained(cached / "snapshots" / revision)
        (cached / "snapshots" / revision / "tokenizer.json").write_text(revision)
        client.quantize(model, "fp8", tmp_path / "out")
        return (tmp_path / "out/tokenizer.json").read_text()

    assert quantize_with("a" * 40) == "a" * 40
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("b" * 40)
    with pytest.warns(UserWarning, match="2 revisions .* tokenizer of main"):
        assert quantize_with("b" * 40) == "b" * 40
