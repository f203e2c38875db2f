"""Errors reach the client through the proxy as they are, and are not taken for outages."""

import numpy as np
import pytest

import quantd

ONES = np.ones((4, 4), np.float32)


@pytest.fixture(scope="module")
def client(cluster):
    return cluster.client(retry_for=5)


def test_a_wrong_token(cluster):
    ca = str(cluster.credentials.cert("ca"))
    with pytest.raises(quantd.AuthenticationError):
        quantd.connect(
            cluster.proxy.address, tls_ca=ca, token=cluster.credentials.wrong_token
        ).info()


def test_a_deleted_session(client):
    session = client.session()
    writer = session.writer()
    session.delete()
    with pytest.raises(quantd.NotFoundError):
        session.writer()
    with pytest.raises(quantd.NotFoundError):
        writer.observe("a", ONES)
        writer.flush()


def test_a_displaced_writer(client):
    session = client.session()
    earlier = session.writer("w", raw=True)
    with session.writer("w"), pytest.raises(quantd.StateError, match="taken over"):
        earlier.observe("a", ONES)
        earlier.flush()


def test_an_unfinished_writer(client):
    session = client.session()
    with session.writer("slow") as writer:
        writer.observe("a", ONES)
        writer.flush()
        with pytest.raises(quantd.StateError, match="slow"):
            session.quantize({"a.weight": ONES}, "smoothquant", writer_wait=0.1, progress=False)


def test_bad_data_early_in_a_large_tensor(client):
    weight = np.ones((1 << 14, 1024), np.float32)
    weight[0, 0] = np.nan
    with pytest.raises(quantd.InvalidInputError, match="NaN"):
        client.quantize({"a.weight": weight}, "int8", progress=False)
