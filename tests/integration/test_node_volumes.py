"""PersistentVolumeClaims on both stand-in nodes, and what the process node mounts."""

import subprocess

import pytest

from sandfleet.devstack.node.child import Child
from sandfleet.devstack.node.provisioner import VOLUME_CLAIMS, VOLUMES
from sandfleet.devstack.node.volumes import Mount, make_source, mount_path
from sandfleet.devstack.node.workspace import Host, Workspace
from sandfleet.devstack.programs import BUBBLEWRAP, find_programs
from sandfleet.kube.resource import PODS
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import SERVING, is_ready, pod_template

WAIT_SECONDS = 60
VOLUMES_OF_POD = [
    {"name": "kept", "persistentVolumeClaim": {"claimName": "kept"}},
    {"name": "scratch", "emptyDir": {}},
    {"name": "ignored", "hostPath": {"path": "/absent"}},
]
MOUNTS = [{"name": name, "mountPath": f"/mnt/{name}"} for name in ("kept", "scratch", "ignored")]


async def create_claim(world, name="kept", **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, **spec}
    await world.apply(VOLUME_CLAIMS, "PersistentVolumeClaim", name, spec=spec)


async def run_pod(world, template, mounts=MOUNTS, until=is_ready, **spec):
    containers = [template["spec"]["containers"][0] | {"volumeMounts": mounts}]
    await world.apply(PODS, "Pod", "pod", spec={"containers": containers, "volumes": VOLUMES_OF_POD, **spec})

    async def reached():
        pod = await world.kube.get(PODS, world.namespace, "pod")
        assert until(pod), pod["status"]
        return pod

    return await eventually(reached, WAIT_SECONDS)


async def delete(world, resource, name):
    await world.delete(resource, name)
    await world.wait_until_gone(resource, name)


async def bound_volume(world):
    claim = await world.kube.get(VOLUME_CLAIMS, world.namespace, "kept")
    assert claim["status"]["phase"] == "Bound"
    return await world.kube.get(VOLUMES, "", claim["spec"]["volumeName"])


async def wait_until_reclaimed(world, volume):
    await eventually_equal(
        lambda: world.kube.get(VOLUMES, "", volume["metadata"]["name"]), None, WAIT_SECONDS
    )


async def file_request(world, method, pod, path, body=None):
    url = f"http://{pod['status']['podIP']}:8000/files/{path}"
    async with world.http.request(method, url, data=body) as response:
        return response.status, await response.read()


async def test_the_simulated_node_binds_a_claim_and_removes_its_volume_after_it(world):
    await create_claim(world, "block", volumeMode="Block")
    await create_claim(world)
    await run_pod(world, pod_template())
    volume = await bound_volume(world)
    assert (await world.kube.get(VOLUME_CLAIMS, world.namespace, "block"))["status"]["phase"] == "Pending"

    await delete(world, PODS, "pod")
    await delete(world, VOLUME_CLAIMS, "kept")
    await wait_until_reclaimed(world, volume)


@pytest.mark.system
async def test_only_a_claims_data_outlives_the_pod_and_the_node_and_it_goes_with_the_claim(live_world):
    world, paths = live_world, ("mnt/kept/note", "mnt/scratch/note", "note")
    await create_claim(world)
    first = await run_pod(world, SERVING)
    for path in paths:
        assert await file_request(world, "PUT", first, path, b"hello") == (204, b"")
        assert await file_request(world, "GET", first, path) == (200, b"hello")
    volume = await bound_volume(world)
    data = world.stack.directory / "clusters/hub/volumes" / volume["metadata"]["name"]

    await delete(world, PODS, "pod")
    await world.restart("hub-node")
    second = await run_pod(world, SERVING)
    found = [await file_request(world, "GET", second, path) for path in paths]
    assert found == [(200, b"hello"), (404, b""), (404, b"")]
    assert (data / "note").read_text() == "hello"

    await delete(world, PODS, "pod")
    await world.stop("hub-node")
    await delete(world, VOLUME_CLAIMS, "kept")
    await world.start("hub-node")
    await wait_until_reclaimed(world, volume)
    assert not data.exists()


@pytest.fixture
def namespaces_allowed(tmp_path):
    """Asks bubblewrap itself: the node also gives it up when the fault is in the node's own arguments."""
    bwrap = find_programs([BUBBLEWRAP], tmp_path / "fetch.log", print)["bwrap"]
    namespaces = ["--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    command = [bwrap, *namespaces, "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "true"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT_SECONDS)
    if done.returncode:
        pytest.skip(f"this machine does not let bubblewrap make its namespaces: {done.stderr.strip()}")


async def test_bubblewrap_mounts_volumes_at_their_paths(namespaces_allowed, live_world):
    assert "bubblewrap does not work" not in live_world.stack.log_path("hub-node").read_text()
    mounts = [
        {"name": "kept", "mountPath": "/var/lib/absent-here/data"},
        {"name": "kept", "mountPath": "/view", "subPath": "part", "readOnly": True},
        {"name": "scratch", "mountPath": "/view/inner", "subPath": "inner"},
        {"name": "scratch", "mountPath": "/tmp", "subPathExpr": "$(POD_IP)"},
        {"name": "own", "mountPath": "/var/run/own"},
    ]
    script = f"""
        test "$PWD" = /var/lib/absent-here/data
        echo a > part/a; test -e /view/a; test -e ~/view/a
        touch /view/b && exit 1
        touch ~/view/b && exit 1
        touch /view/inner/c; test -e ~/view/inner/c; test ! -e part/inner/c
        touch /tmp/d; test -e ~/tmp/d
        touch /var/run/own/e; test -e ~/var/run/own/e
        python3 -c 'import aiohttp'
        test ! -e '{live_world.stack.kubeconfig}'
    """
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    await create_claim(live_world)
    pod = await run_pod(
        live_world,
        pod_template(command=["sh", "-exc", script], workingDir=mounts[0]["mountPath"]),
        mounts,
        until=lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"),
        restartPolicy="Never",
        volumes=[*VOLUMES_OF_POD, {"name": "own", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}],
    )
    log = live_world.stack.directory / "logs/pods/hub" / f"{live_world.namespace}_pod_main.log"
    assert pod["status"]["phase"] == "Succeeded", log.read_text()


async def test_a_mount_path_that_climbs_keeps_the_container_from_starting(live_world):
    def is_refused(pod):
        waiting = pod["status"].get("containerStatuses", [{"state": {}}])[0]["state"].get("waiting", {})
        return waiting.get("reason") == "CreateContainerConfigError" and "mountPath" in waiting["message"]

    mounts = [{"name": "scratch", "mountPath": "/../up"}]
    await run_pod(live_world, pod_template(), mounts, until=is_refused, volumes=VOLUMES_OF_POD[1:])


async def test_without_bubblewrap_volumes_are_linked_into_the_home(tmp_path):
    host = Host(tmp_path, tmp_path / "homes", tmp_path / "logs", bwrap=str(tmp_path / "no-bwrap"))
    workspace = Workspace(host, {"metadata": {"uid": "1", "namespace": "default", "name": "plain"}})
    outer, inner = make_source(tmp_path, "outer"), make_source(tmp_path, "inner")
    mounts = [Mount(outer, mount_path("/mnt/data")), Mount(inner, mount_path("/mnt/data/cache"))]
    workspace.link(mounts)

    launch = workspace.prepare(["sh", "-c", "touch a ~/mnt/data/cache/b"], {}, "/mnt/data", mounts)
    assert await (await Child.start(launch, workspace.log_path("main"))).wait() == 0
    workspace.remove()
    assert (outer / "a").exists() and (inner / "b").exists()
