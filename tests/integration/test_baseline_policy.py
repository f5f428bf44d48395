"""The policy sandfleet-baseline, beside the API server's own baseline level."""

import yaml

from sandfleet.kube import Forbidden
from sandfleet.kube.resource import ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS, NAMESPACES, PODS
from sandfleet.pod_keeper.pods import pod_for
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.resources.installation.baseline_policy import baseline_policy_objects
from sandfleet.resources.sandboxes.templates import template_of
from tests.support.chart import DEPLOY
from tests.support.objects import sandbox_object
from tests.support.waiting import eventually

ENFORCE = "pod-security.kubernetes.io/enforce"
APPARMOR = "container.apparmor.security.beta.kubernetes.io/main"


def pod(container=None, annotations=None, **spec):
    main = {"name": "main", "image": "shop:1", **(container or {})}
    return {"metadata": {"name": "trial", "annotations": annotations}, "spec": {"containers": [main], **spec}}


def secured(**context):
    return {"securityContext": context}


def adding(*names):
    return secured(capabilities={"add": list(names)})


def with_init(name, container):
    return pod(initContainers=[{"name": name, "image": "shop:1", **container}])


IN_EITHER_CONTEXT = [
    secured(seccompProfile={"type": "Unconfined"}),
    secured(appArmorProfile={"type": "Unconfined"}),
    *(secured(seLinuxOptions={name: "spc_t"}) for name in ("user", "role", "type")),
]
# No privileged container, which the local API server refuses before any policy is asked.
REFUSED = [
    *(pod(**{name: True}) for name in ("hostNetwork", "hostPID", "hostIPC")),
    *map(pod, IN_EITHER_CONTEXT),
    *(pod(**each) for each in IN_EITHER_CONTEXT),
    pod(volumes=[{"name": "node", "hostPath": {"path": "/data"}}]),
    pod({"ports": [{"containerPort": 80, "hostPort": 80}]}),
    pod({"readinessProbe": {"httpGet": {"host": "example.com", "port": 80}}}),
    pod({"lifecycle": {"preStop": {"httpGet": {"host": "example.com", "port": 80}}}}),
    pod(annotations={APPARMOR: "unconfined"}),
    pod(**secured(sysctls=[{"name": "kernel.msgmax", "value": "1"}])),
    pod(adding("NET_ADMIN")),
    with_init("other", adding("NET_ADMIN")),
    with_init("sandfleet-firewall", adding("NET_ADMIN", "SYS_ADMIN")),
]
ADMITTED = [
    pod(),
    pod(adding("CHOWN", "SETUID") | {"ports": [{"containerPort": 80}]}),
    pod(secured(seLinuxOptions={"type": "container_t", "level": "s0"}), {APPARMOR: "runtime/default"}),
    pod(**secured(sysctls=[{"name": "net.ipv4.tcp_keepalive_time", "value": "60"}])),
]


def stock_pods():
    for pool in yaml.safe_load_all((DEPLOY / "examples/stock-pools.yaml").read_text()):
        sandbox = KeptSandbox.read("hub", sandbox_object("trial") | {"spec": pool["spec"]})
        spec = pod_for(sandbox, template_of(pool["spec"], None), "keys", "agent:1")["spec"]
        yield pod(**spec)


async def test_g14_a_namespace_admits_the_firewall_and_nothing_else_beyond_the_baseline(world):
    async def refusal(namespace, trial):
        try:
            await world.kube.call("POST", PODS.path(namespace), trial, query={"dryRun": "All"})
        except Forbidden as error:
            return str(error)
        return None

    ours, theirs, unlabelled = world.namespace, await world.new_namespace(), await world.new_namespace()
    earlier = await world.kube.create(
        PODS, pod(hostPID=True) | {"metadata": {"name": "a", "namespace": ours}}
    )
    for namespace, labels in (
        (ours, {ENFORCE: "privileged", "sandfleet.io/pod-security": "baseline"}),
        (theirs, {ENFORCE: "baseline"}),
    ):
        await world.kube.patch(NAMESPACES, "", namespace, {"metadata": {"labels": labels}})
    for resource, obj in zip(
        (ADMISSION_POLICIES, ADMISSION_POLICY_BINDINGS), baseline_policy_objects(), strict=True
    ):
        await world.kube.apply(resource, obj)
    for namespace in (ours, theirs):
        await eventually(lambda each=namespace: refusal(each, REFUSED[0]))

    for trial in REFUSED:
        assert "violates PodSecurity" in (await refusal(theirs, trial) or ""), trial
        said = await refusal(ours, trial) or ""
        assert "=baseline forbids" in said and "NET_ADMIN" not in said and "firewall" not in said, trial
        assert await refusal(unlabelled, trial) is None
    for trial in ADMITTED:
        assert [await refusal(each, trial) for each in (ours, theirs)] == [None, None]
    for trial in stock_pods():
        assert await refusal(ours, trial) is None and "NET_ADMIN" in await refusal(theirs, trial)
    await world.kube.patch(PODS, ours, earlier["metadata"]["name"], {"metadata": {"labels": {"a": "b"}}})
