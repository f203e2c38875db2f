"""The server as other programs see it."""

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
