import asyncio
import copy
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp.test_utils import RawTestServer, TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet.resources.certificates import self_signed
from sandfleet.resources.fleet.offloading import Offloading, matches_node_selector
from sandfleet.resources.installation.webhooks import webhooks
from sandfleet.webhook import admission, configuration
from sandfleet.webhook.admission import Refusal
from sandfleet.webhook.injection import with_proxy
from sandfleet.webhook.placement import REQUIRED, TOLERATION, placement
from sandfleet.webhook.settings import WebhookSettings
from tests.support.chart import HOME, environment, render
from tests.support.waiting import eventually

VIRTUAL = {"liqo.io/type": "virtual-node"}
NODES = {
    "hub": {"zone": "a"},
    "virtual-ours": VIRTUAL | {"zone": "b", "namespace.sandfleet.io/shop": "true"},
    "virtual-theirs": VIRTUAL | {"zone": "a", "namespace.sandfleet.io/other": "true"},
}
ALLOWED = {"Remote": {"virtual-ours"}, "LocalAndRemote": {"hub", "virtual-ours"}}
OPERATORS = st.sampled_from(["In", "NotIn"])
SETTINGS = WebhookSettings(proxy_image="sandfleet:1", proxy_nats_ca_key="ca.crt")


def requirements(*pairs):
    def requirement(pair, operator):
        return {"key": pair[0], "operator": operator, "values": [pair[1]]}

    return st.lists(st.builds(requirement, st.sampled_from(pairs), OPERATORS), max_size=2)


TERMS = st.fixed_dictionaries(
    {},
    optional={
        "matchExpressions": requirements(("zone", "a"), ("zone", "b"), *VIRTUAL.items()),
        "matchFields": requirements(*(("metadata.name", name) for name in NODES)),
    },
)


def offloading(strategy, **metadata):
    meta = {"namespace": "shop", "name": "offloading", "uid": "1", "resourceVersion": "1", **metadata}
    return Offloading.read("hub", {"metadata": meta, "spec": {"podOffloadingStrategy": strategy}})


def nodes_for(terms):
    return {name for name, labels in NODES.items() if not terms or matches_node_selector(terms, name, labels)}


@settings(derandomize=True, deadline=None)
@given(st.lists(TERMS, max_size=3), st.sampled_from(sorted(ALLOWED)))
def test_a_pod_fits_the_nodes_that_both_it_and_its_namespace_allow_however_often_it_is_sent(terms, strategy):
    of_nodes = {"preferred": [1]} | ({REQUIRED: {"nodeSelectorTerms": terms}} if terms else {})
    spec = {"affinity": {"nodeAffinity": of_nodes, "podAffinity": {"a": 1}}, "tolerations": [{"key": "own"}]}

    placed = spec | placement(copy.deepcopy(spec), offloading(strategy))

    affinity = placed["affinity"]
    found = nodes_for(affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"])
    assert found == nodes_for(terms) & ALLOWED[strategy]
    assert (affinity["podAffinity"], affinity["nodeAffinity"]["preferred"]) == ({"a": 1}, [1])
    assert placed["tolerations"] == [{"key": "own"}, TOLERATION]
    assert placement(placed, offloading(strategy)) == {}


def test_a_pod_is_left_alone_unless_its_namespace_sends_pods_to_members():
    for found in (None, offloading("Local"), offloading("Remote", deletionTimestamp="2026-01-01T00:00:00Z")):
        assert placement({"nodeName": "hub"}, found) == {}
    assert TOLERATION in placement({"nodeName": "virtual-ours"}, offloading("Remote"))["tolerations"]


def test_a_pod_that_needs_the_hub_is_sent_to_a_member_only_by_remote_or_by_its_own_toleration():
    assert placement({}, offloading("LocalAndRemote"), needs_hub=True).keys() == {"affinity"}
    assert placement({}, offloading("Remote"), needs_hub=True)["tolerations"] == [TOLERATION]


async def test_large_reviews_take_turns_and_hold_up_no_small_one():
    in_progress, may_answer = [], asyncio.Event()

    async def admit(request):
        if request.object:
            in_progress.append(request)
            await may_answer.wait()
        return {}

    async def review(obj):
        request = {"uid": "1", "operation": "CREATE", "namespace": "shop", "object": obj}
        async with client.post("/placement", json={"request": request}) as answer:
            return (await answer.json())["response"]["allowed"]

    handler, count = admission.Handler({"placement": admit}), admission.MAX_LARGE_OPEN + 2
    async with TestClient(RawTestServer(handler)) as client:
        large = asyncio.gather(*(review({"a": "a" * admission.SMALL_BODY_BYTES}) for _ in range(count)))
        await eventually(lambda: handler._open == count and len(in_progress) >= admission.MAX_LARGE_OPEN)
        assert await review({})
        assert len(in_progress) == admission.MAX_LARGE_OPEN
        may_answer.set()
        assert await large == [True] * count


def operator(**annotations):
    metadata = {
        "annotations": {f"sandfleet.io/proxy-{k.replace('_', '-')}": v for k, v in annotations.items()}
    }
    manager = {"name": "manager", "ports": [{"containerPort": 8443}]}
    return {"metadata": metadata, "spec": {"containers": [manager, {"name": "logs"}]}}


def test_annotations_choose_the_proxys_options_and_its_credentials_stay_in_the_pods_namespace():
    fields = with_proxy(operator(containers="manager", kubeconfig_flag="true", port="6443"), SETTINGS)

    manager, logs = fields["containers"]
    assert (manager["args"], logs) == (["--kubeconfig=/var/run/shard-proxy/kubeconfig"], {"name": "logs"})
    env = {each.pop("name"): each for each in fields["initContainers"][0]["env"]}
    assert env["SANDFLEET_LISTEN"] == {"value": "127.0.0.1:6443"}
    assert env["SANDFLEET_NATS_URL"]["valueFrom"] == {
        "secretKeyRef": {"name": "shard-proxy", "key": "nats-url"}
    }
    assert env["SANDFLEET_NATS_CA_FILE"] == {"value": "/etc/shard-proxy-nats/ca.crt"}


def test_a_pod_with_a_proxy_of_its_own_gets_no_second():
    pod = operator()
    pod["spec"]["containers"].append({"name": "mine", "args": ["run", "shard-proxy"]})
    assert with_proxy(pod, SETTINGS) == {}


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({"port": "80"}, "proxy-port must be a port"),
        ({"health_port": "5443"}, "must differ"),
        ({"port": "8443"}, "choose another sandfleet.io/proxy-port"),
        ({"kubeconfig_flag": "yes"}, "true or false"),
        ({"containers": "manger"}, "no container named manger"),
    ],
)
def test_a_wrong_annotation_is_named(annotations, message):
    with pytest.raises(Refusal, match=message):
        with_proxy(operator(**annotations), SETTINGS)


def test_the_bundle_keeps_other_replicas_certificates_until_they_expire_or_are_too_many(monkeypatch):
    now = datetime.now(UTC)
    expired, first, second, own = (
        self_signed("webhook", now=now, lifetime=timedelta(hours=hours))[0] for hours in (-1, 1, 1, 1)
    )
    present = f"{expired}{first}not a certificate\n{second}{first}"
    assert configuration.merged_bundle(present, [own], now.timestamp()) == first + second + own
    monkeypatch.setattr(configuration, "MAX_CERTIFICATES", 2)
    assert configuration.merged_bundle(present, [own], now.timestamp()) == second + own


@pytest.mark.parametrize(
    ("service", "paths"), [("reflector", ["offloading", "placement"]), ("sharder", ["shard-proxy"])]
)
def test_the_chart_installs_the_webhooks_that_its_services_need(service, paths):
    objects = render({"services": {service: {"enabled": True}}, "watchedNamespaces": ["agents"]})

    hooks = objects["MutatingWebhookConfiguration", "sandfleet"]["webhooks"]
    [port] = objects["Service", "sandfleet-webhook"]["spec"]["ports"]
    called = {"namespace": HOME, "name": "sandfleet-webhook", "port": port["port"]}
    assert [hook.pop("clientConfig") for hook in hooks] == [
        {"service": called | {"path": f"/{p}"}} for p in paths
    ]
    assert hooks == [webhooks(HOME, ["agents"])[path] for path in paths]
    env = environment(objects["Deployment", "sandfleet-webhook"], lambda *_: "")
    assert (env["SANDFLEET_PROXY_IMAGE"], env["SANDFLEET_PROXY_NATS_CA_KEY"]) == ("sandfleet:0.1.0", "ca.crt")
