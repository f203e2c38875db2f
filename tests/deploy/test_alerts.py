"""Evaluates deploy/alerts.yaml with promtool, and finds its metrics on a running server."""

import re

import deployments
import pytest
import yaml
from deployments import DEPLOY, ROOT

FILE = DEPLOY / "alerts.yaml"
(GROUP,) = yaml.safe_load(FILE.read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}


def ready(a, b):
    return {'quantd_ready{instance="a"}': a, 'quantd_ready{instance="b"}': b}


def calls(code, values):
    return {f'quantd_calls_total{{instance="a",method="Observe",code="{code}"}}': values}


def waiting(values):
    return {'quantd_waiting_calls{instance="a"}': values}


def commits(within_5s, within_10s):
    buckets = {"5": within_5s, "10": within_10s, "+Inf": within_10s}
    name = "quantd_commit_seconds_bucket"
    return {f'{name}{{instance="a",le="{le}"}}': values for le, values in buckets.items()}


def connections(values):
    return {
        'quantd_connections{instance="a"}': values,
        'quantd_max_connections{instance="a"}': "1000x20",
    }


def dropped(values):
    return {'quantd_log_lines_dropped_total{instance="a"}': values}


# Why, the series, and all the alerts that fire at minute 20. A series has a sample for each minute
# from 0 to 20: "1x3" is 1 1 1 1, and "0+5x2" is 0 5 10. Two replicas are ready unless it says not.
CASES = [
    ("all is well", {}, []),
    ("a failover of seconds", ready("1x19 0", "1x19 0"), []),
    ("the database is down", ready("1x17 0x2", "1x17 0x2"), ["QuantdDown"]),
    ("both are gone", ready("1 stale", "1 stale"), ["QuantdDown", "QuantdTooFewReplicas"]),
    ("a replica is updated", ready("1x20", "1x15 0x4"), []),
    ("a replica stays unready", ready("1x20", "1x5 0x14"), ["QuantdTooFewReplicas"]),
    ("a replica is gone", ready("1x20", "1x5 stale"), ["QuantdTooFewReplicas"]),
    ("the first INTERNAL", calls("INTERNAL", "0x19 1"), ["QuantdFault"]),
    ("the first DATA_LOSS", calls("DATA_LOSS", "0x19 1"), ["QuantdFault"]),
    ("the first UNKNOWN", calls("UNKNOWN", "0x19 1"), ["QuantdFault"]),
    ("an old fault", calls("INTERNAL", "0x9 1x10"), []),
    ("a restart resets the faults", calls("INTERNAL", "3x18 0 0"), []),
    ("callers make mistakes", calls("INVALID_ARGUMENT", "0+9x20"), []),
    ("retries go on", calls("UNAVAILABLE", "0+9x20"), ["QuantdClientsRetry"]),
    ("retries for 5 minutes", calls("UNAVAILABLE", "0x14 9+9x5"), []),
    ("a queue stays", waiting("0x5 1x14"), ["QuantdCallsWait"]),
    ("a queue empties in between", waiting("50x14 0 50x4"), []),
    ("a fifth of commits are slow", commits("0+80x20", "0+100x20"), ["QuantdSlowCommits"]),
    ("a twentieth of commits are slow", commits("0+95x20", "0+100x20"), []),
    ("one slow commit", commits("0x20", "0x17 1x2"), []),
    ("no commits", commits("0x20", "0x20"), []),
    ("connections stay near the limit", connections("950x20"), ["QuantdConnectionsNearLimit"]),
    ("connections have room", connections("850x20"), []),
    ("connections peak", connections("0x17 1000x2"), []),
    ("the log loses lines", dropped("0x19 7"), ["QuantdLogLinesDropped"]),
    ("the log lost lines long ago", dropped("0x5 7x14"), []),
]


def check_firing(folder, series, alerts):
    series = ready("1x20", "1x20") | series
    # Unlike an alert_rule_test, this also shows that no other alert fires.
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [firing],
    }
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(FILE)], "tests": [test]}))
    deployments.output("promtool", "test", "rules", folder / "test.yaml")


def test_promtool_accepts_the_rules():
    assert f"{len(RULES)} rules found" in deployments.output("promtool", "check", "rules", FILE)


@pytest.mark.parametrize(("series", "alerts"), [pytest.param(*row, id=why) for why, *row in CASES])
def test_what_fires(tmp_path, series, alerts):
    check_firing(tmp_path, series, alerts)


@pytest.mark.parametrize(("values", "alerts"), [("1x20", []), ("0x20", ["QuantdCallsWait"])])
def test_a_wrong_expectation_fails(tmp_path, values, alerts):
    with pytest.raises(AssertionError, match="QuantdCallsWait"):
        check_firing(tmp_path, waiting(values), alerts)


def test_every_alert_is_tested_and_documented():
    assert {name for _, _, alerts in CASES for name in alerts} == RULES.keys()
    manual = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"^\| `(Quantd\w+)`", manual, re.MULTILINE)) == RULES.keys()


def test_a_server_has_every_metric_of_the_rules(host):
    named = set(re.findall(r"quantd_\w+", " ".join(RULES.values())))
    metrics = host.idle_metrics()
    assert named
    assert named - set(re.findall(r"^\w+", metrics, re.MULTILINE)) == set()


def test_faults_are_counted_from_zero(host):
    """A series that appears at 1 has no increase, so the first fault would raise no alert."""
    codes = re.search(r'code=~"(.*?)"', RULES["QuantdFault"])[1].split("|")
    metrics = host.idle_metrics()
    zeros = re.findall(r'^quantd_calls_total\{.*code="(\w+)".*\} 0$', metrics, re.MULTILINE)
    assert set(codes) - set(zeros) == set()
