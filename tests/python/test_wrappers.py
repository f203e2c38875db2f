"""PEFT models, SentenceTransformers, and layers whose weight is computed or used directly."""

import copy

import peft
import pytest
import torch
import transformers
from checkpoints import decibels, files, load, logits
from models import batches, build, tiny
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from test_checkpoints import state
from torch import nn
from torch.nn.utils import parametrizations, prune

import quantd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

RANDOM = {"init_lora_weights": False, "r": 4}
ADAPTERS = {
    "lora": peft.LoraConfig(target_modules="all-linear", **RANDOM),
    "dora": peft.LoraConfig(target_modules=["q_proj"], use_dora=True, **RANDOM),
    "head": peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"], **RANDOM),
    "embedding": peft.LoraConfig(target_modules=["embed_tokens", "up_proj"], **RANDOM),
    "ia3": peft.IA3Config(
        target_modules=["v_proj", "down_proj"],
        feedforward_modules=["down_proj"],
        init_ia3_weights=False,
    ),
}


def adapted(kind, name="llama"):
    torch.manual_seed(0)
    return peft.get_peft_model(tiny(name), copy.deepcopy(ADAPTERS[kind])).eval()


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_are_merged_as_peft_merges_them(client, tmp_path, kind):
    model = adapted(kind)
    before = state(model)
    report = client.quantize(model, "fp8", tmp_path / "ours")
    got = logits(load(tmp_path / "ours"))
    with report.emulate(model):
        assert decibels(got, logits(model)) > 60
    assert state(model) == before
    client.quantize(model.merge_and_unload(), "fp8", tmp_path / "theirs")
    assert files(tmp_path / "ours") == files(tmp_path / "theirs")


def test_a_trained_head_is_no_longer_tied(client, tmp_path):
    model = adapted("head", "gqa")
    model.lm_head.modules_to_save.default.weight.data.normal_(std=0.1)
    client.quantize(model, "fp8", tmp_path)
    loaded = load(tmp_path)
    assert not loaded.config.tie_word_embeddings
    assert decibels(logits(loaded), logits(model)) > 12


def test_adapters_that_are_off_stay_out(client, tmp_path):
    model = adapted("lora")
    with model.disable_adapter():
        client.quantize(model, "fp8", tmp_path / "off")
    client.quantize(tiny("llama"), "fp8", tmp_path / "base")
    assert files(tmp_path / "off") == files(tmp_path / "base")


def test_an_adapter_that_transformers_loaded_is_merged(client, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.json").write_text("{}")
    adapted("lora").save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "base")
    model.load_adapter(str(tmp_path / "adapter"))
    with pytest.warns(UserWarning, match="has the tokenizer of .*base"):
        client.quantize(model, "fp8", tmp_path / "out")
    assert decibels(logits(load(tmp_path / "out")), logits(adapted("lora"))) > 12


def test_a_learned_prompt_is_refused(client):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(quantd.InvalidInputError, match=r"prompt .* cannot be merged"):
        client.quantize(peft.get_peft_model(tiny("llama"), config), "fp8")


def test_an_adapted_model_is_calibrated_under_the_base_models_names(client, tmp_path):
    sessions = [client.session(), client.session()]
    model = adapted("lora")
    before = state(model)
    for session, each in zip(sessions, (model, adapted("lora").merge_and_unload()), strict=True):
        with torch.no_grad(), session.calibrate(each) as seen:
            each(**batches(1)[0])
        assert not seen.unseen
    assert sessions[0].units() == sessions[1].units()
    ours, theirs = (session.statistics("model.layers.1.mlp.down_proj") for session in sessions)
    assert (ours.rows == theirs.rows).all() and ours.max == pytest.approx(theirs.max, abs=1e-3)
    assert (
        sessions[0].quantize(model, "w8a8", tmp_path / "a", verify=True).verification.sqnr_db > 20
    )
    client.quantize_sequentially(model, batches(2), "w8a8-best", tmp_path / "b")
    assert decibels(logits(load(tmp_path / "b")), logits(model)) > 20
    assert state(model) == before


@pytest.mark.parametrize("way", ["module", "folder"])
def test_a_sentence_transformer_loads_again(client, tmp_path, way):
    build("BertModel", intermediate_size=128).save_pretrained(tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "bert")
    parts = [
        modules.Transformer(str(tmp_path / "bert")),
        modules.Pooling(128, "cls"),
        modules.Dense(128, 32),
    ]
    model, texts, session = (
        SentenceTransformer(modules=parts, device="cpu"),
        ["a b c d", "f"],
        client.session(),
    )
    with session.calibrate(model):
        want = model.encode(texts, convert_to_tensor=True)
    assert (session.statistics("encoder.layer.0.output.dense").rows == 9).all()
    assert any("producer" in unit for unit in session.units())
    model.save(str(tmp_path / "float"))
    session.quantize(model if way == "module" else tmp_path / "float", "w8a8", tmp_path / "out")
    loaded = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert 20 < decibels(loaded.encode(texts, convert_to_tensor=True), want) < 80
    assert "2.linear" in client.quantize(model, "int8").layers
    if way == "module":  # The last stage copies the encoder, and not the modules beside it.
        data = list(torch.randint(5, 11, (24, 2, 16), generator=torch.Generator().manual_seed(0)))
        report = client.quantize_sequentially(model, data, "w4a16-best")
        assert "cannot be taken" not in str([x["fallbacks"] for x in report.layers.values()])


@pytest.mark.parametrize(
    "reparametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_computed_weight_is_quantized(session, tmp_path, reparametrize):
    model = tiny("llama")
    reparametrize(model.model.layers[0].mlp.down_proj).eval()
    with torch.no_grad(), session.calibrate(model):
        model(**batches(1)[0])
    before = state(model)
    report = session.quantize(model, "w8a8", tmp_path, verify=True)
    assert len(report.layers) == 14 and report.verification.sqnr_db > 20
    assert state(model) == before


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), (4, 9, 32)),
        (lambda: nn.TransformerEncoderLayer(32, 4, 64), (9, 32)),
        (
            lambda: nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 6, 1, groups=2)),
            (4, 8, 9, 9),
        ),
        (lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.ConvTranspose1d(8, 6, 3)), (4, 4, 9)),
        (lambda: nn.Sequential(nn.ConvTranspose2d(8, 6, 3, groups=2)), (4, 8, 5, 5)),
    ],
)
def test_every_kind_of_layer_is_calibrated_and_emulated(session, model, shape):
    torch.manual_seed(0)
    model, x = model().eval(), torch.randn(shape) * torch.rand(shape[1:])
    with torch.no_grad():
        with session.calibrate(model) as seen:
            want = model(x)
        assert not seen.unseen
        report = session.quantize(model, "w8a8-static")
        assert report.layers.keys() == seen.rows.keys()
        with report.emulate(model):
            assert 30 < decibels(model(x), want) < 70
        torch.testing.assert_close(model(x), want)


def test_the_input_of_attentions_last_product_is_the_true_one(session):
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(32, 4, 64).eval(), torch.randn(9, 2, 32)
    attention = model.self_attn
    with torch.no_grad():
        with session.calibrate(model):
            model(x)
        heads = torch.linalg.solve(
            attention.out_proj.weight,
            (attention(x, x, x)[0] - attention.out_proj.bias).flatten(0, 1).T,
        )
    assert session.statistics("self_attn.out_proj").max == pytest.approx(heads.amax(1), abs=1e-3)


def test_a_weight_that_its_owner_multiplies_by_is_observed_once(session):
    model = build("MambaForCausalLM", time_step_rank=32)
    with torch.no_grad(), session.calibrate(model) as seen:
        model(batches(1)[0]["input_ids"])
    assert {seen.rows[f"backbone.layers.0.mixer.{name}"] for name in ("dt_proj", "x_proj")} == {32}


def test_a_multimodal_model_keeps_its_folds_after_a_pass(client, tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
    }
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=128, **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        image_token_index=2,
    )
    model, ids = (
        transformers.LlavaForConditionalGeneration(config).eval(),
        torch.randint(3, 100, (2, 24)),
    )
    with_image = {
        "input_ids": ids.index_fill(1, torch.arange(4), 2),
        "pixel_values": torch.randn(2, 3, 16, 16),
    }
    sessions = [client.session() for _ in range(3)]
    for session, batch in zip(sessions, (with_image, with_image, {"input_ids": ids}), strict=True):
        with torch.no_grad(), session.calibrate(model):
            model(**batch)
    assert sessions[0].units() == sessions[1].units()
    assert any("producer" in unit for unit in sessions[0].units())
    # The tower, which saw nothing, stays in float.
    assert sessions[2].quantize(model, "w8a8", tmp_path, verify=True).verification.sqnr_db > 25


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Llama4ForCausalLM", {"intermediate_size_mlp": 128, "head_dim": 32}),
        (
            "GraniteMoeHybridForCausalLM",
            {
                "layer_types": ["mamba", "attention"],
                "shared_intermediate_size": 128,
                "mamba_n_heads": 8,
                "mamba_d_state": 16,
                "mamba_chunk_size": 16,
            },
        ),
    ],
)
def test_block_by_block_on_one_batch_that_is_no_list(client, kind, options):
    model = build(
        kind, **options, intermediate_size=128, num_key_value_heads=2, num_local_experts=2
    )
    batch = transformers.BatchEncoding({"input_ids": torch.randint(3, 100, (8, 32))})
    report = client.quantize_sequentially(model, batch, "w8a8-best", format="compressed-tensors")
    assert any("experts" in name for name in report.layers)
    want = logits(model)
    with report.emulate(model):
        assert decibels(logits(model), want) > 15
    with pytest.raises(quantd.InvalidInputError, match="is text"):
        client.quantize_sequentially(model, ["some words"], "w8a8-best")
