"""A release takes `not_found` for success, so a sandbox that may exist must never get it."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from sandfleet.claimer.sharding.locator import Locator, WhoHas
from sandfleet.claimer.state.relist import Relister
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.messages.errors import SandfleetError


def finder_with(*, silent=(), unloaded=()):
    """Its cache lacks the sandbox `there`, which is in `east`. Every member is back once a list has begun."""
    silent = list(silent)

    async def relist(*_):
        silent.clear()

    clusters = SimpleNamespace(
        silent=silent.copy, reachable=lambda: [*{"hub", "east"} - {*silent}], unknown=lambda: list(unloaded)
    )
    index = SimpleNamespace(by_id=SimpleNamespace(count=lambda _: 0, first=lambda _: None))
    records = SimpleNamespace(cluster_of=lambda _, sandbox: asyncio.sleep(0, {"there": "east"}.get(sandbox)))
    endings = SimpleNamespace(find=lambda _: asyncio.sleep(0))
    relister = Relister(SimpleNamespace(relist=relist), clusters)
    return SandboxFinder(index, relister, clusters, records, endings, time.time)


async def test_g2_a_member_that_is_back_too_late_for_the_list_leaves_its_sandboxes_in_doubt():
    with pytest.raises(SandfleetError, match="unavailable: sandbox there is in east"):
        await finder_with(silent=["east"]).find("owner", "there")
    assert await finder_with(silent=["east"]).find("owner", "nowhere") is None
    assert await finder_with().find("owner", "there") is None


async def test_g2_a_shard_that_has_not_loaded_a_member_does_not_deny_having_a_sandbox():
    question = WhoHas(sandbox="there", owner="owner", is_thorough=True)
    with pytest.raises(SandfleetError, match="unavailable: sandbox there may be in east"):
        await Locator(None, None, finder_with(unloaded=["east"]), None).who_has(question)
    assert (await Locator(None, None, finder_with(), None).who_has(question)).namespace is None
