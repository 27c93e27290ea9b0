"""A real Prometheus evaluates alerts and panels over a made-up day, and the hours that follow."""

import json
import re
from itertools import accumulate, count

import pytest

from deploy.chart import CHART, NAMESPACE, render
from deploy.history import ON_HISTORY, Prometheus

JOB, HOUR, STEP = f"{NAMESPACE}/kvstore", 3600, 120
# Seconds from the moment when something changes.
TIMES = range(-25 * HOUR, 2 * HOUR + 1, STEP)
# Each case has days of its own.
MOMENTS = count(1_600_000_000, 72 * HOUR)
USUAL = {"device": 9000, "host": 400, "disk": 150, "remote": 50, "computed": 400}
DEAD = USUAL | {"host": 0, "disk": 0, "remote": 0, "computed": 1000}


def gauge(name, before, after=None, **labels):
    """`after` is a level, or a function of the seconds since the change."""
    after = before if after is None else after
    levels = [before if at < 0 else after(at) if callable(after) else after for at in TIMES]
    return [({"__name__": name, **labels}, levels)]


def counters(name, label, before, after=None, **labels):
    """`before` and `after` have a rate for each value of the label."""
    labels = {"job": JOB, "pod": "a"} | labels
    return [
        (names, [total * STEP for total in accumulate(rates)])
        for key in before
        for names, rates in gauge(
            name, before[key], (after or before)[key], **labels, **{label: key}
        )
    ]


def tokens(before, after=None, **labels):
    return counters("kvstore_prompt_tokens_total", "source", before, after, **labels)


def node(name, attached, after=None, container=None, ready=1):
    """A service with so many engines, and optionally another pod on its node."""
    series = gauge("kvstore_engines", attached, after, job=JOB, pod=name, node=name)
    if container:
        pod = {"job": "kube-state-metrics", "namespace": "models", "pod": f"{container}-{name}"}
        series += gauge("kube_pod_info", 1, node=name, **pod)
        series += gauge("kube_pod_container_status_ready", ready, container=container, **pod)
    return series


def rollout(updated, unavailable, namespace=NAMESPACE):
    labels = {"job": "kube-state-metrics", "namespace": namespace, "daemonset": "kvstore"}
    return [
        *gauge("kube_daemonset_status_desired_number_scheduled", 40, **labels),
        *gauge("kube_daemonset_status_updated_number_scheduled", 40, updated, **labels),
        *gauge("kube_daemonset_status_number_unavailable", 0, unavailable, **labels),
    ]


def erasures(age):
    return gauge("kvstore_erasures_behind_seconds", 1, age, job=JOB, pod="a")


COLLAPSED, UNAVAILABLE = {"KVStoreHitRateCollapsed"}, {"KVStorePodsUnavailable"}
CASES = {
    "hits end behind a warm device cache": (tokens(USUAL, DEAD), COLLAPSED),
    "hits fall by a third": (tokens(USUAL, USUAL | {"host": 200, "computed": 600}), set()),
    "hits end on one node of three": (
        tokens(USUAL, DEAD) + tokens(USUAL, pod="b") + tokens(USUAL, pod="c"),
        set(),
    ),
    "there were hardly any hits": (tokens(DEAD | {"host": 50}, DEAD), set()),
    "only probes come at night": (tokens(USUAL, DEAD | {"device": 0, "computed": 5}), set()),
    "another release's hits end": (tokens(USUAL, DEAD, job="other"), set()),
    "every engine leaves": (node("a", 2, 0) + node("b", 0), {"KVStoreNoEngines"}),
    "engines take 40 minutes to start": (node("a", 1, lambda at: int(at > 2400)), set()),
    "a node runs something else": (node("a", 1, container="llm") + node("b", 0, 0, "db"), set()),
    "a node's engine is moved away": (node("a", 1) + node("b", 1, 0), set()),
    "a node's engine is not ready": (node("a", 1) + node("b", 0, 0, "llm", ready=0), set()),
    "a serving engine detaches": (
        node("a", 1) + node("b", 1, 0, "llm"),
        {"KVStoreEngineNotAttached"},
    ),
    "a rollout stops": (rollout(2, 2), {"KVStoreRolloutStuck"} | UNAVAILABLE),
    "a rollout is slow": (rollout(lambda at: 2 + at // 1800 * 2, 2), set()),
    "a rollout ends with a pod pending": (rollout(lambda at: min(at // 30, 40), 1), UNAVAILABLE),
    "another namespace's rollout stops": (rollout(2, 2, "other"), set()),
    "erasures are not read": (erasures(lambda at: at), {"KVStoreErasuresBehind"}),
    "erasures are read late once": (erasures(lambda at: at if at < 400 else 1), set()),
}


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), {}) as server:
        yield server


@pytest.fixture(scope="module")
def rules():
    objects = render({"monitoring": {"alerts": True, "engineContainers": ["llm", "tgi"]}})
    (group,) = objects["PrometheusRule", "kvstore"]["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def load(prometheus, series):
    moment = next(MOMENTS)
    times = [moment + at for at in TIMES]
    prometheus.write([(labels, zip(times, values, strict=True)) for labels, values in series])
    return moment


def fires(prometheus, rule, start, end):
    """Whether some series matches at every step for as long as the rule's `for`."""
    steps = int(rule["for"][:-1]) * {"m": 60, "h": HOUR}[rule["for"][-1]] // STEP
    for found in prometheus.query(rule["expr"], "query_range", start=start, end=end, step=STEP):
        times = [at for at, _ in found["values"]]
        if any(b - a == steps * STEP for a, b in zip(times, times[steps:], strict=False)):
            return True
    return False


@pytest.mark.parametrize("case", CASES)
def test_an_alert_fires_for_its_fault_and_not_for_what_resembles_it(prometheus, rules, case):
    series, expected = CASES[case]
    moment = load(prometheus, series)
    for start, wanted in ((moment - 2 * HOUR - STEP, set()), (moment, expected)):
        firing = {it for it in ON_HISTORY if fires(prometheus, rules[it], start, start + 2 * HOUR)}
        assert firing == wanted


def test_every_alert_that_is_not_provoked_live_fires_in_some_case():
    assert {alert for _, alerts in CASES.values() for alert in alerts} == ON_HISTORY


def test_the_panels_credit_kvstore_with_its_own_tiers_alone(prometheus):
    saved = {"device": 9, "host": 0.5, "disk": 0.25, "remote": 0.25}
    series = tokens(USUAL) + counters("kvstore_prefill_saved_seconds_total", "source", saved)
    series += counters("kvstore_tenant_prompt_tokens_total", "source", USUAL, tenant="a")
    moment = load(prometheus, series)
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    variables = {"$job": JOB, "$pod": ".*", "$__rate_interval": "10m", "$__range": "1h"}
    for title, expected in {
        "Prefill time saved by kvstore": [HOUR],
        "Prompt tokens supplied by kvstore": [0.06],
        "Prefill avoided by kvstore": [0.6],
        "Prompt tokens by source": [0.005, 0.015, 0.04, 0.04, 0.9],
        "Hit rate of the busiest tenants": [0.96],
    }.items():
        (expression,) = [it["targets"][0]["expr"] for it in panels if it["title"] == title]
        query = re.sub(r"\$\w+", lambda found: variables[found[0]], expression)
        shown = sorted(float(it["value"][1]) for it in prometheus.query(query, time=moment))
        assert shown == pytest.approx(expected), title
