"""Watches of search, with real clients, while the test writes the inventory as cluster-synchro would."""

import asyncio
import contextlib
import os

import aiohttp
import kubernetes
import pytest

from sandfleet.inventory.rows import resource_key
from sandfleet.inventory.store import Inventory
from sandfleet.messages import subjects
from tests.support.backends import DATABASES, empty_database
from tests.support.inventories import POD, closing, fill, thing, wipe
from tests.support.searching import CLUSTER_ROLES, FLEET, Searcher, account_with, grant_rule, key_of
from tests.support.waiting import eventually, eventually_equal

REPLICA = "search-2"
PODS = f"{FLEET}/api/v1/pods"
SETTINGS = {
    "SANDFLEET_REVIEW_SECONDS": "0.5",
    "SANDFLEET_WATCH_STALL_SECONDS": "2",
    "SANDFLEET_MAX_WATCHES": "24",  # And so 12 for one user.
}
# What does not depend on the database runs on one.
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def pod(name, namespace="default", phase="Pending", **more):
    return thing(name, namespace, spec={"containers": [{"name": "main"}]}, status={"phase": phase}, **more)


@pytest.fixture(scope="module")
def url(request, simulated_stack, tmp_path_factory):
    async def migrate():
        async with closing(Inventory(url)) as inventory:
            await inventory.migrate()

    with contextlib.ExitStack() as cleanup:
        url = f"sqlite:///{tmp_path_factory.mktemp('watch')}/inventory.db"
        if request.param == "postgresql":
            url = cleanup.enter_context(empty_database(request.getfixturevalue("postgres_server")))
        asyncio.run(migrate())
        stack, _ = simulated_stack
        cleanup.callback(stack.stop, REPLICA)
        stack.start(REPLICA, SETTINGS | {"SANDFLEET_DATABASE_URL": url})
        yield url


@pytest.fixture
async def inventory(world, url):
    async def wake_watches(resource):
        await world.bus.publish(subjects.INVENTORY_CHANGED, resource_key(resource).encode())

    async with closing(Inventory(url, wake_watches)) as opened:
        for cluster in (await opened.catalog()).clusters:
            await opened.remove_cluster(cluster)
        yield opened


@pytest.fixture
def search(world, url):
    return Searcher(world, REPLICA)


async def wait_until_listed(search, keys, **options):
    async def listed():
        answer = await search.ask(PODS, **options)
        assert answer.keys == keys
        return answer

    await search.ask(f"{FLEET}/api")  # Discovery reads the catalog afresh.
    return await eventually(listed)


async def wait_for_watches(world, count):
    await eventually_equal(lambda: world.metric(REPLICA, "sandfleet_search_open_watches"), count)


@pytest.mark.parametrize("url", DATABASES, indirect=True)
async def test_a_watch_goes_on_from_a_list_through_filters_and_members_until_a_wipe(search, inventory, url):
    web = {"labels": {"app": "web"}}
    east = await fill(inventory, "east", POD, [pod("a", **web), pod("b"), pod("c")])
    await wait_until_listed(search, ["east/a", "east/b", "east/c"])
    first = await search.ask(PODS, limit=1)
    await east.write([pod("a", phase="Running", **web)], [], 2)
    assert (
        await search.ask(PODS, **{"continue": first.body["metadata"]["continue"]})
    ).version == first.version

    async with (
        search.watch(PODS, resourceVersion=first.version) as every,
        search.watch(PODS, labelSelector="app=web", sendInitialEvents="true") as labelled,
        search.watch(f"{FLEET}/clusters/east/api/v1/watch/namespaces/default/pods/c") as named,
    ):
        assert await every.next() == ["MODIFIED east/a"]
        assert every.last["metadata"]["annotations"]["sandfleet.io/cluster-resource-version"] == "1"
        assert await labelled.next(2) == ["ADDED east/a", "BOOKMARK"]
        assert labelled.last["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}
        assert await named.next() == ["ADDED east/c"]
        assert labelled.version == every.version == named.version

        await east.write([pod("a"), pod("b", **web)], [], 3)
        assert await labelled.next(2) == ["DELETED east/a", "ADDED east/b"]
        assert await every.next() == ["MODIFIED east/a"]
        midway = every.version
        await fill(inventory, "west", POD, [pod("c"), pod("w", **web)])
        await east.write([pod("a", metadata={"uid": "another"})], [], 4)
        joined = ["MODIFIED east/b", "ADDED west/c", "ADDED west/w", "DELETED east/a", "ADDED east/a"]
        assert await every.next(5) == joined
        async with search.watch(PODS, resourceVersion=midway) as resumed:
            assert await resumed.next(5) == joined

        await inventory.remove_cluster("west")
        assert await every.next() == ["DELETED west/c"]
        async with search.watch(PODS, resourceVersion=every.version) as without_the_twin:
            assert await without_the_twin.next() == ["ERROR 410"]
        assert await every.next(2) == ["MODIFIED east/c", "DELETED west/w"]
        await fill(inventory, "west", POD, [pod("w", **web)])
        assert await labelled.next(3) == ["ADDED west/w", "DELETED west/w", "ADDED west/w"]
        await east.write([], [("default", "c")], 5)
        assert await named.next() == ["DELETED east/c"]
        assert await every.next(2) == ["ADDED west/w", "DELETED east/c"]

        wipe(url)
        await inventory.migrate()
        await fill(inventory, "east", POD, [pod("anew")])
        assert await every.next(2) == ["ERROR 410", "END"]
    await wait_until_listed(search, ["east/anew"])
    for version in (midway, "1", "9" * 19):
        async with search.watch(PODS, resourceVersion=version) as late:
            assert await late.next(2) == ["ERROR 410", "END"]


@on_sqlite
async def test_kubectl_and_informers_follow_changes(search, inventory, world):
    east = await fill(inventory, "east", POD, [pod("a"), pod("b", "work")])
    await wait_until_listed(search, ["east/a", "east/b"])
    table = await world.spawn(*search.kubectl_command("get", "pods", "-A", "-w", "--chunk-size=1"))
    waiting = [
        await world.spawn(
            *search.kubectl_command(
                "wait", "pod/a", "--for=jsonpath={.status.phase}=Running", "--timeout=60s"
            ),
            env=world.command_env() | {"KUBE_FEATURE_WatchListClient": streams},
        )
        for streams in ("false", "true")
    ]
    await wait_for_watches(world, 3)
    await east.write([pod("a", phase="Running")], [], 2)

    for informer in waiting:
        assert await informer.communicate() == (b"pod/a condition met\n", b"")
    header, *rows = [(await asyncio.wait_for(table.stdout.readline(), 60)).decode().split() for _ in range(4)]
    assert header[:5] == ["NAMESPACE", "CLUSTER", "NAME", "READY", "STATUS"]
    assert [(row[1], row[2], row[4]) for row in rows] == [
        ("east", "a", "Pending"),
        ("east", "b", "Pending"),
        ("east", "a", "Running"),
    ]


@on_sqlite
async def test_the_python_client_resumes_on_another_replica_after_a_timeout(search, inventory, world, url):
    east = await fill(inventory, "east", POD, [pod("a")])
    await wait_until_listed(search, ["east/a"])
    watch = kubernetes.watch.Watch()

    def events_at(replica, **options):
        configuration = kubernetes.client.Configuration()
        kubernetes.config.load_kube_config(str(world.stack.kubeconfig), "search", configuration)
        configuration.refresh_api_key_hook = None  # It would put the host back.
        configuration.host = Searcher(world, replica).server + FLEET
        with kubernetes.client.ApiClient(configuration) as client:
            pods = kubernetes.client.CoreV1Api(client).list_pod_for_all_namespaces
            events = watch.stream(pods, timeout_seconds=1, allow_watch_bookmarks=True, **options)
            return [(e["type"], e["type"] == "BOOKMARK" or key_of(e["raw_object"])) for e in events]

    async def expect(replica, events, **options):
        """On a busy machine, a watch may time out before it has them all."""
        await eventually_equal(lambda: asyncio.to_thread(events_at, replica, **options), events)

    await asyncio.gather(
        expect(REPLICA, [("ADDED", "east/a"), ("BOOKMARK", True)], resource_version="0"),
        world.start("search-3", database_url=url),
    )
    await east.write([pod("b")], [("default", "a")], 2)
    missed = [("DELETED", "east/a"), ("ADDED", "east/b"), ("BOOKMARK", True)]
    await expect("search-3", missed, resource_version=watch.resource_version)

    other = Searcher(world, "search-3")
    async with other.watch(PODS, resourceVersion=watch.resource_version, allowWatchBookmarks="true") as last:
        await world.stop("search-3")
        assert await last.next(2) == ["BOOKMARK", "END"]


@on_sqlite
async def test_a_watcher_that_reads_nothing_is_dropped_and_holds_up_no_other(search, inventory, world):
    east = await fill(inventory, "east", POD, [])
    version = (await wait_until_listed(search, [])).version
    async with contextlib.AsyncExitStack() as stack:
        await wait_for_watches(world, 0)
        stalled = await stack.enter_async_context(search.watch(PODS, resourceVersion=version))
        quick = [
            await stack.enter_async_context(search.watch(PODS, resourceVersion=version, onlyMetadata="true"))
            for _ in range(11)
        ]
        assert await search.status(PODS, watch="true") == 429
        reads = await world.metric(REPLICA, "sandfleet_search_log_reads_total")
        # More than the sockets between them hold.
        await east.write([pod(f"{i:02}", data=os.urandom(1 << 18).hex()) for i in range(32)], [], 2)
        for each in quick:
            assert await each.next(32) == [f"ADDED east/{i:02}" for i in range(32)]
        assert await world.metric(REPLICA, "sandfleet_search_log_reads_total") - reads < 3 * 32
        await wait_for_watches(world, 11)
        assert await world.metric(REPLICA, "sandfleet_search_ended_watches_total", reason="slow") == 1
        with pytest.raises(aiohttp.ClientError):
            await stalled.response.read()


@on_sqlite
async def test_a_watch_shows_only_its_grant_and_ends_with_it(search, inventory, world):
    async def set_rules(*rules):
        await world.kube.patch(CLUSTER_ROLES, "", f"{world.namespace}-team", {"rules": rules})

    east = await fill(inventory, "east", POD, [pod("mine", "work"), pod("theirs")])
    team = await account_with(world, "team", grant_rule(["east", "north"], ["work"]))
    version = (await wait_until_listed(search, ["east/mine"], headers=team)).version
    async with search.watch(PODS, headers=team) as watch:
        assert await watch.next() == ["ADDED east/mine"]
        await east.write([pod("theirs", phase="Running")], [], 2)
        for cluster in ("west", "north"):
            await fill(inventory, cluster, POD, [pod("hidden"), pod(cluster, "work")])
        await fill(inventory, "west", POD, [pod("mine", "work")])
        await east.write([pod("last", "work")], [("work", "mine")], 3)
        assert await watch.next(3) == ["ADDED north/north", "DELETED east/mine", "ADDED east/last"]
        await set_rules(grant_rule(["east"]))
        assert await watch.next(2) == ["ERROR 410", "END"]
    async with search.watch(PODS, headers=team, resourceVersion=version) as of_the_old_grant:
        assert await of_the_old_grant.next() == ["ERROR 410"]
    async with search.watch(PODS, headers=team) as watch:
        assert await watch.next(2) == ["ADDED east/theirs", "ADDED east/last"]
        await set_rules()
        assert await watch.next(2) == ["ERROR 403", "END"]
