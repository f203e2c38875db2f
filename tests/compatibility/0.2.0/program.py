"""A user of what release 0.2.0 added to the Python package. Later releases must run it as it is.

    program.py ADDRESS

../test_releases.py says what it finds in its folder.
"""

import copy
import io
import json
import pickle
import runpy
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import TestCase, mock

import gguf
import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import quantd
import quantd.onnx
from quantd.trainer import ExportCallback

ADDRESS = sys.argv[1]
TLS = {"tls_ca": "tls.crt", "tls_cert": "tls.crt", "tls_key": "tls.key"}
RANDOM = np.random.default_rng(0)
TOKENS = torch.from_numpy(RANDOM.integers(256, size=(8, 32)))
UP = "model.layers.0.mlp.up_proj"
raises = TestCase().assertRaises


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def sqnr(exact, approximate):
    return 10 * np.log10(float((exact**2).sum() / ((exact - approximate) ** 2).sum()))


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=257, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def presets(client):
    session, x, w = client.session(), noise(512, 128), noise(128, 128)
    session.observe("a", x)
    session.observe("a", x, role="gram")
    for names, least_sqnr, bits in [
        ("w2a16-asym w2a16-asym-best", 5, 2),
        ("w3a16 w3a16-best", 11, 3),
        ("w4a16-signed w4a16-signed-best w4a16-asym w4a16-asym-best w4a8 w4a8-best", 17, 4),
        ("nvfp4-a4 nvfp4-a4-best mxfp4-a4 mxfp4-a4-best", 16, 4),
        ("w5a16", 23, 5),
        ("w6a16", 29, 6),
        ("w8a16", 41, 8),
        ("mxfp8", 28, 8),
    ]:
        for name in names.split():
            artifact = session.quantize({"a.weight": w}, name).artifact
            floats = client.dequantize(artifact)["a.weight"].numpy()
            # No quantizer gains more than 6.02 dB a bit on Gaussian values.
            assert least_sqnr < sqnr(w, floats) < 6.02 * bits, name


def recipes(client):
    session, w = client.session(), noise(16, 64)
    x = noise(512, 64) @ noise(64, 64)
    session.observe("a", x)
    session.observe("a", x, role="gram")

    def run(per_block, **fields):
        rule = {"match": "a", "method": {"per_block": per_block}, **fields}
        report = session.quantize({"a.weight": w}, {"rules": [rule]})
        return report.artifact.tensors, report.layers["a"]

    int3 = {"bits": 3, "group_size": 16, "scale_fit": "ends", "signed_scales": True}
    tensors, nearest = run(int3, measure_output=True)
    codes, scales = tensors["a.weight"].numpy(), tensors["a.scales"].numpy()
    assert (codes.min(), codes.max()) == (-4, 3)
    blocks = w.reshape(16, 4, 16)
    assert_array_equal(scales < 0, blocks.max(2) > -blocks.min(2))
    error = sqnr(x @ w.T, x @ (codes * scales.repeat(16, 1)).T)
    assert_allclose(nearest["output"]["sqnr_db"], error, atol=0.01)
    assert "output" not in run(int3, measure_output=False)[1]
    gptq = {"rounding": {"gptq": {"across_rows": True, "output_damping": 0.5}}, "guard": True}
    assert run(int3, **gptq, train_scales=True)[1]["output"]["sqnr_db"] > error + 0.5
    assert_array_equal(run(int3, **gptq, skip_fitting=True)[0]["a.weight"].numpy(), codes)

    fp4 = {"format": "fp4_e2m1", "group_size": 16, "scale_type": "fp8_e4m3"}
    tensors, _ = run(fp4, activations=fp4 | {"scales": "group"}, shift_inputs=True)
    assert_allclose(tensors["a.activation_global_scale"].numpy(), 448 * 6 / abs(x).max(), 1e-5)
    tensors, _ = run({"codec": "q8_0"})
    expected = gguf.quantize(w, gguf.GGMLQuantizationType.Q8_0)
    assert_array_equal(tensors["a.weight_blocks"].numpy(), expected)


def evaluating(client):
    model = language_model()
    report = client.quantize(model, "w4a16", "w4", group_size=32, ignore=".*down_proj", verify=True)
    assert len(report.layers) == 12 and isinstance(report.verification, quantd.Verification)
    assert pickle.loads(pickle.dumps(report)).data == report.data
    emulated = copy.deepcopy(model)
    report.emulate(emulated)
    exact, rounded = logits(model), logits(emulated)
    assert_allclose(quantd.verify(model, "w4", [TOKENS]).sqnr_db, sqnr(exact, rounded), atol=0.05)
    with raises(quantd.StateError):
        quantd.verify(model, "w4", min_sqnr=60)
    with quantd.fake_quantize(model, "w4a16", group_size=32, ignore=".*down_proj") as training:
        assert set(training.layers) == report.layers.keys()
        assert_allclose(logits(model), rounded, atol=1e-5)
        model(TOKENS, labels=TOKENS).loss.backward()
    assert model.get_submodule(UP).weight.grad.any() and torch.equal(logits(model), exact)
    floats = client.dequantize("w4")[f"{UP}.weight"].torch()
    weight = model.state_dict()[f"{UP}.weight"]
    assert_allclose(sqnr(weight, floats), report.layers[UP]["sqnr_db"], atol=0.01)

    p, q = (each[:, :-1].double().log_softmax(2) for each in (exact, rounded))
    kl = (p.exp() * (p - q)).sum(2).mean(1)
    result = quantd.evaluate(model, "w4", tokens=TOKENS)
    assert isinstance(result, quantd.Evaluation) and result.tokens == 8 * 31
    assert_allclose(
        [result.kl.value, result.kl.standard_error], [kl.mean(), kl.std() / 8**0.5], 0.02
    )
    for estimate, each in ((result.float_perplexity, p), (result.perplexity, q)):
        assert_allclose(estimate.value, (-each.gather(2, TOKENS[:, 1:, None]).mean()).exp(), 1e-5)
    with quantd.Evaluator(model, tokens=TOKENS, device="cpu") as evaluator:
        assert evaluator.evaluate(model).top_1_agreement == quantd.Estimate(1, 0)
    report.add_evaluation(result)
    assert report.data["evaluation"]["kl"]["value"] == result.kl.value
    assert 0 < len(report.summary()) < len(str(report))


def commands(client):
    def command(line):
        """`python -m quantd`, but in this process, which has imported PyTorch already."""
        with (
            mock.patch("sys.argv", ["quantd", *line.split()]),
            redirect_stdout(io.StringIO()) as out,
        ):
            try:
                runpy.run_module("quantd", run_name="__main__")
            except SystemExit as error:
                if error.code:
                    raise
        return out.getvalue()

    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("float")
    language_model().save_pretrained("float")
    Path("text.jsonl").write_text(json.dumps({"body": str(noise(200).tolist())}))
    data = "--text text.jsonl --field body --window-length 32 --device cpu --json"
    quantize = f"quantize float {data} --windows 8 --evaluation-windows 4"
    report = json.loads(
        command(f"{quantize} --recipe w4a16-best -o best --kv-cache fp8 --max-kl 1")
    )
    assert report["evaluation"]["tokens"] == 4 * 31 and report["errors_are_of_outputs"]
    assert load_file("best/model.safetensors")["model.layers.0.self_attn.k_scale"] > 0
    result = json.loads(command(f"evaluate float best {data} --windows 3"))
    assert result["tokens"] == 3 * 31 and 0 < result["kl_standard_error"] < result["kl"] < 0.01
    command("verify float best --min-sqnr 10")
    with raises(SystemExit):
        command(f"{quantize} --recipe w3a16 -o poor --max-kl 1e-9")
    assert not Path("poor").exists() and Path("poor.quantd-unchecked").exists()


def resuming(client):
    language_model().save_pretrained("source")

    def run(output, recipe="w8a8", **options):
        client.quantize_sequentially("source", [TOKENS], recipe, output, device="cpu", **options)
        return Path(output, "model.safetensors").read_bytes()

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    for output in ("resumed", "restarted"):
        with raises(KeyboardInterrupt):
            run(output, progress=interrupt)
        assert not Path(output).exists() and Path(f"{output}.quantd-partial").exists()
    with raises(quantd.StateError):
        run("resumed", "fp8-static")
    assert run("resumed") == run("whole") != run("restarted", "fp8-static", restart=True)


def training(client):
    model, session = language_model(), client.session()
    with session.calibrate(model, "w8a8-best") as calibration:
        logits(model)
        assert session.quantize(model, "w8a8-best").layers[UP]["rows_observed"] == TOKENS.numel()
        calibration.reset()
        calibration.pause()
        logits(model)
        calibration.resume()
        model(TOKENS[:1])
    assert session.statistics(UP).rows[0] == session.statistics(UP, "gram").rows[0] == 32

    exports = ExportCallback("w8a8", "exports", every=2, client=client, calibration_steps=1)
    arguments = transformers.TrainingArguments(
        "trainer", max_steps=3, per_device_train_batch_size=2, save_strategy="no", use_cpu=True
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[exports]).train()
    observed = {step: each.layers[UP]["rows_observed"] for step, each in exports.reports.items()}
    assert observed == {2: 2 * 32, 3: 2 * 32}
    assert quantd.verify(model, "exports/step-3").sqnr_db > 30


def gguf_files(client):
    w, name = noise(32, 256), "blk.0.attn_q.weight"
    writer = gguf.GGUFWriter("float.gguf", "llama")
    writer.add_block_count(1)
    writer.add_tensor(name, w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for preset, kind, least_sqnr in [("q4_k_m", "Q4_K", 21), ("iq4_xs", "IQ4_XS", 21)]:
        client.quantize("float.gguf", preset, f"{preset}.gguf", format="gguf")
        (tensor,) = gguf.GGUFReader(f"{preset}.gguf").tensors
        floats = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert tensor.tensor_type.name == kind and sqnr(w, floats) > least_sqnr
        assert_allclose(client.dequantize(f"{preset}.gguf")[name].numpy(), floats, atol=1e-6)


def onnx_models(client):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        main (float[n, 64] x) => (float[n, 16] y) { y = MatMul(x, w) }""")
    gains = np.geomspace(0.1, 10, 64, dtype=np.float32)
    x, w = noise(512, 64) @ noise(64, 64) * gains, noise(64, 16) / gains[:, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    session = client.session()
    quantd.onnx.calibrate(session, model, [x], gram=True)

    def run(function, service, **options):
        """Returns the output's SQNR, the operators, and the weight's codes."""
        report = function(service, model, "out.onnx", batches=[x], check=True, **options)
        measured = sqnr(x @ w, onnxruntime.InferenceSession("out.onnx").run(None, {"x": x})[0])
        assert_allclose(report.data["output_sqnr_db"], measured, atol=0.05)
        graph = onnx.load("out.onnx").graph
        codes = max(map(onnx.numpy_helper.to_array, graph.initializer), key=np.size)
        return measured, [node.op_type for node in graph.node], codes

    nbits, qdq = quantd.onnx.quantize_nbits, quantd.onnx.quantize
    plain, operators, _ = run(nbits, client, bits=4, group_size=16, search=False)
    assert operators == ["MatMulNBits"] and 10 < plain < run(nbits, session, group_size=16)[0] - 1
    assert run(nbits, session, bits=8, zero_points=True, gptq=False)[0] > plain + 15
    assert "MatMulNBits" in run(quantd.onnx.quantize_lpbq, client, target="onnxruntime")[1]
    plain, _, codes = run(qdq, session, reduce_range=True, attention=False)
    assert abs(codes).max() == 63
    smoothed, _, codes = run(qdq, session, target="onnx", smooth=True, unsigned_weights=True)
    assert smoothed > plain + 10 and codes.dtype == np.uint8


def nnue(client):
    method = {"nnue": {"role": "hidden", "weight_scale": 32, "bias_scale": 1000}}
    layer = {"a.weight": np.ones((2, 32), np.float32), "a.bias": np.ones(2, np.float32)}
    tensors = client.quantize(layer, {"rules": [{"match": "a", "method": method}]}).artifact.tensors
    assert (tensors["a.weight"].numpy() == 32).all() and (tensors["a.bias"].numpy() == 1000).all()


def leases(session, alive):
    """A writer that was dropped lapses, while an older one that is still held does not."""
    deadline = time.monotonic() + 300
    while not (writers := {each["name"]: each for each in session.writers()})["dead"]["lapsed"]:
        assert time.monotonic() < deadline
        time.sleep(0.25)
    assert not writers["alive"]["lapsed"] and writers["dead"]["host"]
    assert writers["alive"]["active_time"] > writers["dead"]["active_time"]
    alive.finish()
    report = session.quantize({"a.weight": noise(4, 8)}, "smoothquant", writer_wait=0)
    assert report.data["calibration"]["warnings"]


def main():
    torch.set_num_threads(1)
    client = quantd.connect(ADDRESS, token_file="token", tls_server_name="quantd.test", **TLS)
    # The lease runs out while the other parts run.
    session = client.session(expected_writers=1)
    alive, dead = session.writer("alive"), session.writer("dead")
    for writer in (alive, dead):
        writer.observe("a", noise(2, 8))
        writer.flush()
    dead.close()
    parts = (
        presets,
        recipes,
        evaluating,
        commands,
        resuming,
        training,
        gguf_files,
        onnx_models,
        nnue,
    )
    for part in parts:
        print(part.__name__, flush=True)
        part(client)
    leases(session, alive)


if __name__ == "__main__":
    main()
