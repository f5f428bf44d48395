"""The admission webhooks, with the real API server and scheduler."""

import asyncio
import base64
import ssl

import pytest
import yaml

from sandfleet.kube import Forbidden, WebhookFailed
from sandfleet.kube.resource import NAMESPACES, NODES, PODS, VOLUME_CLAIMS, WEBHOOK_CONFIGURATIONS
from sandfleet.pod_keeper.canary import manifests as canary
from sandfleet.resources.fleet.offloading import SCHEDULING_LABEL
from sandfleet.resources.installation.webhooks import remove_configuration
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS, SYSTEM_NAMESPACE
from sandfleet.resources.sharding.slices import PROXY_LABEL
from sandfleet.webhook.namespaces import UNCONFIRMED_LABEL
from tests.support.mirrors import DEPLOYMENTS, TOLERATION, Mirror, only, until
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, pod_template

PLAIN = pod_template()["spec"] | {"terminationGracePeriodSeconds": 0}
EVERY_MEMBER = {"nodeSelectorTerms": []}
OPERATOR = {PROXY_LABEL: "true"}


def requiring(key, operator, *values):
    term = {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return PLAIN | {"affinity": {"nodeAffinity": required}}


async def admitted(fleet, spec=PLAIN, namespace=None, **metadata):
    """The spec that the API server would store."""
    pod = {"metadata": {"generateName": "trial-", **metadata}, "spec": spec}
    path = PODS.path(namespace or fleet.namespace)
    return (await fleet.kube.call("POST", path, pod, query={"dryRun": "All"}))["spec"]


async def labels_of(fleet, namespace):
    return (await fleet.kube.get(NAMESPACES, "", namespace))["metadata"]["labels"]


async def label(fleet, namespace, labels):
    await fleet.kube.patch(NAMESPACES, "", namespace, {"metadata": {"labels": labels}})


async def wait_for_node(mirror, name):
    return (await mirror.wait_for_source(PODS, name, lambda pod: pod["spec"]["nodeName"]))["spec"]["nodeName"]


async def wait_until_unschedulable(mirror, name):
    await mirror.wait_for_source(PODS, name, lambda pod: condition(pod, "PodScheduled")["status"] == "False")


async def test_under_remote_a_deployment_that_follows_its_offloading_at_once_spreads_over_the_members(fleet):
    selector = {"matchLabels": {"app": "web"}}
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
    pod = PLAIN | {"topologySpreadConstraints": [spread | {"labelSelector": selector, "minDomains": 2}]}
    template = {"metadata": {"labels": selector["matchLabels"]}, "spec": pod}

    async def running_on():
        pods = await fleet.objects(PODS, "app=web")
        return sorted(pod["spec"]["nodeName"] for pod in pods if condition(pod).get("status") == "True")

    async with Mirror(fleet) as mirror:
        await mirror.apply_offloading(podOffloadingStrategy="Remote", clusterSelector=EVERY_MEMBER)
        await mirror.put(PODS, "Pod", "local", spec=requiring("liqo.io/type", "NotIn", "virtual-node"))
        spec = {"replicas": 2, "selector": selector, "template": template}
        await mirror.put(DEPLOYMENTS, "Deployment", "web", spec=spec)

        await eventually_equal(running_on, ["virtual-member-1", "virtual-member-2"])
        await wait_until_unschedulable(mirror, "local")
        with pytest.raises(Forbidden, match="strategy is Remote: hub-node"):
            await admitted(fleet, PLAIN | {"nodeName": "hub-node"})
        assert "run only in those members" in await fleet.run(
            "sandfleet", "offload", fleet.namespace, "--pods=Remote"
        )

    await fleet.wait_until_gone(OFFLOADINGS, "offloading")
    assert SCHEDULING_LABEL not in await labels_of(fleet, fleet.namespace)


async def test_a_pod_lands_only_on_a_member_that_is_selected_and_open_and_waits_for_one(fleet):
    async def open_second_member(to, mark=None):
        """The mark on its Node shows that the reflector has heard."""
        patch = {"metadata": {"annotations": {"sandfleet.io/open-to": to}, "labels": {"mark": mark}}}
        await fleet.kube.patch(PEDIA_CLUSTERS, "", "member-2", patch)
        await until(
            lambda: fleet.kube.get(NODES, "", "virtual-member-2"),
            lambda node: node["metadata"]["labels"].get("mark") == mark,
        )

    async with Mirror(fleet) as mirror:
        await mirror.offload()
        for name, spec in (
            ("local", requiring("liqo.io/type", "NotIn", "virtual-node")),
            ("remote", requiring("liqo.io/type", "In", "virtual-node")),
            ("second", requiring("liqo.io/remote-cluster-id", "In", "member-2")),
        ):
            await mirror.put(PODS, "Pod", name, spec=spec)
        assert await wait_for_node(mirror, "local") == "hub-node"
        assert (await mirror.wait_until_ready("remote"))["spec"]["nodeName"] == "virtual-member-1"
        await wait_until_unschedulable(mirror, "second")

        try:
            await open_second_member("other-*", "closed")
            await mirror.offload(clusterSelector=EVERY_MEMBER)
            await mirror.put(
                PODS, "Pod", "third", spec=requiring("liqo.io/remote-cluster-id", "In", "member-2")
            )
            await wait_until_unschedulable(mirror, "third")
        finally:
            await open_second_member("*")
        assert await wait_for_node(mirror, "second") == "virtual-member-2"

        await mirror.apply_offloading(podOffloadingStrategy="Local", clusterSelector=only("member-1"))
        assert TOLERATION not in (await admitted(fleet))["tolerations"]


async def test_by_default_a_pod_that_needs_the_hub_is_not_sent_to_a_member(mirror):
    async def may_leave(**fields):
        return TOLERATION in (await admitted(mirror.fleet, PLAIN | fields))["tolerations"]

    for name, is_sent in (("liqo", True), ("standard", False)):
        room = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
        spec = room | {"storageClassName": name}
        await mirror.put(VOLUME_CLAIMS, "PersistentVolumeClaim", name, spec=spec)
        for source in (
            {"persistentVolumeClaim": {"claimName": name}},
            {"ephemeral": {"volumeClaimTemplate": {"spec": spec}}},
        ):
            assert await may_leave(volumes=[{"name": "data", **source}]) == is_sent
    assert await may_leave(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "to-come"}}])
    assert not await may_leave(volumes=[{"name": "data", "hostPath": {"path": "/data"}}])
    assert not await may_leave(hostNetwork=True)


async def test_a_namespace_that_was_offloaded_before_the_webhook_is_left_alone_until_it_is_labelled(mirror):
    fleet = mirror.fleet

    async def wait_until_enabled(value):
        await until(mirror.offloading, lambda found: condition(found, "SchedulingEnabled")["status"] == value)

    await label(fleet, fleet.namespace, {SCHEDULING_LABEL: None})
    await wait_until_enabled("False")
    await mirror.offload(clusterSelector=EVERY_MEMBER)
    assert "affinity" not in await admitted(fleet)
    with pytest.raises(Forbidden, match=f"kubectl label --overwrite namespace {fleet.namespace}"):
        await mirror.apply_offloading(podOffloadingStrategy="Remote")

    await label(fleet, fleet.namespace, {SCHEDULING_LABEL: "true"})
    await wait_until_enabled("True")
    assert TOLERATION in (await admitted(fleet))["tolerations"]


async def test_the_label_injects_the_proxy_that_the_command_prints(fleet, tmp_path):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": PLAIN}
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(pod))
    printed = await fleet.run(
        "sandfleet", "shards", "inject", "--image=sandfleet", str(tmp_path / "pod.yaml")
    )
    by_command = await admitted(fleet, yaml.safe_load(printed)["spec"], labels=OPERATOR)
    by_label = await admitted(fleet, labels=OPERATOR)

    def mounts(container):
        """The token's volume has a random name."""
        return sorted(each["mountPath"] for each in container.pop("volumeMounts"))

    for group in ("initContainers", "containers"):
        [expected], [found] = by_command[group], by_label[group]
        paths = mounts(found)
        assert (paths, found) == (mounts(expected), expected)
        assert "/var/run/secrets/kubernetes.io/serviceaccount" in paths
    with pytest.raises(Forbidden, match="asks for the shard-proxy, but it uses hostNetwork"):
        await admitted(fleet, PLAIN | {"hostNetwork": True}, labels=OPERATOR)


async def test_an_outage_stops_only_what_has_opted_in_and_no_claim(mirror):
    fleet = mirror.fleet
    other, orphan = await fleet.new_namespace(), await fleet.new_namespace()
    injected = await admitted(fleet, namespace=other, labels=OPERATOR)
    system = [SYSTEM_NAMESPACE, "kube-system", "kube-public"]
    await mirror.offload(podOffloadingStrategy="Remote")
    await fleet.stop("webhook")

    for namespace, labels in ((fleet.namespace, {}), (other, OPERATOR)):
        with pytest.raises(WebhookFailed):
            await admitted(fleet, namespace=namespace, labels=labels)
    await admitted(fleet, namespace=other)
    await admitted(fleet, injected, other, labels=OPERATOR)
    for namespace in system:
        await label(fleet, namespace, {SCHEDULING_LABEL: "true"})
        try:
            await admitted(fleet, namespace=namespace, labels=OPERATOR)
        finally:
            await label(fleet, namespace, {SCHEDULING_LABEL: None})
    policy = {"metadata": {"namespace": fleet.namespace, "name": "policy", "uid": "1"}}
    listener = canary.listener_pod(policy, "example:1", {}, canary.SMALL)
    await admitted(fleet, listener["spec"], labels=listener["metadata"]["labels"])
    await fleet.apply_pool(1, template=pod_template() | {"metadata": {"labels": OPERATOR}})
    await fleet.wait_until_full(1)
    assert (await fleet.claim("during"))["status"] == "claimed"

    # As an offloading leaves them that was admitted, and then not stored.
    await label(fleet, orphan, {SCHEDULING_LABEL: "true", UNCONFIRMED_LABEL: "1"})
    await label(fleet, fleet.namespace, {UNCONFIRMED_LABEL: "1"})
    await fleet.start("webhook")
    for namespace, left in ((orphan, set()), (fleet.namespace, {SCHEDULING_LABEL})):
        labels = await until(
            lambda n=namespace: labels_of(fleet, n), lambda now: UNCONFIRMED_LABEL not in now
        )
        assert labels.keys() & {SCHEDULING_LABEL} == left


async def test_every_replica_is_trusted_throughout_rotations_and_after_its_configuration_is_lost(fleet):
    async def listed():
        found = await fleet.kube.get(WEBHOOK_CONFIGURATIONS, "", "sandfleet")
        [bundle] = {hook["clientConfig"]["caBundle"] for hook in found["webhooks"]}
        return base64.b64decode(bundle).decode()

    async def served_by(name):
        """A new connection each time, unlike the API server's."""
        host, port = fleet.stack.service_env(name)["SANDFLEET_LISTEN"].split(":")
        return await asyncio.to_thread(ssl.get_server_certificate, (host, int(port)))

    await fleet.stop("webhook")
    seen = {"webhook": set(), "webhook-2": set()}
    await asyncio.gather(*(fleet.start(name, certificate_seconds=1) for name in seen))
    async with asyncio.timeout(60):
        while min(map(len, seen.values())) < 2:
            await admitted(fleet, labels=OPERATOR)
            for name, certificates in seen.items():
                certificates.add(certificate := await served_by(name))
                assert certificate in await listed()

    await fleet.stop("webhook-2")
    assert await remove_configuration(fleet.kube)

    async def is_back():
        assert await fleet.kube.get(WEBHOOK_CONFIGURATIONS, "", "sandfleet")
        return (await admitted(fleet, labels=OPERATOR)).get("initContainers")

    await eventually(is_back)
