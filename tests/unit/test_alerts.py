"""The alert rules and the dashboard's queries, as Prometheus's own promtool evaluates them."""

import re
import subprocess

import pytest
import yaml

from sandfleet.devstack.programs import PROMTOOL, find_programs
from tests.support.queries import ALERTS, FILES, Query, alert_rules, dashboard_queries, misfits

MINUTES = 150
ONE, ZERO, RISING = f"1x{MINUTES}", f"0x{MINUTES}", f"0+60x{MINUTES}"
GONE = f"1 stale _x{MINUTES}"
POOL = 'namespace="ns",name="p"'
SCALER = 'sandfleet_info{instance="a",service="pool-scaler",version="1"}'
GATEWAY = 'sandfleet_info{instance="g",service="gateway",version="1"}'
STANDBY = 'sandfleet_info{instance="b",service="pool-scaler",version="1"}'
HUB_STOCK = f"sandboxset_available_replicas{{{POOL}}}"
MEMBER_STOCK = f'sandboxset_available_replicas{{{POOL},cluster="m"}}'
WAITING = 'sandfleet_claims_waiting{namespace="ns",pool="p"}'
REFUSED = 'sandfleet_gateway_requests_total{answered_by="gateway",status="503"}'

# With what must not alarm: a standby, a replica without a shard, a pool of none, callers' own mistakes,
# and a target that is someone else's.
HEALTHY = {
    SCALER: ONE,
    STANDBY: ONE,
    GATEWAY: ONE,
    'sandfleet_info{instance="idle",service="pod-keeper",version="1"}': ONE,
    'sandfleet_leader{instance="idle"}': ZERO,
    'sandfleet_leader{instance="a"}': ONE,
    'sandfleet_leader{instance="b"}': ZERO,
    'up{instance="b"}': ONE,
    'up{instance="other"}': ZERO,
    'sandfleet_ready{instance="a"}': ONE,
    'sandfleet_retry_backlog{instance="a"}': ZERO,
    'sandfleet_cache_fresh{instance="a",cluster="hub",resource="pods"}': ONE,
    'sandfleet_cache_fresh{instance="b",cluster="hub",resource="pods"}': ONE,
    'sandfleet_cache_fresh{instance="a",cluster="m",resource="pods"}': ONE,
    HUB_STOCK: ONE,
    MEMBER_STOCK: ONE,
    f"sandboxset_desired_replicas{{{POOL}}}": ONE,
    f'sandboxset_desired_replicas{{{POOL},cluster="m"}}': ONE,
    'sandboxset_available_replicas{namespace="ns",name="off"}': ZERO,
    'sandboxset_desired_replicas{namespace="ns",name="off"}': ZERO,
    'sandfleet_claims_total{result="claimed"}': RISING,
    'sandfleet_claims_total{result="quota_exceeded"}': RISING,
    'sandfleet_claims_total{result="no_stock"}': f"0+1x{MINUTES}",
    'sandfleet_canary_namespaces{cluster="hub",state="enforced"}': ONE,
    'sandfleet_canary_namespaces{cluster="hub",state="unconfined"}': ZERO,
    "sandfleet_events_dropped_total": ZERO,
    "sandfleet_audit_events_unstored": ZERO,
    "sandfleet_snapshot_store_faults_total": ZERO,
    "sandfleet_gateway_following": ONE,
    REFUSED: ZERO,
    'sandfleet_gateway_requests_total{answered_by="gateway",status="502"}': RISING,
    'sandfleet_cluster_ready{cluster="m"}': ONE,
    'sandfleet_connector_server_links{instance="c",cluster="m"}': ONE,
    'sandfleet_connector_server_links{instance="d",cluster="m"}': ZERO,
    'sandfleet_inventory_lag_seconds{cluster="m"}': ONE,
}

# What differs from health, and exactly the alerts that then fire.
CASES = [
    ({}, []),
    ({HUB_STOCK: ZERO}, ["PoolShort"]),
    ({HUB_STOCK: ZERO, MEMBER_STOCK: ZERO}, ["PoolEmpty", "PoolShort"]),
    ({'sandfleet_claims_total{result="no_stock"}': f"0+6x{MINUTES}"}, ["ClaimsFailing"]),
    ({WAITING: ONE}, ["ClaimsWaiting"]),
    ({'sandfleet_canary_namespaces{cluster="m",state="unconfined"}': ONE}, ["NetworkUnconfined"]),
    ({'sandfleet_canary_namespaces{cluster="hub",state="overdue"}': ONE}, ["CanaryOverdue"]),
    ({name: GONE for name in HEALTHY if name.startswith("sandfleet_info")}, ["MetricsAbsent", "ServiceDown"]),
    ({GATEWAY: GONE}, ["ServiceDown"]),
    ({STANDBY: GONE, 'up{instance="b"}': ZERO}, ["ReplicaDown"]),
    ({'sandfleet_ready{instance="a"}': ZERO}, ["ReplicaNotReady"]),
    ({'sandfleet_ready{instance="g"}': ZERO, 'sandfleet_gateway_draining{instance="g"}': ONE}, []),
    ({'sandfleet_leader{instance="a"}': ZERO}, ["NoLeader"]),
    ({'sandfleet_cache_fresh{instance="b",cluster="hub",resource="pods"}': ZERO}, ["WatchStale"]),
    ({'sandfleet_cache_fresh{instance="a",cluster="m",resource="pods"}': ZERO}, ["MemberWatchStale"]),
    ({'sandfleet_retry_backlog{instance="a"}': ONE}, ["RetryBacklog"]),
    ({"sandfleet_events_dropped_total": f"0x{MINUTES - 5} 3x4"}, ["EventsDropped"]),
    ({"sandfleet_audit_events_unstored": ONE}, ["AuditEventsUnstored"]),
    ({'sandfleet_info{instance="new",service="gateway",version="2"}': ONE}, ["VersionsMixed"]),
    ({"sandfleet_gateway_following": ZERO}, ["GatewayNotFollowing"]),
    ({REFUSED: RISING}, ["GatewayOverloaded"]),
    ({"sandfleet_snapshot_store_faults_total": f"0x{MINUTES - 5} 1x4"}, ["SnapshotStoreFailing"]),
    ({'sandfleet_cluster_ready{cluster="m"}': ZERO}, ["ClusterNotReady"]),
    ({'sandfleet_connector_server_links{instance="c",cluster="m"}': ZERO}, ["ConnectorLinkLost"]),
    ({'sandfleet_ready{instance="a"}': ZERO, 'sandfleet_connector_server_draining{instance="a"}': ONE}, []),
    ({'sandfleet_inventory_lag_seconds{cluster="m"}': RISING}, ["InventoryBehind"]),
]


def promtool(*arguments, given, directory):
    path = directory / "given.yaml"
    path.write_text(yaml.safe_dump(given))
    program = find_programs([PROMTOOL], directory / "fetch.log", print)["promtool"]
    done = subprocess.run([program, *arguments, path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case_and_is_in_the_docs():
    names = {rule["alert"] for rule in alert_rules()}
    page = (FILES.parents[2] / "docs/reference/metrics.md").read_text()
    assert {f"Sandfleet{name}" for _, firing in CASES for name in firing} == names
    assert set(re.findall(r"^\| `(Sandfleet\w+)`", page, re.MULTILINE)) == names


@pytest.mark.system
def test_each_alert_fires_for_its_fault_and_for_no_other(tmp_path):
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": s, "values": values} for s, values in (HEALTHY | fault).items()],
            "promql_expr_test": [
                {
                    "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{MINUTES}m",
                    "exp_samples": [{"labels": f'{{alertname="Sandfleet{n}"}}', "value": 1} for n in firing],
                }
            ],
        }
        for fault, firing in CASES
    ]
    promtool("test", "rules", given={"rule_files": [str(ALERTS)], "tests": tests}, directory=tmp_path)


def test_the_dashboards_queries_are_promql(tmp_path):
    rules = [
        {"record": f"query_{index}", "expr": query.expression.replace("$__rate_interval", "1m")}
        for index, query in enumerate(dashboard_queries())
    ]
    promtool("check", "rules", given={"groups": [{"name": "all", "rules": rules}]}, directory=tmp_path)


@pytest.mark.parametrize(
    ("expression", "shown", "problem"),
    [
        ("rate(claim_total[5m])", "", "no metric claim_total"),
        ('claims_total{result=~"claimed|lost"}', "", "no result=lost in claims_total"),
        ('claims_total{pool=~"$pool"}', "", "no label pool"),
        ("sum by (result) (max(claims_total))", "", "no label result"),
        ("sum(claims_total)", "result", "no label result"),
        ("up * on (instance) group_left (service) claims_total", "", "no label service"),
        ("claims_total / sum by (job, instance) (up)", "", "the sides of / differ in ['result']"),
        ("histogram_quantile(0.5, claims_total)", "", "no label le"),
    ],
)
def test_a_query_that_misfits_is_noticed(expression, shown, problem):
    query = Query("here", expression, set(shown.split()))
    assert misfits(query, {"claims_total": {"result": {"claimed"}}}) == [f"here: {problem}"]
