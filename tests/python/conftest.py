import pytest

import quantd


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    return quantd.connect(store=f"sqlite:{tmp_path_factory.mktemp('store')}/sessions.db")


@pytest.fixture
def session(client):
    return client.session()
