"""Layers that are left alone stay so, under whatever name the loader gives them."""

import pytest
import torch
import transformers
from models import batches, tiny
from safetensors.torch import load_file, save_file

import quantd


def assert_loads_and_resembles(folder, model):
    loaded, found = type(model).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    with torch.no_grad():
        got, want = (each(**batches(1)[0])[0] for each in (loaded, model))
    assert (got - want).norm() < 0.3 * want.norm()


def test_a_tied_head_of_another_name(client, tmp_path):
    model = tiny("bert")
    model.save_pretrained(tmp_path / "float")
    for source in (model, tmp_path / "float"):
        client.quantize(source, "fp8", tmp_path / "out", assets=tmp_path / "float")
        assert_loads_and_resembles(tmp_path / "out", model)


def test_a_checkpoint_without_the_base_models_prefix(client, tmp_path):
    model = tiny("opt")
    assert isinstance(model, transformers.OPTForCausalLM)
    model.save_pretrained(tmp_path / "float")
    file = tmp_path / "float/model.safetensors"
    save_file({name.removeprefix("model."): t for name, t in load_file(file).items()}, file)
    fp8 = {"per_block": {"group_size": -1, "format": "fp8_e4m3"}}
    rule = {"match": r".*(_proj|fc1|1\.fc2)", "method": fp8, "activations": {"format": "fp8_e4m3"}}
    client.quantize(tmp_path / "float", {"rules": [rule]}, tmp_path / "out")
    assert_loads_and_resembles(tmp_path / "out", model)


def test_emulation_is_of_the_run_that_was_reported(session):
    model = tiny("llama")

    def calibrate():
        with session.calibrate(model), torch.no_grad():
            model(**batches(1)[0])

    calibrate()
    report = session.quantize(model, "fp8-static")
    with report.emulate(model), pytest.raises(quantd.StateError):
        calibrate()
    calibrate()
    with pytest.raises(quantd.StateError, match="have changed"):
        report.emulate(model)
