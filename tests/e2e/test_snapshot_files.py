"""What a snapshot keeps of a real container's overlay, for each kind of agent."""

import pytest

from tests.e2e import images, node, pools
from tests.e2e.pools import INJECT, claim, output, stock_pool

# In a folder that the agent's user can write to. `image` is a folder of the image, with files of its own.
CHANGE = """set -e
cd {folder}; mkdir shut; echo a > shut/file; ln shut/file hard; ln -s shut/file soft; mkfifo fifo
truncate -s 1G sparse; echo b > setuid; chmod 4755 setuid; touch -d 2001-01-01 setuid; chmod 0 shut
mv {image} {image}-moved; echo c > {image}; echo d > /scratch/file; echo e > /tmp/file
echo "# edited in place" >> ~/.bashrc
"""
SHOW = """set -e
cd {folder}; stat -c '%n %F %a %u %g %h %Y' shut hard soft fifo sparse setuid; du -k sparse
stat -c %u:%g:%s ~/.bashrc
cat hard {image} /scratch/file /tmp/file; find {image}-moved -printf '%p %y %m %T@\\n' | sort | md5sum
"""
SCRATCH = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
MOUNT = {"name": "scratch", "mountPath": "/scratch"}


def root_in_a_user_namespace(namespace):
    pool = stock_pool(namespace, "base", **SCRATCH)
    pool["metadata"]["name"] = "pool"
    pool["spec"]["template"]["spec"]["containers"][0]["volumeMounts"].append(MOUNT)
    node.apply(pool)
    return {"folder": "/home/user", "image": "/opt/sandfleet/lib"}


def restricted_user(namespace):
    pools.apply_pool(
        namespace,
        images.SANDBOX,
        agent={},
        pod=SCRATCH,
        container={"volumeMounts": [MOUNT], "readinessProbe": pools.AGENT_PROBE},
    )
    return {"folder": "/home/user", "image": "/opt/sandfleet/lib"}


def injected(namespace):
    pools.allow_root(namespace)
    container = {"securityContext": {}, "volumeMounts": [MOUNT]}
    pools.apply_pool(namespace, images.DEBIAN, runtimes=INJECT, pod=SCRATCH, container=container)
    return {"folder": "/", "image": "/var/lib"}


@pytest.mark.parametrize("make_pool", [root_in_a_user_namespace, restricted_user, injected])
def test_g12_a_copy_of_a_copy_has_every_kind_of_change(client, namespace, make_pool):
    places = make_pool(namespace)
    pools.wait_until_full(namespace)
    sandbox = claim(client, namespace)
    output(sandbox, CHANGE.format(**places))
    expected = output(sandbox, SHOW.format(**places))

    for _ in range(2):
        snapshot = sandbox.take_snapshot()
        assert snapshot.size_bytes < 50 * 2**20  # The image is not in it.
        assert output(sandbox, SHOW.format(**places)) == expected
        sandbox.release()
        pools.wait_until_full(namespace)
        sandbox = claim(client, namespace, snapshot=snapshot.id)
        assert output(sandbox, SHOW.format(**places)) == expected
