"""The kinds whose copy is a plain translation, between real API servers."""

import json
from dataclasses import dataclass, replace

import pytest

from sandfleet.kube import Resource
from sandfleet.kube.resource import CONFIG_MAPS, ENDPOINT_SLICES, EVENTS, INGRESSES, SECRETS, SERVICES
from sandfleet.resources.names import PEDIA_CLUSTERS
from tests.support.clusters import b64
from tests.support.mirrors import ALLOW, MEMBER, SKIP, uid_of, until, version_of
from tests.support.stream_contents import all_stored
from tests.support.waiting import eventually_equal


@dataclass
class Sample:
    resource: Resource
    kind: str
    make: object
    """Its fields, with a number in them."""
    read: object
    opt_in: bool = False


def _backend(number):
    return {"service": {"name": "web", "port": {"number": number}}}


SAMPLES = [
    Sample(CONFIG_MAPS, "ConfigMap", lambda n: {"data": {f"key-{n}": "é"}}, lambda obj: obj["data"]),
    Sample(
        SECRETS, "Secret", lambda n: {"data": {f"key-{n}": b64("é")}}, lambda obj: obj["data"], opt_in=True
    ),
    Sample(
        SERVICES,
        "Service",
        lambda n: {"spec": {"ports": [{"port": n}], "selector": {f"key-{n}": "yes"}}},
        lambda obj: (obj["spec"]["ports"], obj["spec"]["selector"]),
    ),
    Sample(
        ENDPOINT_SLICES,
        "EndpointSlice",
        lambda n: {"addressType": "IPv4", "endpoints": [{"addresses": [f"192.0.2.{n}"]}]},
        lambda obj: [each["addresses"] for each in obj["endpoints"]],
    ),
    Sample(
        INGRESSES, "Ingress", lambda n: {"spec": {"defaultBackend": _backend(n)}}, lambda obj: obj["spec"]
    ),
]
each_kind = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.kind)


async def put_and_wait(mirror, sample, number, name="it", **metadata):
    if sample.opt_in:
        metadata["annotations"] = ALLOW | metadata.get("annotations", {})
    source = await mirror.put(sample.resource, sample.kind, name, **metadata, **sample.make(number))
    return await mirror.wait_for_copy(sample.resource, name, lambda c: sample.read(c) == sample.read(source))


@each_kind
async def test_create_update_drift_policy_and_delete(mirror, sample):
    resource, about = sample.resource, f"{sample.kind}/it"
    first = await put_and_wait(
        mirror, sample, 1, labels={"a": "1"}, annotations={"cloud.google.com/neg": "x"}
    )
    assert first["metadata"]["labels"]["a"] == "1"
    assert "cloud.google.com/neg" not in first["metadata"]["annotations"]

    await mirror.member.patch(resource, mirror.remote, "it", {"metadata": {"labels": {"theirs": "kept"}}})
    updated = await put_and_wait(mirror, sample, 2, labels={"b": "2"})
    assert uid_of(updated) == uid_of(first)
    assert {"a", "b", "theirs"} & updated["metadata"]["labels"].keys() == {"b", "theirs"}

    drift = sample.make(3) | {"metadata": {"labels": {"b": "changed"}}}
    drifted = await mirror.member.patch(resource, mirror.remote, "it", drift)
    assert sample.read(drifted) != sample.read(updated)
    repaired = await mirror.wait_for_copy(resource, "it", lambda c: sample.read(c) == sample.read(updated))
    assert repaired["metadata"]["labels"]["b"] == "2"

    await mirror.delete_copy(resource, "it")
    await mirror.wait_for_copy(resource, "it", lambda copy: uid_of(copy) != uid_of(first))

    await mirror.put(resource, sample.kind, "it", annotations=SKIP, **sample.make(2))
    await mirror.wait_for_no_copy(resource, "it")
    await mirror.wait_for_event("it", "ReflectionDisabled", "skip-reflection")
    await put_and_wait(mirror, sample, 2, annotations={"liqo.io/skip-reflection": "FALSE"})

    await mirror.fleet.delete(resource, "it")
    await mirror.wait_for_no_copy(resource, "it")
    await mirror.wait_until_told(about, "reflection_deleted", "its source was deleted")
    assert [type_ for type_, _ in await mirror.told(about)] == [
        *["reflected"] * 4,
        "reflection_deleted",
        "reflection_skipped",
        "reflected",
        "reflection_deleted",
    ]


@each_kind
async def test_g9_a_foreign_namesake_is_left_alone_and_its_source_warned(mirror, sample):
    resource = sample.resource
    theirs = await mirror.put_in_member(resource, sample.kind, "it", **sample.make(1))
    await mirror.put(resource, sample.kind, "it", annotations=ALLOW, **sample.make(2))
    warning = await mirror.wait_for_event("it", "FailedReflection", "is not its copy")
    assert warning["type"] == "Warning"
    await mirror.wait_until_told(f"{sample.kind}/it", "reflection_refused")

    await mirror.fleet.delete(resource, "it")
    await put_and_wait(mirror, sample, 3, "later")
    await mirror.settle()
    assert version_of(await mirror.copy(resource, "it")) == version_of(theirs)

    source = await mirror.put(resource, sample.kind, "it", annotations=ALLOW, **sample.make(2))
    await until(lambda: mirror.told(f"{sample.kind}/it"), lambda told: len(told) == 2)
    await mirror.delete_copy(resource, "it")
    await mirror.wait_for_copy(resource, "it", lambda copy: sample.read(copy) == sample.read(source))


async def test_an_allow_list_takes_only_what_is_annotated_and_no_workers_switch_a_kind_off(mirror):
    await mirror.fleet.restart("reflector", secret_reflection_type="DenyList")
    for sample in SAMPLES:
        await put_and_wait(mirror, replace(sample, opt_in=False), 1, "plain")
    lists = {f"{kind}_reflection_type": "allow-list" for kind in ("configmap", "secret", "service", "event")}
    await mirror.fleet.restart("reflector", **lists, ingress_reflection_workers=0)
    *listed, ingress = SAMPLES
    await mirror.put(INGRESSES, "Ingress", "allowed", annotations=ALLOW, **ingress.make(1))
    for sample in listed:
        await mirror.wait_for_no_copy(sample.resource, "plain")
        await put_and_wait(mirror, sample, 1, "allowed", annotations=ALLOW)
    names = [each["metadata"]["name"] async for each in mirror.member.items(CONFIG_MAPS, mirror.remote)]
    assert sum(name.startswith("kube-root-ca.crt") for name in names) == 2
    assert [each["metadata"]["name"] async for each in mirror.member.items(INGRESSES, mirror.remote)] == [
        "plain"
    ]
    [status] = await mirror.fleet.status("reflector")
    assert not [cache for cache in status.caches if cache.resource.startswith("ingresses")]


async def test_what_cannot_be_updated_is_made_again_and_a_large_object_arrives_whole(mirror):
    large = {"key": "<" * 900_000}
    await mirror.put(CONFIG_MAPS, "ConfigMap", "it", data=large)
    first = await mirror.wait_for_copy(CONFIG_MAPS, "it", lambda copy: copy["data"] == large)
    await mirror.member.patch(
        CONFIG_MAPS, mirror.remote, "it", {"immutable": True, "data": {"key": "theirs"}}
    )
    again = await mirror.wait_for_copy(CONFIG_MAPS, "it", lambda copy: uid_of(copy) != uid_of(first))
    assert (again["data"] == large, again.get("immutable")) == (True, None)


async def test_g8_secret_data_never_reaches_nats_or_a_log(mirror):
    value, fleet = "do-not-leak-this-value", mirror.fleet
    applied = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps({"data": value})}
    await mirror.put(SECRETS, "Secret", "it", annotations=applied | ALLOW, data={"key": b64(value)})
    token = {"kubernetes.io/service-account.name": "default"}
    await mirror.put(
        SECRETS, "Secret", "token", annotations=token, type="kubernetes.io/service-account-token"
    )
    copy = await mirror.wait_for_copy(SECRETS, "it")
    assert copy["data"] == {"key": b64(value)}
    assert value not in json.dumps(copy["metadata"])
    await mirror.wait_until_told("Secret/token", "reflection_skipped", "ServiceAccount's token")
    assert await mirror.copy(SECRETS, "token") is None

    subject = f"sandfleet.objects.{MEMBER}.core.v1.secrets.{mirror.remote}.it"
    await until(lambda: fleet.stored(f"SANDFLEET_OBJECTS_{MEMBER}", subject), bool)
    in_nats = await all_stored(fleet.bus)
    assert value not in in_nats and b64(value) not in in_nats
    for path in (fleet.stack.directory / "logs").glob("*.log"):
        stored = path.read_bytes() if path.exists() else b""
        assert value.encode() not in stored and b64(value).encode() not in stored, path


async def test_a_service_gets_the_members_own_addresses_ports_and_classes(mirror):
    classes = {"sandfleet.io/load-balancer-class": "example.com/lb", "sandfleet.io/ingress-class": "theirs"}

    async def annotate(annotations):
        await mirror.hub.patch(PEDIA_CLUSTERS, "", MEMBER, {"metadata": {"annotations": annotations}})

    async def service(annotations=None, **spec):
        return await mirror.put(
            SERVICES, "Service", "it", annotations=annotations, spec={"ports": [{"port": 80}]} | spec
        )

    await service(type="NodePort", externalIPs=["192.0.2.1"])
    first = await mirror.wait_for_copy(SERVICES, "it")
    assert "externalIPs" not in first["spec"]
    await annotate(classes)
    try:
        await service(type="LoadBalancer")
        balanced = await mirror.wait_for_copy(SERVICES, "it", lambda c: "loadBalancerClass" in c["spec"])
        assert balanced["spec"]["loadBalancerClass"] == "example.com/lb"
        await mirror.put(
            INGRESSES, "Ingress", "it", spec={"ingressClassName": "ours", "defaultBackend": _backend(80)}
        )
        assert (await mirror.wait_for_copy(INGRESSES, "it"))["spec"]["ingressClassName"] == "theirs"
    finally:
        await annotate(dict.fromkeys(classes))
    source = await service({"liqo.io/force-remote-node-port": "true"}, type="NodePort")
    await mirror.wait_for_copy(SERVICES, "it", lambda copy: copy["spec"]["ports"] == source["spec"]["ports"])
    await service(type="ClusterIP", externalIPs=["192.0.2.1"])
    await mirror.wait_for_copy(SERVICES, "it", lambda copy: "nodePort" not in copy["spec"]["ports"][0])
    await mirror.fleet.delete(SERVICES, "it")
    await service(clusterIP="None")
    await mirror.wait_for_copy(SERVICES, "it", lambda copy: copy["spec"]["clusterIP"] == "None")


async def test_a_slice_leaves_out_the_members_own_endpoints_and_follows_its_service(mirror):
    nodes = ["hub-node", "virtual-member-1", "virtual-member-2", "no-such-node"]
    endpoints = [
        {
            "addresses": [f"192.0.2.{number}"],
            "nodeName": node,
            "conditions": {"ready": True, "serving": True},
            "targetRef": {"kind": "Pod", "name": "web"},
        }
        for number, node in enumerate(nodes, 1)
    ]

    async def put_slice(service):
        labels = {"kubernetes.io/service-name": service}
        await mirror.put(
            ENDPOINT_SLICES, "EndpointSlice", service, labels=labels, addressType="IPv4", endpoints=endpoints
        )

    await mirror.put(SERVICES, "Service", "web", spec={"ports": [{"port": 80}]})
    await put_slice("web")
    copy = await mirror.wait_for_copy(ENDPOINT_SLICES, "web")
    rest = {
        "nodeName": "hub",
        "conditions": {"ready": True},
        "targetRef": {"kind": "RemotePod", "name": "web"},
    }
    assert copy["endpoints"] == [{"addresses": [address], **rest} for address in ("192.0.2.1", "192.0.2.3")]
    await mirror.put(SERVICES, "Service", "web", annotations=SKIP, spec={"ports": [{"port": 80}]})
    await mirror.wait_for_no_copy(ENDPOINT_SLICES, "web")

    await mirror.put_in_member(SERVICES, "Service", "theirs", spec={"ports": [{"port": 80}]})
    await put_slice("theirs")
    await mirror.wait_until_told("EndpointSlice/theirs", "reflection_skipped", "the member's own Service")
    await mirror.wait_for_no_copy(ENDPOINT_SLICES, "theirs")


async def test_a_refusal_by_the_member_is_reported_and_retried(mirror):
    quotas = Resource("", "v1", "resourcequotas")
    await mirror.put_in_member(quotas, "ResourceQuota", "none", spec={"hard": {"secrets": "0"}})
    await mirror.wait_for_copy(quotas, "none", lambda quota: quota.get("status"))
    await mirror.put(SECRETS, "Secret", "it", annotations=ALLOW, data={"key": b64("value")})
    await mirror.wait_for_event("it", "FailedReflection", "exceeded quota")
    place = {"cluster": MEMBER, "namespace": mirror.namespace, "kind": "secret"}
    assert await mirror.fleet.metric("reflector", "sandfleet_reflection_errors_total", **place) >= 1
    await mirror.delete_copy(quotas, "none")
    await mirror.wait_for_copy(SECRETS, "it")


async def test_events_come_back(mirror):
    source = await mirror.put(CONFIG_MAPS, "ConfigMap", "it")
    copy = await mirror.wait_for_copy(CONFIG_MAPS, "it")
    theirs = await mirror.put_in_member(CONFIG_MAPS, "ConfigMap", "theirs")

    async def say(name, about, **fields):
        subject = {"kind": "ConfigMap", "namespace": mirror.remote, "name": about["metadata"]["name"]}
        fields |= {"involvedObject": subject | {"uid": uid_of(about)}, "source": {"component": "tool"}}
        return await mirror.put_in_member(
            EVENTS, "Event", name, reason="Seen", message=name, count=1, **fields
        )

    async def in_hub():
        return {
            e["message"]: e["count"]
            async for e in mirror.hub.items(EVENTS, mirror.namespace, fields="reason=Seen")
        }

    await say("about-theirs", theirs)
    await say("first", copy)
    event = await mirror.wait_for_event("it", "Seen")
    assert (event["involvedObject"]["uid"], event["source"]) == (
        uid_of(source),
        {"component": "tool (remote)"},
    )
    name = event["metadata"]["name"]

    await mirror.member.patch(EVENTS, mirror.remote, "first", {"count": 2})
    await eventually_equal(in_hub, {"first": 2})
    await mirror.hub.patch(EVENTS, mirror.namespace, name, {"count": 9})
    await eventually_equal(in_hub, {"first": 2})
    await mirror.member.patch(EVENTS, mirror.remote, "first", {"metadata": {"annotations": SKIP}})
    await eventually_equal(in_hub, {})

    about_source = {"kind": "ConfigMap", "namespace": mirror.namespace, "name": "it"}
    foreign = await mirror.put(EVENTS, "Event", name, involvedObject=about_source, message="ours")
    await mirror.member.patch(EVENTS, mirror.remote, "first", {"metadata": {"annotations": None}})
    await mirror.wait_until_told("Event/first", "reflection_refused", "is not its copy")
    assert version_of(await mirror.source(EVENTS, name)) == version_of(foreign)
    await mirror.fleet.delete(EVENTS, name)
    await eventually_equal(in_hub, {"first": 2})

    await mirror.delete_copy(EVENTS, "first")
    await eventually_equal(in_hub, {})
