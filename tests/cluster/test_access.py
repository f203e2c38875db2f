"""Who may call: tokens and tenants for every RPC, and certificates on both sides of the proxy."""

import os
import subprocess

import numpy as np
import pytest
import stubs

METHODS = stubs.service().methods_by_name


def tensor(role, dtype="F32"):
    return {"layer": "a", "role": role, "dtype": f"DATA_TYPE_{dtype}", "shape": [1, 1]}


def request_for(method, session):
    """A request that succeeds for the owner of `session`. Every new RPC needs one here."""
    named = {"session": session}
    keyed = named | {"keys": [{"layer": "a"}]}
    dry = {"tensors": [tensor("weight")], "dry_run": True}
    smooth = {"rule": {"method": {"smoothquant": {}}}, "allow_partial": True}
    encoding = {"tensor": tensor("weight"), "codes_role": "weight", "fixed_point_scale": 64}
    return {
        "CreateSession": {"name": session["name"]},
        "GetSession": named,
        "ListSessions": {},
        "DeleteSession": named,
        "Observe": {"open": named | {"writer": "w"}},
        "RenewWriter": named | {"writer": "w"},
        "ListWriters": named,
        "AbandonWriter": named | {"writer": "w"},
        "ListEntries": named,
        "GetStatistics": keyed,
        "DeleteStatistics": keyed,
        "SetUnits": named | {"units": [{"consumers": [{"layer": "b"}]}]},
        "ListUnits": named,
        "Quantize": {"start": named | dry | smooth},
        "Dequantize": {"start": dry | {"encoding": encoding, "tensors": [tensor("weight", "I8")]}},
        "ClipWeights": {"start": dry | {"nnue": {"role": "ROLE_HIDDEN"}}},
        "PutReports": named | {"layers": [{"name": "a"}]},
        "GetSummary": named,
        "GetServerInfo": {},
    }[method]


def names_a_session(message):
    return message.name == "SessionRef" or any(
        field.message_type and names_a_session(field.message_type) for field in message.fields
    )


@pytest.fixture(params=["proxied", "direct"])
def address(request, cluster):
    return cluster.proxy.address if request.param == "proxied" else cluster.replicas[0].address


@pytest.fixture
def owner(cluster, address):
    return cluster.stub(address)


@pytest.fixture
def session(owner):
    """A reference to a new session that has a writer, statistics and a unit."""
    _, (created,) = owner.ask("CreateSession")
    reference = {"name": created.session.name, "incarnation": created.session.incarnation}
    call, _ = stubs.open_writer(owner, reference["name"], "w")
    assert stubs.commit_batch(call, 1, "a", np.float32([[1]]))
    call.end()
    owner.ask("SetUnits", session=reference, units=[{"consumers": [{"layer": "a"}]}])
    return reference


def state_of(owner, session):
    return [
        owner.ask(each, session=session) for each in ("ListWriters", "ListEntries", "ListUnits")
    ]


@pytest.mark.parametrize("method", METHODS)
def test_a_missing_or_wrong_token_is_refused(cluster, address, owner, session, method):
    token, request = cluster.credentials.tokens["ours"], request_for(method, session)
    before = state_of(owner, session)
    wrong = [cluster.credentials.wrong_token, "", token[:-1], token + "0"]
    for authorization in (None, f"Basic {token}", *(f"Bearer {each}".strip() for each in wrong)):
        stub = cluster.stub_with(authorization, address)
        assert stub.ask(method, **request) == ("UNAUTHENTICATED", []), authorization
        stub.close()
    assert state_of(owner, session) == before
    assert owner.ask(method, **request)[0] == "OK"


@pytest.mark.parametrize("method", METHODS)
def test_another_tenant_cannot_reach_a_session(cluster, address, owner, session, method):
    other, before = cluster.stub(address, "theirs"), state_of(owner, session)
    for reference in (session, {"name": session["name"]}):
        code, responses = other.ask(method, **request_for(method, reference))
        if names_a_session(METHODS[method].input_type):
            assert (code, responses) == ("NOT_FOUND", [])
        else:
            assert code == "OK"
            assert session["incarnation"] not in str(responses)
    assert state_of(owner, session) == before
    assert owner.ask(method, **request_for(method, session))[0] == "OK"


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].client_streaming])
def test_a_stream_that_waits_for_its_answer_is_told_why(cluster, address, session, method):
    stubs_by_code = {"UNAUTHENTICATED": cluster.stub_with(None, address)}
    if names_a_session(METHODS[method].input_type):
        stubs_by_code["NOT_FOUND"] = cluster.stub(address, "theirs")
    for code, stub in stubs_by_code.items():
        call = stub.open(method, **request_for(method, session))
        assert (call.read(), call.code()) == (None, code)


def test_tenants_may_use_the_same_name(cluster, address, owner, session):
    other, name = cluster.stub(address, "theirs"), {"name": session["name"]}
    before = state_of(owner, session)
    assert name["name"] not in str(other.ask("ListSessions", page_size=1000))
    assert other.ask("CreateSession", **name)[1][0].created
    assert not other.ask("ListEntries", session=name)[1][0].entries
    assert other.ask("DeleteSession", session=name)[0] == "OK"
    assert state_of(owner, session) == before


def test_health_needs_no_token(cluster, address):
    assert cluster.stub_with(None, address).healthy()


def test_replicas_and_the_proxy_can_demand_a_certificate(cluster):
    strict = cluster.new_proxy("strict", client_ca=cluster.credentials.cert("ca"))
    strict.start()
    for server in (strict, cluster.replicas[0]):
        codes = {
            identity: cluster.stub(server.address, identity=identity).ask("GetServerInfo")[0]
            for identity in (None, "stranger", "client")
        }
        assert codes == {None: "UNAVAILABLE", "stranger": "UNAVAILABLE", "client": "OK"}
    assert cluster.stub(identity=None).ask("GetServerInfo")[0] == "OK"
    strict.stop()


@pytest.mark.parametrize("setting", ["replica_ca", "replica_name"])
def test_the_proxy_verifies_replicas(cluster, setting):
    wrong = {"replica_ca": cluster.credentials.cert("other-ca"), "replica_name": "other"}
    proxy = cluster.new_proxy(f"wrong-{setting}", **{setting: wrong[setting]})
    proxy.start()
    assert cluster.stub(proxy.address).ask("GetServerInfo") == ("UNAVAILABLE", [])
    proxy.stop()


def test_no_secret_is_in_a_log_a_command_line_or_an_answer(cluster):
    """Every cluster's logs are also searched when it ends."""
    credentials, shown = cluster.credentials, []
    for token, status in ((credentials.tokens["ours"], 0), (credentials.wrong_token, 1)):
        command = ["quantctl", "info", "--server", cluster.proxy.address]
        command += ["--tls-ca", credentials.cert("ca")]
        environment = os.environ | {"QUANTD_TOKEN": token}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stderr
        shown += [done.stdout, done.stderr]

    # A password that is given on the command line after all, and one that is refused.
    careless = cluster.new_replica("careless")
    careless.command += ["--store", cluster.database.url()]
    careless.start()
    careless.wait_until_ready()
    wrong = cluster.database.url().replace(credentials.database_password, credentials.wrong_token)
    refused = cluster.new_replica("refused", store=wrong)
    refused.start()
    assert refused.wait() == 1
    assert "password authentication failed" in refused.log.read_text()

    running = [cluster.database, cluster.proxy, careless, *cluster.replicas]
    shown += [process.command_line() for process in running]
    shown += [process.log.read_text() for process in (*running, refused)]
    assert cluster.proxy.calls("GetServerInfo")
    assert not credentials.leaked_in("\n".join(shown))
    careless.stop()
