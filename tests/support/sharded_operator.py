"""kube-controller-manager's Deployment controller as a StatefulSet on the process node, behind the proxy."""

import asyncio
import base64
import dataclasses
import json
import re

import yaml

from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.parts import wait_until_ready
from sandfleet.devstack.processes import ProcessTable
from sandfleet.devstack.state import HUB, State
from sandfleet.kube import Resource
from sandfleet.kube.resource import LEASES, NAMESPACES, SECRETS, SERVICE_ACCOUNTS

NAME = "operator"
STATEFUL_SETS = Resource("apps", "v1", "statefulsets")
RBAC = "rbac.authorization.k8s.io"
ROLES, ROLE_BINDINGS, CLUSTER_ROLE_BINDINGS = (
    Resource(RBAC, "v1", plural) for plural in ("roles", "rolebindings", "clusterrolebindings")
)
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


async def stop_the_stacks_deployment_controller(world):
    """Until the test ends."""
    directory = world.stack.directory
    part = Cluster(directory, State.load(directory), HUB).controller_manager()
    part = dataclasses.replace(part, command=[*part.command, "--controllers=*,-deployment-controller"])
    await world.stop(part.name)
    world.restart_afterwards(part.name)
    part.spawn(ProcessTable(directory))
    await asyncio.to_thread(wait_until_ready, [part], ProcessTable(directory))


async def deploy_operator(world, replicas, directory):
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    await world.kube.patch(NAMESPACES, "", world.namespace, restricted)
    secret = {"nats-url": world.stack.env["SHARD_PROXY_NATS_URL"], "kubeconfig": await _account(world)}
    await world.apply(SECRETS, "Secret", "shard-proxy", stringData=secret)
    (directory / "operator.yaml").write_text(yaml.safe_dump(_manifest(world, replicas)))
    inject = ("sandfleet", "shards", "inject", "--image=sandfleet:1", "--kubeconfig-flag")
    injected = yaml.safe_load(await world.run(*inject, str(directory / "operator.yaml")))
    _fit_to_the_process_node(injected["spec"]["template"]["spec"])
    await world.kube.create(STATEFUL_SETS, injected, strict=True)


def controller_log(world, pod):
    """Of every pod that has had this name."""
    path = world.stack.directory / "logs" / "pods" / HUB / f"{world.namespace}_{pod}_manager.log"
    return path.read_text() if path.exists() else ""


def synced_in(log):
    """The namespace and name of each Deployment that the controller has worked on, by its own account."""
    return set(re.findall(r'"Started syncing deployment".* deployment="(.*?)/(.*?)"', log))


def _manifest(world, replicas):
    manager = {
        "name": "manager",
        "image": "kube-controller-manager:1",
        "command": [State.load(world.stack.directory).programs["kube-controller-manager"]],
        "args": [
            "--controllers=deployment-controller",
            "--secure-port=0",
            f"--leader-elect-resource-name={NAME}",
            f"--leader-elect-resource-namespace={world.namespace}",
            "--leader-elect-lease-duration=6s",
            "--leader-elect-renew-deadline=5s",
            "--leader-elect-retry-period=500ms",
            "--vmodule=deployment_controller=4",
        ],
        "securityContext": RESTRICTED,
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": NAME, "namespace": world.namespace},
        "spec": {
            "replicas": replicas,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": {"app": NAME}},
            "template": {"metadata": {"labels": {"app": NAME}}, "spec": {"containers": [manager]}},
        },
    }


async def _account(world):
    """A kubeconfig of the namespace's service account, with the controller's usual role and Leases."""
    subjects = [{"kind": "ServiceAccount", "name": "default", "namespace": world.namespace}]
    rules = [{"apiGroups": [LEASES.group], "resources": ["leases"], "verbs": ["get", "create", "update"]}]
    await world.apply(ROLES, "Role", NAME, rules=rules)
    role = {"apiGroup": RBAC, "kind": "Role", "name": NAME}
    await world.apply(ROLE_BINDINGS, "RoleBinding", NAME, subjects=subjects, roleRef=role)
    role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": "system:controller:deployment-controller"}
    binding = {"metadata": {"name": world.namespace}, "subjects": subjects, "roleRef": role}
    await world.kube.create(CLUSTER_ROLE_BINDINGS, binding)
    issued = await world.kube.call("POST", SERVICE_ACCOUNTS.path(world.namespace, "default", "token"), {})
    hub = Cluster(world.stack.directory, State.load(world.stack.directory), HUB)
    authority = base64.b64encode(hub.certificate.read_bytes()).decode()
    return json.dumps(
        {
            "current-context": HUB,
            "contexts": [{"name": HUB, "context": {"cluster": HUB, "user": NAME}}],
            "clusters": [
                {"name": HUB, "cluster": {"server": hub.url, "certificate-authority-data": authority}}
            ],
            "users": [{"name": NAME, "user": {"token": issued["status"]["token"]}}],
        }
    )


def _fit_to_the_process_node(pod):
    """Its pods share one loopback, are given no token, and do not wait for a startup probe."""
    (proxy,), (manager,) = pod["initContainers"], pod["containers"]
    variables = {entry["name"]: entry for entry in proxy["env"]}
    variables["SANDFLEET_LISTEN"]["value"] = "$(POD_IP):5443"
    pod["volumes"].append({"name": "account", "secret": {"secretName": "shard-proxy"}})
    proxy["volumeMounts"].append({"name": "account", "mountPath": "/account"})
    # Below $HOME, a volume is found with or without bubblewrap.
    with_account = 'exec "$@" --kubeconfig="$HOME/account/kubeconfig" --state-dir="$HOME$SANDFLEET_STATE_DIR"'
    proxy["command"] = ["sh", "-c", with_account, "sh", *proxy["command"]]
    once_written = (
        'until [ -e "$HOME$KUBECONFIG" ]; do sleep 0.1; done; exec "$@" --kubeconfig="$HOME$KUBECONFIG"'
    )
    manager["command"] = ["sh", "-c", once_written, "sh", *manager["command"]]
