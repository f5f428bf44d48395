"""search while things around it change or fail."""

import shutil
from dataclasses import replace

import aiohttp
import pytest

from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.state import State
from sandfleet.inventory.store import Inventory
from tests.support.inventories import CONFIG_MAP, POD, closing, fill, register, thing, wipe
from tests.support.searching import FLEET, Searcher
from tests.support.waiting import eventually, eventually_equal

PODS = f"{FLEET}/api/v1/pods"


async def test_discovery_shows_a_resource_come_and_go_at_once(world, database_url):
    async with closing(Inventory(database_url)) as inventory:
        await inventory.migrate()
        await fill(inventory, "one", CONFIG_MAP, [])
        await world.start("search-3", database_url=database_url)
        search = Searcher(world, "search-3")

        async def discovered():
            return {each["name"] for each in (await search.ask(f"{FLEET}/api/v1")).body["resources"]}

        for _ in range(3):
            await fill(inventory, "one", POD, [])
            assert await discovered() == {"configmaps", "pods"}
            await inventory.remove_source("one", POD.resource)
            assert await discovered() == {"configmaps"}


async def test_search_warns_of_doubtful_data_and_outlasts_its_database(world, database_url):
    async with closing(Inventory(database_url)) as inventory:
        await inventory.migrate()
        await world.start("search-3", database_url=database_url)
        search = Searcher(world, "search-3")
        assert await search.status(PODS) == 404
        for cluster in ("cut-off", "failing", "forgotten", "good"):
            await fill(inventory, cluster, POD, [thing(cluster)])
        await register(inventory, "cut-off", 'no "answer"\r\nX-Injected: é' + "." * 5000)
        await register(inventory, "forgotten", age=61)
        await inventory.set_problem("failing", POD.resource, "forbidden")
        await register(inventory, "loading")
        await inventory.open_source("loading", POD)

        async def once_the_catalog_is_read_again():
            answer = await search.ask(PODS)
            assert len(answer.warnings) == 4
            return answer

        answer = await eventually(once_the_catalog_is_read_again)
        assert len(answer.keys) == 4
        cut_off, forgotten, failing, loading = answer.warnings
        assert r"cut-off may be out of date: no \"answer\" X-Injected: ?." in cut_off and len(cut_off) < 400
        assert "forgotten may be out of date: cluster-synchro last checked" in forgotten
        assert "failing: pods may be out of date: forbidden" in failing
        assert "loading: pods are not all stored yet" in loading
        assert (await search.ask(f"{FLEET}/clusters/failing/api/v1/pods")).warnings == [failing]
        assert (await search.ask(PODS, clusters="good")).warnings == []
        assert "Warning: cluster cut-off may" in await search.kubectl("get", "pod", "nothing", expect=1)

        newer = replace(POD, resource=replace(POD.resource, version="v2"))
        await fill(inventory, "ahead", newer, [thing("ahead")])

        async def warns_of_the_version():
            return "cluster ahead is left out: it syncs pods only in v2" in str(
                (await search.ask(PODS)).warnings
            )

        await eventually(warns_of_the_version)

        large = [thing(f"{i:02}", data={"text": "." * (1 << 20)}) for i in range(17)]
        await fill(inventory, "good", CONFIG_MAP, large)
        path = f"{FLEET}/clusters/good/api/v1/configmaps"
        first = await search.ask(path, onlyMetadata="true")
        rest = await search.ask(path, **{"continue": first.body["metadata"]["continue"]})
        assert (len(first.keys), len(rest.keys)) == (15, 2) and "does not fit" in first.warnings[0]

        wipe(database_url)
        await eventually_equal(lambda: world.is_ready("search-3"), False)
        refused = await search.ask(PODS)
        assert refused.status == 503 and "no tables yet" in refused.body["message"]
        await inventory.migrate()
        await fill(inventory, "good", POD, [thing("again")])
        await eventually(lambda: world.is_ready("search-3"))
        assert (await search.ask(PODS)).keys == ["good/again"]


async def test_search_takes_a_new_certificate_and_serves_without_nats(world, tmp_path):
    env = world.stack.service_env("search")
    certificate = shutil.copy(env["SANDFLEET_TLS_CERT_FILE"], tmp_path)
    key = shutil.copy(env["SANDFLEET_TLS_KEY_FILE"], tmp_path)
    await world.start("search-3", tls_cert_file=certificate, tls_key_file=key)
    search, log = Searcher(world, "search-3"), world.stack.log_path("search-3")
    other = Cluster(world.stack.directory, State.load(world.stack.directory), "hub")

    shutil.copy(other.certificate, certificate)
    await eventually(lambda: "keeping the old certificate" in log.read_text())
    assert await search.status(f"{FLEET}/apis") == 200
    shutil.copy(other.key, key)
    await eventually(lambda: "loaded a new certificate" in log.read_text())
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await Searcher(world, "search-3").status(f"{FLEET}/apis")
    search.trust(certificate)

    await world.stop("nats")
    await eventually(lambda: not world.bus.connected)
    assert await search.status(f"{FLEET}/apis") == 200
    assert await world.is_ready("search-3")
