"""A snapshot and a fork in the stock pool, through the chart's volume."""

from tests.e2e import node, pools, release
from tests.e2e.pools import claim, output, stock_pool

PREPARE = "echo mine > ~/note && sudo sh -c 'echo roots > /etc/note && rm /usr/bin/curl'"
CHECK = "echo $(cat ~/note /etc/note) $(stat -c %U ~/note /etc/note) $(test -e /usr/bin/curl || echo gone)"
PREPARED = "mine roots user root gone"


def test_g12_a_fork_and_a_snapshot_that_outlives_its_source_and_its_keeper(client, namespace):
    node.apply(stock_pool(namespace, "base"))
    pools.wait_until_full(namespace, "base")
    source = claim(client, namespace, "base")
    output(source, PREPARE)

    snapshot = source.take_snapshot(name="prepared")
    fork = source.fork(2, timeout_seconds=300)
    assert [child.error for child in fork.children] == [None, None]
    assert [output(each, CHECK) for each in (source, *fork.sandboxes)] == [PREPARED] * 3

    for each in (source, *fork.sandboxes):
        each.release()
    keeper = ("deployment/sandfleet-snapshot-keeper", "-n", release.NAMESPACE)
    node.kubectl("rollout", "restart", *keeper)
    node.kubectl("rollout", "status", *keeper, seconds=300)
    assert output(claim(client, namespace, "base", snapshot="prepared"), CHECK) == PREPARED

    client.delete_snapshot(snapshot.id)
    node.wait_for(lambda: node.get("checkpoints", "-n", namespace) == [])
