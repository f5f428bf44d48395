"""Running things side by side where their errors will be caught.

Before Python 3.13, a TaskGroup that is cancelled while a child fails raises the child's error and loses
the cancellation, so a loop that retries on that error would outlive its leadership. These never lose one.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
"""The type of `Runtime.spawn`."""


async def race(*works: Coroutine[Any, Any, object]) -> None:
    """Until the first ends, whose error is raised. The others are cancelled."""
    await _run(works, asyncio.FIRST_COMPLETED)


async def for_each(items: Sequence[T], work: Callable[[T], Awaitable[object]], *, at_once: int) -> None:
    """Until all are done or one fails."""
    pending = iter(items)

    async def worker() -> None:
        for item in pending:
            await work(item)

    if items:
        await _run([worker() for _ in range(min(at_once, len(items)))], asyncio.FIRST_EXCEPTION)


async def one_ahead(items: AsyncIterator[T]) -> AsyncGenerator[T]:
    """Fetches the next item while the caller works on this one. None of them may be None."""
    following = asyncio.ensure_future(anext(items, None))
    try:
        while (item := await following) is not None:
            following = asyncio.ensure_future(anext(items, None))
            yield item
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    """Whether the event was set in time."""
    try:
        async with asyncio.timeout(seconds):
            return await event.wait()
    except TimeoutError:
        return False


async def _run(works: Sequence[Coroutine[Any, Any, object]], until: str) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
