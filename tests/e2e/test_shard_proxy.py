"""The sidecar, from `sandfleet shards inject` and from the webhook, with kubectl as the operator."""

import pytest
import yaml

from sandfleet.resources.sharding.slices import PROXY_LABEL
from tests.e2e import images, node, pools, release

TENANTS = 12
PODS = ("operator-0", "operator-1")


def deploy_operator(namespace, added_by):
    watch = [
        "get",
        "configmaps",
        "--all-namespaces",
        f"--selector=work={added_by}",
        "--watch",
        "--output=name",
    ]
    main = {"name": "main", "image": images.OPERATOR, "args": watch, "securityContext": pools.RESTRICTED}
    labels = {"app": "operator"}
    workload = {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"namespace": namespace, "name": "operator"},
        "spec": {
            "replicas": len(PODS),
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [main]}},
        },
    }
    root = {
        "prefix": "operator",
        "targetStatefulSet": "operator",
        "auto": {"shardingSize": len(PODS), "everyShardReplicas": 1},
        "resourceSelector": [{"relateResources": [{"apiGroups": [""], "resources": ["configmaps"]}]}],
    }
    config = {
        "apiVersion": "ctrlmesh.kusionstack.io/v1alpha1",
        "kind": "ShardingConfig",
        "metadata": {"namespace": namespace, "name": "operator"},
        "spec": {"selector": {"matchLabels": labels}, "root": root},
    }
    account, url = f"--serviceaccount={namespace}:default", release.nats_url("shard-proxy")
    node.kubectl("create", "clusterrolebinding", namespace, "--clusterrole=view", account)
    node.kubectl("-n", namespace, "create", "rolebinding", "exec", "--clusterrole=edit", account)
    ca = release.secret("sandfleet-nats-tls")["ca.crt"]
    contents = (f"--from-literal=nats-url={url}", f"--from-literal=ca.crt={ca}")
    node.kubectl("-n", namespace, "create", "secret", "generic", "shard-proxy", *contents)
    if added_by == "label":
        workload["spec"]["template"]["metadata"]["labels"] = labels | {PROXY_LABEL: "true"}
    else:
        inject = ("shards", "inject", "-", f"--image={images.SERVICES}", "--nats-ca-key=ca.crt")
        workload = yaml.safe_load(release.sandfleet(*inject, input=yaml.safe_dump(workload)))
    node.apply(workload, config)
    node.kubectl("-n", namespace, "rollout", "status", "statefulset/operator", seconds=300)


@pytest.mark.parametrize("added_by", ["command", "label"])
def test_each_pod_of_an_operator_sees_its_own_shard_alone(namespace, added_by):
    deploy_operator(namespace, added_by)
    # Fixed names, since a name decides its shard.
    names = [f"tenant-{added_by}-{number}" for number in range(TENANTS)]
    for name in names:
        pools.create_namespace(name)
        metadata = {"namespace": name, "name": name, "labels": {"work": added_by}}
        node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})

    def shares():
        seen = [set(node.kubectl("logs", "-n", namespace, pod, "-c", "main").split()) for pod in PODS]
        assert set().union(*seen) == {f"configmap/{name}" for name in names}
        return seen

    first, second = node.wait_for(shares)
    assert first and second and not first & second

    in_first, in_second = (("exec", "-n", namespace, pod, "-c", "main", "--") for pod in PODS)
    assert node.kubectl(*in_first, "kubectl", *in_second, "hostname") == "operator-1\n"
    for pod in node.get("pods", "-n", namespace):
        statuses = (*pod["status"]["initContainerStatuses"], *pod["status"]["containerStatuses"])
        assert [each["restartCount"] for each in statuses] == [0, 0]
