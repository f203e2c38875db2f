"""The server as other programs see it."""

import re
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

SERVICE = "quantd.v1.QuantizationService"


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def test_health_turns_to_not_serving_on_sigterm(server, channel):
    watch = health_pb2_grpc.HealthStub(channel).Watch(
        health_pb2.HealthCheckRequest(service=SERVICE)
    )
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    server.process.terminate()
    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    watch.cancel()


def test_reflection_is_enough_to_call_and_the_log_stays_json(server, channel):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    method = pool.FindServiceByName(SERVICE).methods_by_name["GetSession"]
    request = message_factory.GetMessageClass(method.input_type)(session={"name": 'x"}\n{'})
    with pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary(f"/{SERVICE}/GetSession")(request.SerializeToString())
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND
    logged = server.events()[-1]
    assert (logged["method"], logged["code"]) == ("GetSession", "NOT_FOUND")
    assert logged["message"] == failure.value.details()


def test_without_a_gpu_auto_says_why_and_cuda_is_an_error(build, server, quantctl, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs a working GPU" in quantctl("info", "--backend", "cuda", status=1).stderr
    first = server.events()[0]
    assert first["event"] == "using the CPU" or first["backend"].startswith("cuda")


def test_the_kernel_check_can_be_copied_to_another_machine(build):
    program = build / "bin/quantd-kernel-check"
    if not program.exists():
        pytest.skip("built without CUDA")
    headers = subprocess.check_output(["objdump", "-p", program], text=True)
    needed = re.findall(r"NEEDED +(\S+)", headers)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 34
    assert needed
    assert all(
        re.match(r"(libc|libm|libdl|librt|libpthread)\.so|ld-linux", name) for name in needed
    )
    assert program.stat().st_size < 40e6


def test_the_example_builds_against_an_installed_copy(build, server, tmp_path):
    prefix, example = tmp_path / "prefix", tmp_path / "example"
    source = build.parent / "examples/cpp"
    for arguments in (
        ["--install", build, "--prefix", prefix],
        ["-S", source, "-B", example, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", example],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    output = subprocess.check_output([example / "smooth_layer", server.address], text=True)
    assert "proj.weight: I8 [64, 256]" in output
    assert "1024 rows observed" in output
