"""Pods of the hub that run in a member, with their tokens and volumes."""

import base64
import signal

from sandfleet.devstack.node.environment import field_value
from sandfleet.kube import KubeError, Resource
from sandfleet.kube.resource import CONFIG_MAPS, NODES, PODS, SECRETS, VOLUME_CLAIMS, VOLUMES
from sandfleet.resources.names import OFFLOADINGS, SANDBOXES
from sandfleet.resources.quantities import thousandths
from tests.support.clusters import b64
from tests.support.mirrors import (
    DEPLOYMENTS,
    MEMBER,
    SKIP,
    Mirror,
    only,
    remote_pod,
    uid_of,
    until,
    version_of,
)
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, pod_template

TOKEN_REVIEWS = Resource("authentication.k8s.io", "v1", "tokenreviews")
POLICIES = Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicies")
BINDINGS = Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicybindings")
NODE = "virtual-member-1"


def restarts(pod):
    return [each["restartCount"] for each in pod["status"].get("containerStatuses", ())]


def in_phase(phase, reason=None):
    return lambda pod: (pod["status"]["phase"], pod["status"].get("reason")) == (phase, reason)


async def test_a_deployment_runs_in_a_member_and_reads_a_config_map_and_a_secret(mirror):
    await mirror.put(CONFIG_MAPS, "ConfigMap", "page", data={"greeting": "hello"})
    await mirror.put(SECRETS, "Secret", "login", data={"PASSWORD": b64("swordfish")})
    script = 'echo "$(cat ~/etc/page/greeting) $PASSWORD" > index.html'
    script += " && exec python3 -m http.server -b $POD_IP 8000"
    template = remote_pod(
        spec={"volumes": [{"name": "page", "configMap": {"name": "page"}}]},
        command=["sh", "-c", script],
        envFrom=[{"secretRef": {"name": "login"}}],
        volumeMounts=[{"name": "page", "mountPath": "/etc/page"}],
        readinessProbe={"tcpSocket": {"port": 8000}, "periodSeconds": 1},
    )
    labels = {"app": "web"}
    spec = {
        "replicas": 2,
        "selector": {"matchLabels": labels},
        "template": template | {"metadata": {"labels": labels}},
    }
    await mirror.put(DEPLOYMENTS, "Deployment", "web", spec=spec)
    await mirror.wait_for_source(DEPLOYMENTS, "web", lambda each: each["status"].get("readyReplicas") == 2)

    for pod in await mirror.fleet.objects(PODS):
        copy = await mirror.copy(PODS, pod["metadata"]["name"])
        assert (pod["spec"]["nodeName"], copy["spec"]["nodeName"]) == (NODE, "member-1-node")
        async with mirror.fleet.http.get(f"http://{pod['status']['podIP']}:8000/") as response:
            assert await response.text() == "hello swordfish\n"
        await mirror.wait_for_event(pod["metadata"]["name"], "Scheduled", "member-1-node")
    shown = await mirror.fleet.run("sandfleet", "tail", "--since", "5m", "-n", mirror.namespace)
    assert f"member-1 Secret {mirror.namespace}/login: created Secret {mirror.remote}/login" in shown


async def test_a_pods_image_labels_restarts_and_deletion_flow(mirror):
    await mirror.run_pod(annotations=SKIP, command=["sleep", "600"], spec={"hostNetwork": True})
    first = await mirror.copy(PODS, "pod")
    assert "hostNetwork" not in first["spec"]
    await mirror.wait_for_event("pod", "FieldsIgnored", "spec.hostNetwork")

    async def set_image(kube, namespace, image, **labels):
        patch = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": image}]}}
        await kube.patch(PODS, namespace, "pod", patch, content_type="application/strategic-merge-patch+json")

    await set_image(mirror.hub, mirror.namespace, "example:2", stage="two")
    pod = await mirror.wait_for_source(PODS, "pod", lambda pod: restarts(pod) == [1])
    assert pod["status"]["containerStatuses"][0]["image"] == "example:2"
    assert (await mirror.copy(PODS, "pod"))["metadata"]["labels"]["stage"] == "two"

    await mirror.delete_copy(PODS, "pod")
    again = await mirror.wait_for_source(PODS, "pod", lambda pod: restarts(pod) == [2])
    assert (uid_of(again), again["status"]["phase"]) == (uid_of(pod), "Running")
    await set_image(mirror.member, mirror.remote, "theirs:1")
    await mirror.wait_for_copy(
        PODS, "pod", lambda copy: copy["spec"]["containers"][0]["image"] == "example:2"
    )

    await mirror.member.patch(PODS, mirror.remote, "pod", {"metadata": {"finalizers": ["example.com/slow"]}})
    await mirror.fleet.delete(PODS, "pod")
    await mirror.wait_for_copy(PODS, "pod", lambda copy: copy["status"]["phase"] in ("Failed", "Succeeded"))
    await mirror.wait_until_ready(ready="False")
    await mirror.member.patch(PODS, mirror.remote, "pod", {"metadata": {"finalizers": None}})
    await mirror.fleet.wait_until_gone(PODS, "pod")
    await mirror.wait_for_no_copy(SECRETS, "pod-token")


async def test_what_the_hub_has_filled_in_or_we_leave_out_does_not_make_a_copy_invalid(mirror):
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"app": "web"}},
        "matchLabelKeys": ["revision"],
    }
    spec = {
        "nodeName": NODE,
        "topologySpreadConstraints": [term | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}],
    }
    await mirror.put(
        PODS,
        "Pod",
        "pod",
        labels={"app": "web", "revision": "1"},
        annotations={"liqo.io/anti-affinity-preset": "propagate"},
        **remote_pod(spec=spec, resources={"claims": [{"name": "gpu"}]}),
    )
    [spread] = (await mirror.wait_for_copy(PODS, "pod"))["spec"]["topologySpreadConstraints"]
    assert spread["labelSelector"]["matchExpressions"] == [
        {"key": "revision", "operator": "In", "values": ["1"]}
    ]


async def test_a_pod_that_a_policy_refuses_is_retried_at_a_growing_delay_and_starts_once_it_may(mirror):
    name, member = mirror.remote, mirror.member
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": name}}
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        # Other words each time, as from a webhook that quotes its request's id.
        "validations": [{"expression": "false", "messageExpression": "'not ' + object.metadata.uid"}],
    }
    for resource, spec in (
        (POLICIES, policy),
        (BINDINGS, {"policyName": name, "validationActions": ["Deny"]}),
    ):
        await member.create(resource, {"metadata": {"name": name}, "spec": spec})

    async def is_in_force():
        try:
            trial = pod_template() | {"metadata": {"name": "trial"}}
            await member.call("POST", PODS.path(name), trial, query={"dryRun": "All"})
        except KubeError as error:
            return "denied request: not " in str(error)

    async def attempts():
        place = {"namespace": mirror.namespace, "kind": "pod"}
        return await mirror.fleet.metric("reflector", "sandfleet_reflection_errors_total", **place)

    try:
        await eventually(is_in_force)
        await mirror.put(PODS, "Pod", "pod", **remote_pod())
        await mirror.wait_for_source(PODS, "pod", in_phase("Pending", "OffloadingBackOff"))
        await until(attempts, lambda count: count >= 4)
    finally:
        for resource in (BINDINGS, POLICIES):
            await member.call("DELETE", resource.path("", name))
    await mirror.wait_until_ready()
    assert await attempts() < 20


async def test_a_finished_pod_never_runs_again(mirror):
    once = {"restartPolicy": "Never"}
    await mirror.put(PODS, "Pod", "done", **remote_pod(spec=once, command=["true"]))
    await mirror.wait_for_source(PODS, "done", in_phase("Succeeded"))
    await mirror.run_pod("unseen", spec=once, command=["sleep", "600"])

    await mirror.fleet.stop("reflector")
    for name in ("done", "unseen"):
        await mirror.delete_copy(PODS, name)
        await mirror.wait_for_no_copy(PODS, name)
    await mirror.fleet.start("reflector")
    await mirror.wait_for_source(PODS, "unseen", in_phase("Failed", "OffloadingAborted"))
    await mirror.settle()
    assert [pod async for pod in mirror.member.items(PODS, mirror.remote)] == []
    assert in_phase("Succeeded")(await mirror.source(PODS, "done"))


async def test_a_pod_that_exits_cleanly_because_its_copy_is_deleted_has_not_succeeded(mirror):
    await mirror.run_pod(spec={"restartPolicy": "Never"})

    async def patch_copy(patch, **options):
        await mirror.member.patch(PODS, mirror.remote, "pod", patch, **options)

    await patch_copy({"metadata": {"finalizers": ["example.com/hold"]}})
    await mirror.fleet.stop("reflector")
    await mirror.delete_copy(PODS, "pod")
    await mirror.wait_for_copy(PODS, "pod", lambda copy: not copy["metadata"]["deletionGracePeriodSeconds"])
    await patch_copy({"status": {"phase": "Succeeded"}}, subresource="status")
    await mirror.fleet.start("reflector")
    pod = await mirror.wait_until_ready(ready="False")
    await patch_copy({"metadata": {"finalizers": None}})

    assert (pod["status"]["phase"], condition(pod)["reason"]) == ("Running", "CopyDeleted")
    await mirror.wait_for_source(PODS, "pod", in_phase("Failed", "OffloadingAborted"))


async def test_a_claim_with_a_data_source_gets_no_empty_copy(mirror):
    spec = {
        "storageClassName": "liqo",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
        "dataSource": {"kind": "PersistentVolumeClaim", "name": "original"},
    }
    placed = {"volume.kubernetes.io/selected-node": NODE}
    await mirror.put(VOLUME_CLAIMS, "PersistentVolumeClaim", "clone", annotations=placed, spec=spec)

    await mirror.wait_for_event("clone", "FailedReflection", "dataSource")
    assert await mirror.copy(VOLUME_CLAIMS, "clone") is None


async def test_g9_a_foreign_pod_or_token_secret_is_left_alone(mirror):
    unmounted = {"spec": pod_template()["spec"] | {"automountServiceAccountToken": False}}
    await mirror.wait_for_copy(Resource("", "v1", "serviceaccounts"), "default")
    theirs = await mirror.put_in_member(PODS, "Pod", "pod", **unmounted)
    their_secret = await mirror.put_in_member(SECRETS, "Secret", "pod-token")
    await mirror.put(PODS, "Pod", "pod", **remote_pod())
    await mirror.wait_for_event("pod", "FailedReflection", "is not its copy")
    await mirror.wait_for_event("pod", "FailedSATokensReflection", "is not its copy")
    await mirror.wait_for_source(PODS, "pod", in_phase("Pending", "OffloadingBackOff"))

    await mirror.fleet.delete(PODS, "pod")
    await mirror.fleet.wait_until_gone(PODS, "pod")
    await mirror.settle()
    left = await mirror.copy(PODS, "pod")
    assert (uid_of(left), "deletionTimestamp" in left["metadata"]) == (uid_of(theirs), False)
    assert version_of(await mirror.copy(SECRETS, "pod-token")) == version_of(their_secret)


async def test_pods_wait_for_their_namespace_are_refused_by_local_and_fail_when_it_goes(fleet):
    async with Mirror(fleet) as mirror:
        await mirror.put(PODS, "Pod", "plain", **pod_template())
        await mirror.put(PODS, "Pod", "early", **remote_pod())
        await mirror.wait_for_source(PODS, "early", in_phase("Pending", "OffloadingBackOff"))
        await mirror.wait_for_event("early", "ReflectionDisabled", "not offloaded")
        await mirror.offload()
        assert in_phase("Running")(await mirror.wait_until_ready("early"))
        assert (await mirror.wait_until_ready("plain"))["spec"]["nodeName"] == "hub-node"

        await mirror.offload(podOffloadingStrategy="Local")
        await mirror.put(PODS, "Pod", "late", **remote_pod())
        await mirror.wait_for_event("late", "FailedReflection", "is Local")
        await mirror.settle()
        for resource, left in ((PODS, "early"), (SECRETS, "early-token")):
            assert [
                each["metadata"]["name"] async for each in mirror.member.items(resource, mirror.remote)
            ] == [left]

        await fleet.delete(OFFLOADINGS, "offloading")
        failed = await mirror.wait_for_source(PODS, "early", in_phase("Failed", "OffloadingAborted"))
        assert condition(failed)["status"] == "False"
        await fleet.delete(PODS, "late")
        await fleet.wait_until_gone(PODS, "late")


async def test_a_failed_pods_copy_stops_though_a_sandbox_keeps_its_namespace(mirror):
    await mirror.put_in_member(SANDBOXES, "Sandbox", "busy", spec={"template": pod_template()})
    try:
        await mirror.run_pod()
        await mirror.fleet.delete(OFFLOADINGS, "offloading")
        await mirror.wait_for_source(PODS, "pod", in_phase("Failed", "OffloadingAborted"))
        await mirror.wait_for_no_copy(PODS, "pod")
        assert "deletionTimestamp" not in (await mirror.copy(SANDBOXES, "busy"))["metadata"]
    finally:
        await mirror.delete_copy(SANDBOXES, "busy")


async def test_a_pods_token_is_the_hubs_and_is_repaired_and_renewed(mirror):
    async def token(other_than=None):
        def is_new(secret):
            return len(secret["data"]) == 1 and other_than not in map(
                base64.b64decode, secret["data"].values()
            )

        [value] = (await mirror.wait_for_copy(SECRETS, "pod-token", is_new))["data"].values()
        return base64.b64decode(value)

    async def user_of(token):
        review = await mirror.hub.create(TOKEN_REVIEWS, {"metadata": {}, "spec": {"token": token.decode()}})
        return review["status"]["user"].get("username")

    account = f"system:serviceaccount:{mirror.namespace}:default"
    await mirror.run_pod()
    first = await token()
    assert await user_of(first) == account
    copy = await mirror.copy(PODS, "pod")
    spec = copy["spec"]
    from_secret, root_ca, downward = spec["volumes"][0]["projected"]["sources"]
    [namespace_file] = downward["downwardAPI"]["items"]
    assert field_value(copy, "", namespace_file["fieldRef"]["fieldPath"]) == mirror.namespace
    assert from_secret["secret"]["name"] == "pod-token"
    hub_ca = await mirror.source(CONFIG_MAPS, "kube-root-ca.crt")
    assert (await mirror.copy(CONFIG_MAPS, root_ca["configMap"]["name"]))["data"] == hub_ca["data"]
    variables = {each["name"]: each["value"] for each in spec["containers"][0]["env"]}
    assert mirror.hub.server == "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format(
        **variables
    )

    [key] = (await mirror.copy(SECRETS, "pod-token"))["data"]
    await mirror.member.patch(SECRETS, mirror.remote, "pod-token", {"data": {key: b64("forged")}})
    repaired = await token(other_than=b"forged")
    assert await user_of(repaired) == account

    for support in ("disabled", "remote"):
        await mirror.run_pod(support, annotations={"liqo.io/api-server-support": support})
        sources = (await mirror.copy(PODS, support))["spec"]["volumes"][0]["projected"]["sources"]
        assert ["serviceAccountToken" in each for each in sources].count(True) == (support == "remote")
        assert await mirror.copy(SECRETS, f"{support}-token") is None

    await mirror.fleet.restart("reflector", token_renewal_share=0.0005)
    renewed = await token(other_than=await token(other_than=repaired))
    assert await user_of(renewed) == account


async def test_a_volume_lives_in_the_member_until_its_claim_is_deleted(mirror):
    async def claim(name, storage_class="liqo", **metadata):
        spec = {"storageClassName": storage_class, "accessModes": ["ReadWriteOnce"]}
        spec["resources"] = {"requests": {"storage": "1Gi"}}
        return await mirror.put(VOLUME_CLAIMS, "PersistentVolumeClaim", name, spec=spec, **metadata)

    async def run(name, script, claim="data"):
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
        template = remote_pod(
            spec={"volumes": volumes, "restartPolicy": "Never"},
            command=["sh", "-c", script],
            volumeMounts=[{"name": "data", "mountPath": "/data"}],
        )
        await mirror.put(PODS, "Pod", name, **template)

    await claim("local", "standard", annotations={"volume.kubernetes.io/selected-node": NODE})
    source = await claim("data")
    for name, script in (("writer", "echo kept > ~/data/file"), ("reader", "grep kept ~/data/file")):
        await run(name, script)
        await mirror.wait_for_source(PODS, name, in_phase("Succeeded"))
        await mirror.fleet.delete(PODS, name)
        await mirror.fleet.wait_until_gone(PODS, name)
    assert await mirror.copy(VOLUME_CLAIMS, "local") is None

    await claim("data", labels={"a": "1"}, annotations=SKIP)
    first = await mirror.wait_for_copy(VOLUME_CLAIMS, "data", lambda copy: "a" in copy["metadata"]["labels"])
    assert (first["spec"]["storageClassName"], first["status"]["phase"]) == ("standard", "Bound")

    placeholder = f"pvc-{uid_of(source)}"
    assert (await mirror.source(VOLUME_CLAIMS, "data"))["spec"]["volumeName"] == placeholder
    await mirror.fleet.delete(VOLUME_CLAIMS, "data")
    await mirror.wait_for_no_copy(VOLUME_CLAIMS, "data")
    await eventually_equal(lambda: mirror.hub.get(VOLUMES, "", placeholder), None)

    fields = {"accessModes": ["ReadWriteOnce"], "resources": first["spec"]["resources"]}
    theirs = await mirror.put_in_member(VOLUME_CLAIMS, "PersistentVolumeClaim", "taken", spec=fields)
    await claim("taken")
    await run("blocked", "true", "taken")
    await mirror.wait_for_event("taken", "FailedReflection", "is not its copy")
    assert "volumeName" not in (await mirror.source(VOLUME_CLAIMS, "taken"))["spec"]
    assert uid_of(await mirror.copy(VOLUME_CLAIMS, "taken")) == uid_of(theirs)


async def test_a_virtual_node_has_the_room_that_the_member_has(mirror):
    async def free_cpu():
        return thousandths((await mirror.hub.get(NODES, "", NODE))["status"]["allocatable"]["cpu"])

    real = (await mirror.member.get(NODES, "", "member-1-node"))["status"]["allocatable"]
    node = await mirror.hub.get(NODES, "", NODE)
    assert {name: thousandths(text) for name, text in node["status"]["capacity"].items()} == {
        name: thousandths(text) for name, text in real.items()
    }
    await mirror.run_pod("ours", resources={"requests": {"cpu": "7"}})
    await mirror.put_in_member(
        PODS, "Pod", "theirs", **pod_template(resources={"requests": {"cpu": "1500m"}})
    )
    await eventually_equal(free_cpu, thousandths(real["cpu"]) - 1500)

    await mirror.hub.patch(NODES, "", NODE, {"spec": {"taints": None}})
    await until(lambda: mirror.hub.get(NODES, "", NODE), lambda now: now["spec"] == node["spec"])


async def test_g10_an_outage_fails_no_pod_deletes_no_copy_and_holds_up_no_other_member(mirror):
    fleet = mirror.fleet
    await mirror.offload(clusterSelector=only(*fleet.members))
    await mirror.put(CONFIG_MAPS, "ConfigMap", "before")
    await mirror.run_pod(command=["sleep", "600"])
    pod = await mirror.wait_for_source(
        PODS, "pod", lambda pod: "liqo.io/shadowPod" in pod["metadata"].get("labels", {})
    )
    assert [each for each in pod["spec"]["tolerations"] if "tolerationSeconds" in each] == []
    copies = [await mirror.wait_for_copy(*each) for each in ((PODS, "pod"), (CONFIG_MAPS, "before"))]
    assert [each["tolerationSeconds"] for each in copies[0]["spec"]["tolerations"]] == [300, 300]

    fleet.signal(MEMBER, signal.SIGSTOP)
    await mirror.put(CONFIG_MAPS, "ConfigMap", "during")
    await eventually(lambda: fleet.members["member-2"].get(CONFIG_MAPS, mirror.remote, "during"))
    assert in_phase("Running")(await mirror.wait_until_ready(ready="False"))
    await until(
        lambda: mirror.hub.get(NODES, "", NODE), lambda node: condition(node)["reason"] == "MemberUnreachable"
    )
    assert (await mirror.offloading())["status"]["offloadingPhase"] == "Ready"
    fleet.signal(MEMBER, signal.SIGCONT)

    await mirror.wait_for_copy(CONFIG_MAPS, "during")
    after = await mirror.wait_until_ready()
    assert (uid_of(after), restarts(after)) == (uid_of(pod), [0])
    now = [await mirror.copy(*each) for each in ((PODS, "pod"), (CONFIG_MAPS, "before"))]
    assert list(map(uid_of, now)) == list(map(uid_of, copies))
