"""Pools of real containers."""

import yaml

from tests.e2e import node
from tests.e2e.places import REPOSITORY

RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
AGENT_PROBE = {"httpGet": {"port": 49983, "path": "/health"}, "periodSeconds": 1, "timeoutSeconds": 10}
INJECT = [{"name": "agent-runtime"}]
CLAIM_SECONDS = 120


def create_namespace(name, security="restricted", labels=None):
    labels = {"pod-security.kubernetes.io/enforce": security, **(labels or {})}
    node.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})


def allow_root(namespace):
    create_namespace(namespace, "baseline")


def admit_firewall(namespace):
    create_namespace(namespace, "privileged", {"sandfleet.io/pod-security": "baseline"})


def apply_pool(namespace, image, *, name="pool", replicas=1, container=None, pod=None, **spec):
    main = {"name": "main", "image": image, "securityContext": RESTRICTED, **(container or {})}
    template = {"spec": {"containers": [main], "terminationGracePeriodSeconds": 1, **(pod or {})}}
    defaults = {"waitReadyTimeoutSeconds": CLAIM_SECONDS}
    node.apply(
        {
            "apiVersion": "agents.kruise.io/v1alpha1",
            "kind": "SandboxSet",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {"replicas": replicas, "template": template, "claimDefaults": defaults, **spec},
        }
    )


def stock_pool(namespace, name, example="stock-pools.yaml", **pod):
    """As the docs give it, with one sandbox, in a namespace that now admits it."""
    text = (REPOSITORY / "deploy/examples" / example).read_text()
    text = text.replace("registry.example.com/sandfleet", "localhost").replace(":0.1.0", ":1")
    [pool] = [each for each in yaml.safe_load_all(text) if each["metadata"]["name"] == name]
    (admit_firewall if "firewall" in pool["spec"] else allow_root)(namespace)
    pool["metadata"]["namespace"], pool["spec"]["replicas"] = namespace, 1
    spec = pool["spec"]["template"]["spec"]
    spec |= pod
    # The stand-in for Python's image sends pip to a folder that only builds have.
    spec["containers"][0]["env"] = [{"name": "PIP_CONFIG_FILE", "value": "/dev/null"}]
    return pool


def full_pool(namespace, image, **options):
    apply_pool(namespace, image, **options)
    wait_until_full(namespace, options.get("name", "pool"))


def wait_until_full(namespace, name="pool"):
    def is_full():
        pool = node.get("sandboxset", name, "-n", namespace)
        assert pool.get("status", {}).get("availableReplicas") == pool["spec"]["replicas"], pool.get("status")
        return True

    node.wait_for(is_full, 180)


def claim(client, namespace, pool="pool", **options):
    return client.claim(pool, namespace=namespace, timeout_seconds=CLAIM_SECONDS, **options)


def pod_of(sandbox):
    return node.get("pod", sandbox.name, "-n", sandbox.namespace)


def output(sandbox, command):
    done = sandbox.run(command)
    assert (done.exit_code, done.stderr) == (0, "")
    return done.stdout.strip()
