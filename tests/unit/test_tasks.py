import asyncio

import pytest

from sandfleet.runtime.tasks import for_each, one_ahead, race


async def test_a_cancellation_is_not_lost_to_a_failure_in_the_same_instant():
    async def fail_as_the_parent_is_cancelled():
        parent.cancel()
        raise ValueError

    parent = asyncio.create_task(race(fail_as_the_parent_is_cancelled(), asyncio.Event().wait()))
    await asyncio.wait([parent])
    assert parent.cancelled()


async def test_for_each_is_bounded_and_stops_at_the_first_error():
    running, most, started = set(), 0, []

    async def work(item):
        nonlocal most
        started.append(item)
        running.add(item)
        most = max(most, len(running))
        await (asyncio.Event().wait() if item > 5 else asyncio.sleep(0))
        running.remove(item)
        if item == 5:
            raise ValueError

    with pytest.raises(ValueError):
        await for_each(range(100), work, at_once=3)
    assert (most, started) == (3, list(range(8)))


async def test_one_ahead_fetches_during_the_work_and_passes_an_error_on_in_its_place():
    fetched, seen = [], []

    async def pages():
        for number in range(3):
            fetched.append(number)
            yield number
        raise LookupError

    with pytest.raises(LookupError):
        async for number in one_ahead(pages()):
            await asyncio.sleep(0)
            seen.append((number, fetched[-1]))

    assert seen == [(0, 1), (1, 2), (2, 2)]
