"""It runs after all that need the chart."""

from tests.e2e import images, node, pools, release
from tests.e2e.isolate import NODE_IP


def test_helm_uninstall_strands_no_finalizer(client, namespace):
    pools.full_pool(namespace, images.SANDBOX, agent={}, container={"readinessProbe": pools.AGENT_PROBE})
    pools.claim(client, namespace)
    node.apply(
        {
            "apiVersion": "cluster.clusterpedia.io/v1alpha2",
            "kind": "PediaCluster",
            "metadata": {"name": "absent"},
            "spec": {"apiserver": f"https://{NODE_IP}:1", "tokenData": "dG9rZW4=", "syncResources": []},
        },
        {
            "apiVersion": "offloading.liqo.io/v1beta1",
            "kind": "NamespaceOffloading",
            "metadata": {"namespace": namespace, "name": "offloading"},
            "spec": {},
        },
    )
    for name in ("pediacluster/absent", "namespaceoffloading/offloading"):
        node.wait_for(lambda name=name: node.get(name, "-n", namespace)["metadata"].get("finalizers"))

    release.helm("uninstall", "sandfleet")

    node.kubectl("delete", "namespace", namespace, release.NAMESPACE, seconds=300)
    node.kubectl("delete", "customresourcedefinitions", "--all", seconds=300)
    left = node.kubectl(
        "get", "clusterroles,clusterrolebindings,apiservices,mutatingwebhookconfigurations", "-o", "name"
    )
    assert [name for name in left.split() if "sandfleet" in name] == []
