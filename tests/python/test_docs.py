"""Runs the manual's examples, on tiny models, and follows its links."""

import contextlib
import inspect
import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf_models
import llama_cpp
import models
import onnx
import onnx_models
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from training_worker import trainer_of

import quantd

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(*languages, holding=""):
    found = [
        pytest.param(page.stem, code, id=page.stem)
        for page in PAGES
        for language, code in FENCE.findall(page.read_text())
        if language in languages and re.search(holding, code)
    ]
    assert found
    return found


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("build").symlink_to(ROOT / "build")
    for name in ("model", "my-model"):
        models.tiny("llama").save_pretrained(name)
        models.save_tokenizer(name)
    shutil.copy(ROOT / "LICENSE", "text.txt")
    for rank in range(2):
        save_file({"a": torch.randn(4, 8)}, f"rank{rank}.safetensors")
    graph = "(float[n, 128] x) => (float[n, 8] y) { y = MatMul(x, w) }"
    onnx.save(onnx_models.parse(graph, w=(128, 8)), "model.onnx")
    trainer = models.nnue_trainer().state_dict()
    save_file(trainer, "trainer.safetensors")
    torch.save({"state_dict": trainer}, "last.ckpt")


@contextlib.contextmanager
def serving(command):
    """Runs a command line of quantd on a free port of loopback, and gives the port."""
    command = re.sub(r" --listen \S+", "", command) + " --listen 127.0.0.1:0 --backend cpu"
    with subprocess.Popen(command.split(), stderr=subprocess.PIPE, text=True) as server:
        try:
            yield json.loads(server.stderr.readline())["address"].split(":")[1]
        finally:
            server.terminate()


def shell(command):
    subprocess.run(["bash", "-ec", command], check=True)


@pytest.mark.filterwarnings("ignore:.*loads this net of 16 only if")
@pytest.mark.parametrize(("page", "code"), blocks("python"))
def test_python(folder, monkeypatch, page, code):
    client, signature = quantd.connect(), inspect.signature(quantd.connect)
    monkeypatch.setattr(quantd, "connect", lambda *a, **k: signature.bind(*a, **k) and client)
    model = models.nnue_trainer() if page == "nnue" else models.tiny("llama")
    client.quantize("model", "lpbq", "raw.safetensors")
    names = {"quantd": quantd, "client": client, "model": model, "loader": models.batches(2)}
    names["batches"] = [{"x": onnx_models.noise(4, 128)}]
    names |= {"torch": torch, "trainer": trainer_of(model, Path("logs"), [], steps=2)}
    one_rank = code.replace("expected_writers=1024", "expected_writers=1")
    before = set(Path().iterdir())
    exec(one_rank.replace("    ...", "    model(**loader[0])"), names)
    assert set(Path().iterdir()) > before


@pytest.mark.parametrize(("page", "code"), blocks("sh", holding=r"\A(\S*/)?quant(d|ctl) "))
def test_commands(folder, page, code):
    if "--tls-cert" in code:
        shutil.copy(ROOT / "deploy/make-secrets", ".")
        shell("./make-secrets && cp secrets/* . && mv tls.crt server.crt && mv tls.key server.key")
    if ".gguf" in code:
        for name in ("model", "my-model"):
            gguf_models.write(gguf_models.small("llama"), f"{name}-f16.gguf")
        flags = ["-f", "text.txt", "-c", gguf_models.CONTEXT, "--chunks", 2, "-t", 1]
        llama_cpp.run("imatrix", "-m", "model-f16.gguf", *flags, "-o", "imatrix.gguf")
    first, _, rest = code.partition("\n")
    if not first.startswith("quantd "):
        return shell(code)
    with serving(first) as port:
        shell(rest.replace("quantd.internal:50051", f"localhost:{port}"))


@pytest.mark.parametrize("page", ["README", "commands", "tutorial"])
def test_commands_that_run_a_model(folder, page):
    """A page's commands in their order, on a tiny model, with the package as it is installed."""
    [text] = [each.read_text() for each in PAGES if each.stem == page]
    lines = [code for _, code in FENCE.findall(text) if re.match("python -[mc] |MODEL=", code)]
    for name in ("docs", "LICENSE"):
        Path(name).symlink_to(ROOT / name)
    shell(re.sub(r"MODEL=\S+", "MODEL=my-model", "".join(lines)))
    assert list(Path().glob("*/model.safetensors"))[2:]


@pytest.mark.parametrize(("page", "code"), blocks("json", "jsonc"))
def test_json(folder, client, session, page, code):
    kind = re.match(r'\{"(\w+)"', code)[1]
    secrets = iter("abc")
    Path("example.json").write_text(re.sub(r'"\.\.\."', lambda _: f'"{next(secrets) * 16}"', code))
    if kind == "rules":
        model = models.tiny("llama")
        with session.calibrate(model):
            model(**models.batches(1)[0])
        assert session.quantize(model, "example.json").totals["layers"] == 14
    elif kind == "units":
        shell("quantctl observe rank0.safetensors --session s")
        shell("quantctl sessions set-units s example.json")
    elif kind == "tenants":
        with serving("quantd --tenants example.json") as port:
            shell(f"QUANTD_TOKEN={'c' * 16} quantctl sessions list --server 127.0.0.1:{port}")
    else:
        client.quantize({"proj.weight": torch.randn(64, 128)}, "int4", "out.safetensors")
        with safe_open("out.safetensors", "pt") as file:
            assert json.loads(file.metadata()["quantd.encodings"]) == [json.loads(code)]


def test_cpp(folder):
    (lists,), (sketch,) = ([block.values[1] for block in blocks(kind)] for kind in ("cmake", "cpp"))
    include, _, body = sketch.partition("\n")
    save_file({"proj.weight": torch.randn(8, 256)}, "model.safetensors")
    Path("CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.25)\n{lists}")
    with serving("quantd") as port:
        Path("app.cc").write_text(
            f"{include}\nint main() {{ const std::vector<float> input(128 * 256, 1);\n"
            f"{body.replace('50051', port)} return !status.ok() || !report.ok(); }}"
        )
        shell("cmake --install build --prefix prefix")
        shell("cmake -B app -G Ninja -DCMAKE_PREFIX_PATH=$PWD/prefix && ninja -C app && app/app")
    assert Path("int8.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for link in re.findall(r"\]\(([^):]+)\)", FENCE.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], link
