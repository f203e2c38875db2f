"""Block by block, for models that are not in memory, and runs that do not end well."""

import json
import os
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from checkpoints import decibels, files, load, logits, tensors
from models import NAMES, batches, build, tiny
from safetensors.torch import load_file, save_file
from test_checkpoints import bf16
from test_model_loss import best
from test_sequential import Residual

import quantd
from quantd._service import Service
from quantd._torch.model.stored import StoredModel
from quantd._torch.observe.grams import Gram
from quantd._torch.sequential import recording

pytestmark = pytest.mark.filterwarnings("error:the output lacks", "ignore:the finished work")

DATA = batches(9)  # Enough for the model's gradients to be used.
BEST = "w4a16-best"


def assert_same_tensors(got, want):
    got, want = tensors(got), tensors(want)
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert torch.equal(got[name].view(torch.uint8), tensor.view(torch.uint8)), name


def loaded(folder, **options):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, **options)


@pytest.mark.parametrize("name", [each for each in NAMES if each != "gpt2"])
def test_a_folder_gives_what_its_loaded_model_does(client, tmp_path, name):
    tiny(name).bfloat16().save_pretrained(tmp_path / "in", max_shard_size="200KB")
    for source, output in ((tmp_path / "in", "ours"), (loaded(tmp_path / "in"), "loaded")):
        client.quantize_sequentially(source, DATA, BEST, tmp_path / output)
    assert_same_tensors(tmp_path / "ours", tmp_path / "loaded")
    assert sorted(os.listdir(tmp_path)) == ["in", "loaded", "ours"]
    assert decibels(logits(loaded(tmp_path / "ours")), logits(loaded(tmp_path / "in"))) > 8


def test_a_folder_with_older_names_and_a_part_that_is_not_loaded(client, tmp_path):
    model = tiny("gpt2")
    model.save_pretrained(tmp_path / "in")
    file = tmp_path / "in/model.safetensors"
    bare = {name.removeprefix("transformer."): each for name, each in load_file(file).items()}
    save_file(bare | {"draft.weight": torch.ones(2, 2)}, file, {"format": "pt"})
    with pytest.warns(UserWarning, match='does not load 1 of the weights.*"draft.weight"'):
        client.quantize_sequentially(tmp_path / "in", DATA, BEST, tmp_path / "a.safetensors")
    client.quantize_sequentially(model, DATA, BEST, tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


def with_a_head_of_its_own(folder):
    tiny("gqa").save_pretrained(folder)
    weights = load_file(folder / "model.safetensors") | {"lm_head.weight": torch.randn(128, 128)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


MARIAN = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_attention_heads": 4}
ODD_FOLDERS = {
    "a tie that the checkpoint breaks": with_a_head_of_its_own,
    "a table that is computed in F32": lambda folder: (
        build("GPTJForCausalLM", rotary_dim=16).bfloat16().save_pretrained(folder)
    ),
    "a table that is not saved": lambda folder: build(
        "MarianMTModel", decoder_start_token_id=0, **MARIAN
    ).save_pretrained(folder),
}


@pytest.mark.parametrize("save", ODD_FOLDERS.values(), ids=ODD_FOLDERS)
def test_a_folder_is_read_as_its_loader_reads_it(tmp_path, save):
    save(tmp_path)
    skeleton = StoredModel(tmp_path).skeleton
    ours, theirs = (
        dict([*each.named_parameters(remove_duplicate=False), *each.named_buffers()])
        for each in (skeleton.root, loaded(tmp_path))
    )
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        torch.testing.assert_close(skeleton.values(ours[name]), tensor, rtol=0, atol=0, msg=name)


def test_experts_that_the_format_leaves_in_float(client, tmp_path):
    sizes = {"intermediate_size": 128, "moe_num_experts": 4, "num_key_value_heads": 4}
    model = build("AriaTextForCausalLM", **sizes)
    with pytest.warns(UserWarning, match="not quantized"):
        report = client.quantize_sequentially(model, DATA, BEST, tmp_path, verify=True)
    assert any("shared_experts" in name for name in report.layers)


def test_a_folder_in_fp8_is_read_as_floats(client, tmp_path):
    client.quantize(bf16("llama"), "fp8-block", tmp_path / "fp8")
    client.dequantize(tmp_path / "fp8", tmp_path / "float")
    for name in ("fp8", "float"):
        client.quantize_sequentially(tmp_path / name, DATA, BEST, tmp_path / f"of-{name}")
    assert_same_tensors(tmp_path / "of-fp8", tmp_path / "of-float")
    assert decibels(logits(load(tmp_path / "of-fp8")), logits(bf16("llama"))) > 8


def test_a_name_is_looked_up_in_the_hubs_cache(tmp_path):
    commit, repository = "0" * 40, tmp_path / "hub/models--someone--tiny"
    tiny("llama").save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    program = """
import quantd, torch
run = quantd.connect(store="sqlite::memory:").quantize_sequentially
run("someone/tiny", [torch.arange(32)[None]], "w4a16-best", "out", verify=True)
run("someone/else", [torch.arange(32)[None]], "w4a16-best", "other")
"""
    variables = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert 'NotFoundError: "someone/else" is no folder' in done.stderr
    assert decibels(logits(load(tmp_path / "out")), logits(tiny("llama"))) > 5


@pytest.mark.parametrize("output", ["in", "in/model.safetensors"])
def test_a_folder_is_not_its_own_output(client, tmp_path, output):
    tiny("llama").save_pretrained(tmp_path / "in")
    before = files(tmp_path / "in")
    with pytest.raises(quantd.InvalidInputError, match="would replace"):
        client.quantize_sequentially(tmp_path / "in", DATA, BEST, tmp_path / output)
    assert files(tmp_path / "in") == before


def test_a_folder_that_does_not_fit_its_config_is_refused(client, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "in")
    config = json.loads((tmp_path / "in/config.json").read_text())
    for change, words in (
        ({"num_hidden_layers": 3}, 'lacks tensor "model.layers.2'),
        ({"intermediate_size": 128}, r"has shape \[256, 128\]"),
        ({"architectures": ["OwnModel"]}, "has no OwnModel"),
    ):
        (tmp_path / "in/config.json").write_text(json.dumps(config | change))
        with pytest.raises(quantd.InvalidInputError, match=words):
            client.quantize_sequentially(tmp_path / "in", DATA, BEST, tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("name", ["gqa", "moe"])
def test_a_model_that_is_offloaded_to_disk(client, tmp_path, name):
    tiny(name).save_pretrained(tmp_path / "in")
    places = dict.fromkeys(("model.rotary_emb", "model.layers.0", "model.norm"), "cpu")
    places |= dict.fromkeys(("model.embed_tokens", "model.layers.1", "lm_head"), "disk")
    model = loaded(tmp_path / "in", device_map=places, offload_folder=tmp_path / "offloaded")
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    before = logits(model)
    for source, output in ((model, "ours"), (tiny(name), "whole")):
        client.quantize_sequentially(source, DATA, BEST, tmp_path / output)
    assert_same_tensors(tmp_path / "ours", tmp_path / "whole")
    assert torch.equal(logits(model), before)


def test_hidden_states_on_disk_give_the_same_result(client, monkeypatch):
    want = client.quantize_sequentially(tiny("llama"), DATA, BEST).artifact.tensors
    monkeypatch.setattr(recording, "IN_MEMORY_BYTES", 20_000)
    got = client.quantize_sequentially(tiny("llama"), DATA, BEST).artifact.tensors
    assert all((got[name].data == each.data).all() for name, each in want.items())


def test_no_gram_matrix_reaches_the_store(tmp_path):
    client = quantd.connect(store=f"sqlite:{tmp_path}/db", backend="cpu")
    model = tiny("llama", intermediate_size=2048, num_hidden_layers=1)
    report = client.quantize_sequentially(model, DATA, best(guard=False))
    assert all("damping" in layer["output"] for layer in report.layers.values())
    # The widest would take 8 MB even in F32, and SQLite's files do not shrink.
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2_000_000


def test_an_embedded_server_holds_the_only_copy_of_a_gram_matrix(client, monkeypatch):
    sums, alive_at_the_end = [], []
    take_triangle, quantize = Gram.take_triangle, Service.quantize

    def taking(gram):
        triangle = take_triangle(gram)
        sums.append(weakref.ref(triangle.base))
        return triangle

    def quantizing(service, tensors, options):
        report = quantize(service, tensors, options)
        alive_at_the_end.extend(each() is not None for each in sums)
        return report

    monkeypatch.setattr(Gram, "take_triangle", taking)
    monkeypatch.setattr(Service, "quantize", quantizing)
    client.quantize_sequentially(tiny("llama"), batches(2), "w4a16-best")
    assert alive_at_the_end and not any(alive_at_the_end)


def test_layers_that_share_an_input_but_not_a_rule_each_get_its_gram_matrix(client):
    rules = [
        {"match": match, "method": {"per_block": {"group_size": size}}, "rounding": {"gptq": {}}}
        for match, size in ((".*k_proj", 32), (".*[qv]_proj", 64))
    ]
    layers = client.quantize_sequentially(tiny("llama"), DATA, {"rules": rules}).layers
    assert len(layers) == 6 and all("damping" in layer["output"] for layer in layers.values())


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(8))

    def forward(self, x):
        routes = x[:, :8].argmax(1)
        for number, expert in enumerate(self.experts):
            x = x.index_put((routes == number,), expert(x[routes == number]), accumulate=True)
        return x


def test_experts_that_are_modules_share_one_pass(client):
    torch.manual_seed(0)
    model, passes = torch.nn.Sequential(Experts()), []
    model[0].experts[0].register_forward_hook(lambda _, args, out: passes.append(len(out) > 10))
    report = client.quantize_sequentially(model, [torch.randn(400, 16)], "int4", group_size=16)
    assert sum(int(layer["rows_observed"]) for layer in report.layers.values()) == 400
    assert sum(passes) == 1


def test_many_small_experts_are_folded_in_shared_calls(client):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = tiny("moe", num_local_experts=192, num_experts_per_tok=96, **sizes)
    report = client.quantize_sequentially(model, DATA, "w8a8-best")
    downs = [layer for name, layer in report.layers.items() if name.endswith(".w2")]
    assert [layer["smoothing"]["folded_into"] for layer in downs] == [
        layer["name"].replace("w2", "w3") for layer in downs
    ]
    want = logits(model)
    with report.emulate(model):
        assert len(downs) == 192 and decibels(logits(model), want) > 30


class Steered(torch.nn.Module):
    """Between its blocks it adds to the hidden state, if it is given something to add."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Residual() for _ in range(3))

    def forward(self, x, shift=None):
        for block in self.blocks:
            x = block(x if shift is None else x + shift)
        return x


class Gated(Residual):
    def forward(self, x, gate):
        return x + self.linear(x * gate), gate + x.mean()


class Gates(torch.nn.Module):
    """Each block hands the next a second value."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Gated() for _ in range(3))

    def forward(self, x):
        gate = torch.ones(())
        for block in self.blocks:
            x, gate = block(x, gate)
        return x


@pytest.mark.parametrize("kind", [Steered, Gates])
def test_blocks_are_run_for_what_else_they_give_the_next(client, kind):
    torch.manual_seed(0)
    model, x = kind(), torch.randn(64, 16) + 1
    data = [(x,), (x, 3.0)] if kind is Steered else [(x,)]
    energies = []
    last = model.blocks[2].linear
    with (
        torch.no_grad(),
        last.register_forward_hook(lambda *a: energies.append(a[2].square().sum())),
    ):
        for batch in data:
            model(*batch)
    report = client.quantize_sequentially(model, data, "int8", correction=0)
    signal = report.layers["blocks.2.linear"]["output"]["signal"]
    assert signal == pytest.approx(float(sum(energies)), rel=0.01)


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(64), torch.nn.Linear(64, 64)
        self.norm.weight.data = (1.5 * torch.randn(64)).exp()

    def forward(self, x):
        return x + 0.1 * self.linear(self.norm(x))


class Borrowing(torch.nn.Sequential):
    def forward(self, x):
        return self[-1].norm(super().forward(x))


def test_nothing_is_folded_into_a_norm_that_is_also_used_outside_its_block(client):
    torch.manual_seed(0)
    model, x = Borrowing(Normed(), Normed()), torch.randn(4, 50, 64)
    report = client.quantize_sequentially(model, [x], "w8a8-best")
    folded = [layer["smoothing"]["folded_into"] for layer in report.layers.values()]
    assert folded == ["0.norm", ""]
    with torch.no_grad():
        want = model(x)
        with report.emulate(model):
            assert decibels(model(x), want) > 40


class Noting(Residual):
    def forward(self, x, notes):
        notes["last"] = self.linear(x + notes.get("last", 0))
        return x + notes["last"]


class Notes(torch.nn.ModuleList):
    def forward(self, x):
        notes = {}
        for block in self:
            x = block(x, notes)
        return x


def test_what_blocks_leave_in_an_argument_does_not_depend_on_earlier_runs(client, tmp_path):
    torch.manual_seed(0)
    run = Run(client, tmp_path, Notes(Noting() for _ in range(4)))
    run.output = tmp_path / "out.safetensors"
    options = {"data": [torch.randn(64, 16)], "recipe": BEST, "group_size": 16}
    run(**options)
    want = run.output.read_bytes()
    run.output.unlink()
    run(stop_at=2, **options)
    run(**options)
    assert run.output.read_bytes() == want


def test_an_encoder_and_a_decoder_from_a_folder(client, tmp_path):
    sizes = {"d_kv": 32, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    build("T5ForConditionalGeneration", **sizes).save_pretrained(tmp_path / "in")
    data = [batch | {"decoder_input_ids": batch["input_ids"]} for batch in DATA]
    for source, output in ((tmp_path / "in", "ours"), (loaded(tmp_path / "in"), "loaded")):
        client.quantize_sequentially(source, data, "w8a8-best", tmp_path / output)
    assert_same_tensors(tmp_path / "ours", tmp_path / "loaded")


class Run:
    """Of a model with four blocks, which can be stopped once some are done."""

    def __init__(self, client, folder, source):
        self.client, self.folder, self.source = client, folder, source
        self.output, self.work = folder / "out", folder / "out.quantd-partial"

    def __call__(self, stop_at=None, data=DATA, recipe=BEST, on_progress=None, **options):
        self.reached = []

        def note(done, total):
            self.reached.append(round(4 * done / total))
            if on_progress:
                on_progress()
            if self.reached[-1] == stop_at:
                raise KeyboardInterrupt

        arguments = (self.source, data, recipe, self.output)
        if stop_at is None:
            return self.client.quantize_sequentially(*arguments, progress=note, **options)
        with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="work is kept"):
            self.client.quantize_sequentially(*arguments, progress=note, **options)
        assert not self.output.exists()

    def change_weights(self):
        if isinstance(self.source, torch.nn.Module):
            with torch.no_grad():
                self.source.model.layers[3].mlp.up_proj.weight.mul_(2)
        else:
            tiny("llama", num_hidden_layers=4, initializer_range=0.1).save_pretrained(self.source)


@pytest.fixture(params=["module", "folder"])
def run(request, client, tmp_path):
    model = tiny("llama", num_hidden_layers=4)
    model.save_pretrained(tmp_path / "in")
    return Run(client, tmp_path, model if request.param == "module" else tmp_path / "in")


@pytest.mark.filterwarnings("ignore:.*sensitivit")
@pytest.mark.parametrize("options", [{}, {"correction": 0, "target_bits": 5}], ids=str)
def test_a_stopped_run_goes_on_to_the_same_bytes(run, options):
    whole = run(**options)
    want = files(run.output)
    shutil.rmtree(run.output)
    run(stop_at=1, **options)
    run(stop_at=3, **options)
    assert run.reached == [1, 2, 3]
    assert len(list(run.work.glob("scratch/*states*"))) == 2, "one block's, and their index"
    run(stop_at=4, **options)
    resumed = run(**options)
    assert run.reached == [4]
    assert files(run.output) == want and resumed.data == whole.data
    assert not run.work.exists()
    with pytest.raises(quantd.StateError, match="from_pretrained"):
        resumed.emulate(tiny("llama"))


def test_a_run_does_not_go_on_from_another(run):
    run(stop_at=2)
    for options, what in (
        ({"data": batches(4, seed=1)}, "the batches"),
        ({"recipe": "w8a8-best"}, "the recipe"),
        ({"group_size": 64}, "the recipe"),
        ({"correction": 0.25}, "the correction"),
        ({"ignore": ".*o_proj"}, "the layers to ignore"),
    ):
        with pytest.raises(quantd.StateError, match=f"changed since: {what}.*restart=True"):
            run(**options)
    run(stop_at=3)
    assert run.reached == [2, 3]
    run.change_weights()
    with pytest.raises(quantd.StateError, match=r"changed since: the (file|model's weights)"):
        run()
    run(restart=True)
    assert run.reached == [0, 1, 2, 3, 4]


def test_a_resumed_run_holds_earlier_blocks_to_min_sqnr(run):
    run(stop_at=4)
    with pytest.raises(quantd.StateError, match="SQNR below 60"):
        run(min_sqnr=60)
    assert not run.output.exists()


def test_a_module_does_not_go_on_from_a_folder_or_the_reverse(run):
    run(stop_at=1)
    is_module = isinstance(run.source, torch.nn.Module)
    run.source = run.folder / "in" if is_module else loaded(run.source)
    with pytest.raises(quantd.StateError, match="changed since: the kind of run"):
        run()


def test_weights_that_change_during_a_run_are_an_error(run):
    with pytest.raises(quantd.QuantdError, match="changed"):
        run(on_progress=run.change_weights)
    assert not run.output.exists()


def test_lost_hidden_states_are_named(run):
    run(stop_at=2)
    (run.work / "scratch/rank-0-states-2").write_bytes(b"cut")
    with pytest.raises(quantd.StateError, match=r"hidden states.*cut short.*restart=True"):
        run()


def test_an_output_that_cannot_be_written_is_refused_before_any_pass(client, tmp_path):
    model, calls = tiny("llama"), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    (tmp_path / "file").touch()
    with pytest.raises(quantd.QuantdError, match="file"):
        client.quantize_sequentially(model, DATA, BEST, tmp_path / "file/out")
    assert not calls


def test_a_dry_run_predicts_the_disk_that_the_run_takes(run):
    forecast = run(dry_run=True).data["forecast"]
    assert os.listdir(run.folder) == ["in"]
    most = []

    def measure():
        most.append(sum(file.stat().st_size for file in run.work.rglob("*") if file.is_file()))

    run(on_progress=measure)
    assert max(most) <= int(forecast["disk_bytes"]) <= 1.5 * max(most)
