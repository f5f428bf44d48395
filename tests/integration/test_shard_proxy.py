"""The proxy between a plain HTTP client and the real API server. Most tests choose its spec themselves."""

import asyncio
import json
import socket
from types import SimpleNamespace

import pytest

from sandfleet.client.observe import service_statuses
from sandfleet.kube import Resource
from sandfleet.kube.resource import CONFIG_MAPS, EVENTS, LEASES, NAMESPACES
from sandfleet.messages.shards import Limit, RelatedResources, ShardSpec
from sandfleet.resources.names import SANDBOX_TEMPLATES, SHARDING_CONFIGS
from sandfleet.resources.sharding.slices import BUCKETS, NAMESPACE_LABEL, bucket_of
from sandfleet.shard_proxy.locks import LEADER_ANNOTATION, PROTOBUF
from tests.support.protobuf import lock_in_protobuf
from tests.support.shard_proxies import LOCK, LocalProxy
from tests.support.waiting import eventually, eventually_equal, until_nats_has_read
from tests.support.world import name_of, pod_template

ENDPOINTS = Resource("", "v1", "endpoints")
TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
METADATA = f"{PROTOBUF};as=PartialObjectMetadata{{}};g=meta.k8s.io;v=v1"
COPY = f"{LOCK}---config"


def spec_for(namespace, hash_="first"):
    config_maps = RelatedResources(api_groups=[""], resources=["configmaps"])
    limits = [
        Limit(selector=f"{NAMESPACE_LABEL}={namespace}"),
        Limit(resources=[config_maps], selector="tier=a"),
    ]
    return ShardSpec(shard="config", hash=hash_, limits=limits, lock=LOCK)


@pytest.fixture
async def proxy(world, tmp_path):
    async with LocalProxy(world, tmp_path) as handle:
        await handle.stand_in_for_the_sharder()
        yield handle


@pytest.fixture
async def shard(world, proxy):
    """A running proxy that sees ConfigMaps of tier a, in the later of two namespaces."""
    await proxy.start("--max-open=4")
    theirs, mine = sorted([world.namespace, await world.new_namespace()])
    await proxy.send(spec_for(mine))

    async def create(namespace, name, tier="a", **labels):
        labels |= {"tier": tier, "test": world.owner}
        await world.apply(CONFIG_MAPS, "ConfigMap", name, namespace, {"labels": labels})

    for namespace in (theirs, mine):
        await create(namespace, "a1", colour="red")
        await create(namespace, "a2")
        await create(namespace, "b", tier="b", colour="red")
    return SimpleNamespace(mine=mine, theirs=theirs, create=create, labels=f"test={world.owner}")


def keys(objects):
    return [(obj["metadata"].get("namespace"), name_of(obj)) for obj in objects]


async def test_every_form_of_list_shows_the_slice_alone(world, proxy, shard):
    path, slice_ = CONFIG_MAPS.path(), [(shard.mine, "a1"), (shard.mine, "a2")]
    for accept in ("application/json", f"{PROTOBUF}, */*", METADATA.format("List")):
        assert keys((await proxy.get(path, accept, pretty="true"))["items"]) == slice_
    assert (await proxy.get(path, METADATA.format("List")))["kind"] == "PartialObjectMetadataList"
    for include in ("None", "Metadata", "Object"):
        table = await proxy.get(path, TABLE, includeObject=include)
        assert [row["cells"][0] for row in table["rows"]] == ["a1", "a2"]
    assert keys((await proxy.get(CONFIG_MAPS.path(shard.mine)))["items"]) == slice_
    assert (await proxy.get(CONFIG_MAPS.path(shard.theirs)))["items"] == []
    assert keys((await proxy.get(path, labelSelector="colour=red"))["items"]) == slice_[:1]
    assert (await proxy.get(path, labelSelector="tier=b"))["items"] == []
    assert keys((await proxy.get(NAMESPACES.path()))["items"]) == [(None, shard.mine)]
    assert (await proxy.call("GET", path, params={"labelSelector": "a in ("}))[0] == 400

    pages = [await proxy.get(path, limit=1, labelSelector=shard.labels)]
    while token := pages[-1]["metadata"].get("continue"):
        pages.append(await proxy.get(path, limit=1, labelSelector=shard.labels, **{"continue": token}))
    assert [keys(page["items"]) for page in pages][:4] == [[], [], slice_[:1], slice_[1:]]

    for namespace in (shard.theirs, shard.mine):
        await world.apply(
            SANDBOX_TEMPLATES, "SandboxTemplate", "t", namespace, spec={"template": pod_template()}
        )
    assert keys((await proxy.get(SANDBOX_TEMPLATES.path()))["items"]) == [(shard.mine, "t")]

    shown = await world.run("kubectl", f"--kubeconfig={proxy.kubeconfig}", "get", "configmaps", "-A")
    assert [tuple(line.split()[:2]) for line in shown.splitlines()[1:]] == slice_
    assert name_of(await proxy.get(CONFIG_MAPS.path(shard.theirs, "b"))) == "b"


@pytest.mark.system
async def test_every_form_of_watch_shows_the_slice_alone(world, proxy, shard):
    path = CONFIG_MAPS.path()
    version = (await proxy.get(path))["metadata"]["resourceVersion"]
    await shard.create(shard.theirs, "foreign")
    await shard.create(shard.mine, "other-tier", tier="b")
    await shard.create(shard.mine, "own")
    since = {"resourceVersion": version, "watch": "true"}

    for target, accept in (
        (path, PROTOBUF),
        (path, METADATA.format("")),
        ("/api/v1/watch/configmaps", "*/*"),
    ):
        async with proxy.watching(target, accept, **since) as next_event:
            assert name_of((await next_event())["object"]) == "own"
    async with proxy.watching(path, TABLE, **since) as next_event:
        table = (await next_event())["object"]
        assert (table["columnDefinitions"][0]["name"], table["rows"][0]["cells"][0]) == ("Name", "own")
    async with world.http.ws_connect(proxy.url + path, params=since) as websocket:
        assert name_of((await websocket.receive_json())["object"]) == "own"
    # One in its own namespace needs no judging, so it is carried as bytes.
    own = proxy.url + CONFIG_MAPS.path(shard.mine)
    async with world.http.ws_connect(own, params=since, origin=proxy.url) as websocket:
        assert name_of((await websocket.receive_json())["object"]) == "own"

    foreign = f"{proxy.url}/api/v1/watch/namespaces/{shard.theirs}/configmaps"
    async with world.http.get(foreign, params=since | {"timeoutSeconds": "1"}) as response:
        assert (response.status, await response.read()) == (200, b"")
    await eventually(lambda: has_metric(proxy, "sandfleet_shard_proxy_open_requests 0.0"))


@pytest.mark.system
async def test_a_streaming_list_ends_with_its_bookmark(world, proxy, shard):
    """Of Events, since the server streams no cached resource from an etcd as old as the stack's."""
    for namespace in (shard.theirs, shard.mine):
        await world.apply(EVENTS, "Event", "event", namespace, involvedObject={"namespace": namespace})
    query = {
        "sendInitialEvents": "true",
        "resourceVersionMatch": "NotOlderThan",
        "allowWatchBookmarks": "true",
    }
    async with proxy.watching(EVENTS.path(), watch="true", **query) as next_event:
        added, end = await next_event(), await next_event()
    assert keys([added["object"]]) == [(shard.mine, "event")]
    assert end["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}


async def has_metric(proxy, line):
    return line in (await proxy.health("/metrics"))[1].splitlines()


@pytest.mark.system
async def test_deleting_a_collection_takes_no_more_than_its_list_shows(world, proxy, shard):
    async def left(namespace):
        return [name_of(obj) for obj in await world.objects(CONFIG_MAPS, shard.labels, namespace)]

    red = {"labelSelector": "colour=red"}
    assert (await proxy.call("DELETE", CONFIG_MAPS.path(shard.mine), params=red))[0] == 200
    status, refusal = await proxy.call("DELETE", CONFIG_MAPS.path(shard.theirs), params=red)
    assert (status, shard.theirs in refusal["message"]) == (403, True)
    assert (await left(shard.mine), await left(shard.theirs)) == (["a2", "b"], ["a1", "a2", "b"])


@pytest.mark.system
async def test_the_shard_has_its_own_lock_however_it_is_written(world, proxy, shard):
    async def write(method, resource, name, body, content_type, holder):
        data = body if isinstance(body, bytes) else json.dumps(body)
        path = f"{resource.path(world.namespace, name)}?fieldManager=test"
        headers = {"Content-Type": content_type, "Accept": "application/json"}
        status, written = await proxy.call(method, path, data=data, headers=headers)
        assert (status < 300, name_of(written)) == (True, COPY), written
        assert holder in json.dumps(await world.kube.get(resource, world.namespace, COPY))
        await eventually_equal(lambda: proxy.reports[-1].identity, holder)
        return written

    for resource, kind in ((LEASES, "Lease"), (CONFIG_MAPS, "ConfigMap"), (ENDPOINTS, "Endpoints")):
        await write(
            "POST", resource, "", lock_in_protobuf(kind, LOCK, f"new-{kind}"), PROTOBUF, f"new-{kind}"
        )
        for name in (LOCK, COPY):
            holder = f"{kind}-through-{name}"
            lock = await proxy.get(resource.path(world.namespace, name))
            lock["metadata"]["name"] = name
            if kind == "Lease":
                lock["spec"]["holderIdentity"] = holder
            else:
                lock["metadata"]["annotations"][LEADER_ANNOTATION] = json.dumps({"holderIdentity": holder})
            await write("PUT", resource, name, lock, "application/json", holder)
        assert await world.kube.get(resource, world.namespace, LOCK) is None

    merge = {"spec": {"holderIdentity": "merged"}}
    await write("PATCH", LEASES, LOCK, merge, "application/merge-patch+json", "merged")
    steps = [
        {"op": "test", "path": "/metadata/name", "value": LOCK},
        {"op": "replace", "path": "/spec/holderIdentity", "value": "patched"},
    ]
    await write("PATCH", LEASES, LOCK, steps, "application/json-patch+json", "patched")
    assert (await proxy.call("DELETE", LEASES.path(world.namespace, LOCK)))[0] == 200
    applied = f"apiVersion: {LEASES.api_version}\nkind: Lease\nmetadata:\n  name: {LOCK}\n"
    applied += "spec:\n  holderIdentity: applied\n  renewTime: 2026-01-02T03:04:05.000000Z\n"
    await write("PATCH", LEASES, LOCK, applied.encode(), "application/apply-patch+yaml", "applied")

    elsewhere = shard.mine if shard.theirs == world.namespace else shard.theirs
    for namespace, name in ((elsewhere, LOCK), (world.namespace, f"{LOCK}-2")):
        _, created = await proxy.call("POST", LEASES.path(namespace), json={"metadata": {"name": name}})
        assert name_of(created) == name


@pytest.mark.system
async def test_requests_past_a_limit_are_refused_but_the_lock_is_still_served(world, proxy, shard):
    status, refusal = await proxy.call("GET", "/version", headers={"Host": "example.invalid"})
    assert (status, "Host" in refusal["message"]) == (403, True)
    huge = json.dumps({"metadata": {"name": LOCK}, "data": {"x": "x" * (3 << 20)}})
    assert (await proxy.call("POST", CONFIG_MAPS.path(world.namespace), data=huge))[0] == 413
    assert (await proxy.call("GET", "/version", headers={"Authorization": "Bearer not-ours"}))[0] == 200

    version = (await proxy.get(CONFIG_MAPS.path()))["metadata"]["resourceVersion"]
    since = {"watch": "1", "resourceVersion": version}
    watches = [await world.http.get(proxy.url + CONFIG_MAPS.path(), params=since) for _ in range(4)]
    assert [watch.status for watch in watches] == [200] * 4
    assert (await proxy.call("GET", "/version"))[0] == 429
    assert (await proxy.call("POST", LEASES.path(world.namespace), json={"metadata": {"name": LOCK}}))[
        0
    ] == 201
    for watch in watches:
        watch.close()
    await eventually(lambda: has_metric(proxy, "sandfleet_shard_proxy_open_requests 0.0"))
    assert (await proxy.call("GET", "/version"))[0] == 200


@pytest.mark.system
async def test_it_serves_nothing_before_its_first_spec_and_then_keeps_that_spec(world, proxy):
    async def namespaces():
        return [name_of(obj) for obj in (await proxy.get(NAMESPACES.path()))["items"]]

    async def readiness():
        return await proxy.health("/readyz")

    await proxy.start()
    await eventually_equal(readiness, (503, "waiting for its first spec: the test has given none\n"))
    assert (await proxy.call("GET", NAMESPACES.path()))[0] == 503
    assert "shard-proxy" not in [status.service for status in await service_statuses(world.bus)]

    first = await proxy.send(spec_for(world.namespace))
    assert (first.member, first.config, first.ordinal, first.service) == ("config-0", "config", 0, None)
    refused = await proxy.send(spec_for("default", "second"))
    assert (refused.current, bool(refused.unload_reason)) == (spec_for(world.namespace), True)
    assert await namespaces() == [world.namespace]

    await proxy.stop(kill=True)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        await proxy.start(f"--nats-url=nats://127.0.0.1:{not_listening.getsockname()[1]}")
        await eventually_equal(readiness, (200, "ok\n"))
        assert await namespaces() == [world.namespace]
        await proxy.stop()

    proxy.reports.clear()
    await proxy.start()
    await eventually(lambda: proxy.reports)
    await proxy.stop()
    await until_nats_has_read(world.nats)
    assert all(report == refused for report in proxy.reports)
    assert refused.incarnation == first.incarnation


@pytest.mark.system
async def test_an_upgrade_is_carried_both_ways_and_a_refused_one_opens_no_way_round(world, proxy, tmp_path):
    """The local stack has no kubelet to exec in, so a server that echoes stands for the far end."""
    heads = []

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if b"/exec" in heads[-1]:
            writer.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: SPDY/3.1\r\n\r\n")
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        else:
            writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\n{}")
            heads.append(await reader.read())
        writer.close()

    async def upgrade(subresource):
        reader, writer = await asyncio.open_connection(*proxy.url.removeprefix("http://").split(":"))
        line = f"POST /api/v1/namespaces/a/pods/b/{subresource}?stdin=true HTTP/1.1\r\nHost: localhost\r\n"
        writer.write(f"{line}Content-Length: 0\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n".encode())
        return (await reader.readuntil(b"\r\n\r\n")).split()[1], reader, writer

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        cluster = {"server": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"}
        kubeconfig = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"token": "the-pods"}}],
        }
        (tmp_path / "echo").write_text(json.dumps(kubeconfig))
        await proxy.start(f"--kubeconfig={tmp_path / 'echo'}")
        await proxy.send(spec_for(world.namespace))

        status, reader, writer = await upgrade("exec")
        data = bytes(range(256)) * 8192
        writer.write(data)
        assert (status, await reader.readexactly(len(data))) == (b"101", data)
        assert b"/exec?stdin=true " in heads[0]
        assert b"Authorization: Bearer the-pods\r\n" in heads[0]
        writer.close()

        status, reader, writer = await upgrade("attach")
        writer.write(b"GET /api/v1/pods HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert (status, await reader.read()) == (b"403", b"{}")
        await eventually_equal(lambda: heads[2:], [b""])
        writer.close()
    status, refusal = await proxy.call("GET", "/version")
    assert (status, cluster["server"] in refusal["message"]) == (502, True)


async def test_the_sharder_places_a_proxy_that_has_no_pod_by_its_ordinal(world, tmp_path):
    root = {"auto": {"shardingSize": 2, "everyShardReplicas": 1}}
    spec = {"controller": {"leaderElectionName": LOCK}, "root": root}
    await world.apply(SHARDING_CONFIGS, "ShardingConfig", "config", spec=spec)
    try:
        async with LocalProxy(world, tmp_path) as proxy:
            await proxy.start()
            await eventually_equal(lambda: proxy.health("/readyz"), (200, "ok\n"))
            seen = {name_of(obj) for obj in (await proxy.get(NAMESPACES.path()))["items"]}
            _, lock = await proxy.call(
                "POST", LEASES.path(world.namespace), json={"metadata": {"name": LOCK}}
            )
    finally:
        await world.delete(SHARDING_CONFIGS, "config")
    everything = {name_of(obj) async for obj in world.kube.items(NAMESPACES)}
    assert set() != seen == {name for name in everything if bucket_of(name) < BUCKETS // 2} != everything
    assert name_of(lock) == f"{LOCK}---config-1-normal"
