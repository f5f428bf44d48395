"""How often a claimer asks the API server for a template's builds."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

from sandfleet.claimer.state.templates import Templates


async def test_claims_share_lists_of_builds_and_those_from_a_pool_need_none():
    async def relist(*_):
        lists.append(len(asked))
        await asyncio.sleep(0)

    async def find(name):
        asked.append(name)
        return (await templates.find("alice", "default", name)).pool

    asked, lists, builds = [], [], defaultdict(list)
    stale_cache = Mock(index=lambda _: builds, loaded=lambda _: True, fresh=lambda _: False, relist=relist)
    pools = Mock(visible=lambda key, _: key.name == "base")
    templates = Templates(Mock(), Mock(), stale_cache, pools, Mock())
    builds["default", "alice", "app"] = [
        SimpleNamespace(id="1", phase="Ready", is_ready=True, tags={"default": 1}, pool="tpl-app")
    ]

    assert await asyncio.gather(*map(find, ["app"] * 50)) == ["tpl-app"] * 50
    assert lists == [1, 50]  # The first began too early for the others.
    assert (await find("base"), len(lists)) == ("base", 2)
