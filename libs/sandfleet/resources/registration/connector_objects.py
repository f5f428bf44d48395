"""What runs one hub's connector in a member."""

import base64
from collections.abc import Mapping

from sandfleet.kube import Json, Kube, Resource
from sandfleet.kube.resource import CLUSTER_ROLES, DEPLOYMENTS, NAMESPACES, PODS, SECRETS, SERVICE_ACCOUNTS
from sandfleet.resources.fleet.connector import POD_LABELS, TRUSTED_KEY, Credential
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.resources.registration.account import CLUSTER_ROLE_BINDINGS, Account, role_binding
from sandfleet.resources.registration.connector_setup import Setup
from sandfleet.resources.registration.owned import REGISTRATION_LABEL, Owned

DISRUPTION_BUDGETS = Resource("policy", "v1", "poddisruptionbudgets")
HUB_LABEL = "sandfleet.io/hub"
REPLICAS = 2
HEALTH_PORT = 9090
DRAIN_SECONDS = 3600
CLOSING_SECONDS = 30
FILES = "/etc/sandfleet"


class Connector:
    """Its Deployment, budget, Secret and rights. They are named for the hub too, as the account is."""

    def __init__(self, cluster: str, hub_id: str) -> None:
        name = f"{Account(cluster, hub_id).name}-connector"
        self._hub_id = hub_id
        self._labels = {**POD_LABELS, REGISTRATION_LABEL: cluster, HUB_LABEL: hub_id}
        self.service_account = Owned(cluster, SERVICE_ACCOUNTS, "ServiceAccount", SYSTEM_NAMESPACE, name)
        self.secret = Owned(cluster, SECRETS, "Secret", SYSTEM_NAMESPACE, name)
        self.relay_secret = Owned(cluster, SECRETS, "Secret", SYSTEM_NAMESPACE, f"{name}-relay")
        self.deployment = Owned(cluster, DEPLOYMENTS, "Deployment", SYSTEM_NAMESPACE, name)
        self._budget = Owned(cluster, DISRUPTION_BUDGETS, "PodDisruptionBudget", SYSTEM_NAMESPACE, name)
        self._role = Owned(cluster, CLUSTER_ROLES, "ClusterRole", "", name)
        self._binding = Owned(cluster, CLUSTER_ROLE_BINDINGS, "ClusterRoleBinding", "", name)
        self.objects = (
            *(self.deployment, self._budget, self.secret),
            *(self._binding, self._role, self.service_account),
        )

    def parts(self, setup: Setup, image: str) -> dict[Owned, Json]:
        """The fields of each object but the Secrets, in the order in which they are written."""
        selector = {"matchLabels": self._labels}
        rules = [{"apiGroups": [""], "resources": [PODS.plural], "verbs": ["list", "watch"]}]
        if setup.relays:  # To tell the hub from a member.
            own_id = {"resources": [NAMESPACES.plural], "resourceNames": ["kube-system"], "verbs": ["get"]}
            rules.append({"apiGroups": [""], **own_id})
        budget = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector}
        deployment = {
            "replicas": REPLICAS,
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "selector": selector,
            "template": {"metadata": {"labels": self._labels}, "spec": self._pod(setup, image)},
        }
        return {
            self._role: {"rules": rules},
            self.service_account: {"automountServiceAccountToken": False},
            self._binding: role_binding(self._role, self.service_account),
            self._budget: {"spec": budget},
            self.deployment: {"spec": deployment},
        }

    async def credential_in(self, member: Kube) -> Credential | None:
        secret = await self.secret.read(member)
        return Credential.in_secret(secret) if secret else None

    async def why_not_running(self, member: Kube) -> str | None:
        """What the member says about its Pods, if that explains a missing link."""
        selector = ",".join(f"{label}={value}" for label, value in self._labels.items())
        pods = [pod.get("status", {}) async for pod in member.items(PODS, SYSTEM_NAMESPACE, labels=selector)]
        deployment = await self.deployment.read(member) or {}
        states = [each.get("state", {}) for pod in pods for each in pod.get("containerStatuses", ())]
        causes = [
            *(state["waiting"] for state in states if "waiting" in state),
            *(_condition(pod, "PodScheduled", "False") for pod in pods),
            _condition(deployment.get("status", {}), "ReplicaFailure", "True"),
        ]
        return next((cause.get("message") or cause.get("reason") for cause in causes if cause), None)

    async def delete(self, member: Kube) -> list[Owned]:
        """Returns what there was of it."""
        return [owned for owned in (self.relay_secret, *self.objects) if await owned.delete(member)]

    def _pod(self, setup: Setup, image: str) -> Json:
        secrets = {"credentials": self.secret} | ({"relay": self.relay_secret} if setup.relays else {})
        settings = {
            "HUB": setup.hub,
            "CREDENTIALS_DIR": f"{FILES}/credentials",
            "API_SERVER": str(setup.carries_api).lower(),
            "HEALTH_ADDRESS": f":{HEALTH_PORT}",
            "DRAIN_SECONDS": str(DRAIN_SECONDS),
            **({"API_RELAY_DIR": f"{FILES}/relay", "HUB_ID": self._hub_id} if setup.relays else {}),
        }
        container = {
            "name": "connector",
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["python3", "-m", "sandfleet.connector"],
            "env": [
                {"name": "SANDFLEET_INSTANCE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                *({"name": f"SANDFLEET_{name}", "value": value} for name, value in settings.items()),
            ],
            "ports": [{"name": "health", "containerPort": HEALTH_PORT}],
            "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
            "startupProbe": _probe("/healthz", seconds=1, failures=180),
            "livenessProbe": _probe("/healthz", seconds=10, failures=6),
            "readinessProbe": _probe("/readyz", seconds=2, failures=3),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [
                {"name": "tmp", "mountPath": "/tmp"},
                *({"name": name, "mountPath": f"{FILES}/{name}", "readOnly": True} for name in secrets),
            ],
        }
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
        }
        return {
            "serviceAccountName": self.service_account.name,
            "automountServiceAccountToken": True,
            "enableServiceLinks": False,
            "imagePullSecrets": [{"name": setup.pull_secret}] if setup.pull_secret else None,
            # No user id: the image has one, and OpenShift assigns its own.
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": DRAIN_SECONDS + CLOSING_SECONDS,
            "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": self._labels}}],
            "containers": [container],
            "volumes": [
                {"name": "tmp", "emptyDir": {"sizeLimit": "64Mi"}},
                *({"name": name, "secret": {"secretName": each.name}} for name, each in secrets.items()),
            ],
        }


def credential_fields(credential: Credential, trusted: str) -> Json:
    """The fields of the connector's Secret. `trusted` are the connector-server's certificates."""
    return secret_fields(credential.files | {TRUSTED_KEY: trusted})


def secret_fields(files: Mapping[str, str]) -> Json:
    return {"data": {name: base64.b64encode(text.encode()).decode() for name, text in files.items()}}


def _probe(path: str, *, seconds: int, failures: int) -> Json:
    timing = {"periodSeconds": seconds, "timeoutSeconds": 5, "failureThreshold": failures}
    return {"httpGet": {"port": "health", "path": path}, **timing}


def _condition(status: Json, type_: str, value: str) -> Json | None:
    found = (
        each for each in status.get("conditions", ()) if (each["type"], each["status"]) == (type_, value)
    )
    return next(found, None)
