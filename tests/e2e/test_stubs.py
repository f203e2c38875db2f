"""A whole job through generated grpcio stubs, as the protocol's comments describe it."""

import queue

import grpc
import numpy as np


class Call:
    def __init__(self, method, request_type):
        self.requests, self.request_type = queue.Queue(), request_type
        self.responses = method(iter(self.requests.get, None), timeout=60)

    def send(self, **fields):
        self.requests.put(self.request_type(**fields))

    def end(self):
        self.requests.put(None)
        return list(self.responses)


def test_calibrating_and_quantizing_with_stubs_alone(server, protocol):
    channel = grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])
    stub = protocol("service_pb2_grpc").QuantizationServiceStub(channel)
    stub.CreateSession(protocol("management_pb2").CreateSessionRequest(name="s"))

    observe = Call(stub.Observe, protocol("observe_pb2").ObserveRequest)
    observe.send(open={"session": {"name": "s"}, "writer": "rank0"})
    number = next(observe.responses).opened.committed + 1
    part = {"key": {"layer": "a"}, "raw": {"dtype": "DATA_TYPE_F32", "shape": [2, 2]}}
    observe.send(batch={"first": number, "last": number, "parts": [part]})
    observe.send(data=np.float32([[4, -1], [1, 0]]).tobytes())
    observe.send(finish={})
    assert observe.end()[-1].ack.committed == 1

    quantize = Call(stub.Quantize, protocol("quantize_pb2").QuantizeRequest)
    weight = {"layer": "a", "role": "weight", "dtype": "DATA_TYPE_F32", "shape": [1, 2]}
    rule = {"method": {"smoothquant": {}}}
    quantize.send(start={"rule": rule, "tensors": [weight], "session": {"name": "s"}})
    admission = next(quantize.responses).admitted.admission
    quantize.send(chunk={"tensor": admission.inputs[0], "data": np.float32([1, -16]).tobytes()})
    *chunks, last = quantize.end()
    outputs = dict.fromkeys((header.role for header in admission.outputs), b"")
    for response in chunks:
        outputs[admission.outputs[response.chunk.tensor].role] += response.chunk.data

    assert np.frombuffer(outputs["input_scale"], np.float32).tolist() == [0.5, 4]
    assert np.frombuffer(outputs["weight"], np.int8).tolist() == [64, -127]
    assert last.result.layers[0].rows_observed == 2
    channel.close()
