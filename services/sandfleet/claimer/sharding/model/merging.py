"""One reply from those of all shards. Shards may overlap, so the same item may be in several."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sandfleet.claimer.operations.queries import PAGE_BYTES, POOLS_PER_PAGE, pool_position
from sandfleet.messages.base import Model
from sandfleet.messages.replies import ListReply, PoolsReply, ReleaseReply

T = TypeVar("T", bound=Model)


def merge_lists(parts: Sequence[ListReply], limit: int) -> ListReply:
    pages = [(part.sandboxes, part.next_page_token) for part in parts]
    page, token = _merge_pages(pages, lambda sandbox: sandbox.id, limit)
    return ListReply(sandboxes=page, next_page_token=token)


def merge_pools(parts: Sequence[PoolsReply]) -> PoolsReply:
    pages = [(part.pools, part.next_page_token) for part in parts]
    page, token = _merge_pages(pages, lambda p: pool_position(p.cluster, p.namespace, p.name), POOLS_PER_PAGE)
    return PoolsReply(pools=page, next_page_token=token)


def merge_releases(parts: Sequence[ReleaseReply]) -> ReleaseReply:
    return ReleaseReply(
        released=sorted({each for part in parts for each in part.released}),
        cancelled=sorted({each for part in parts for each in part.cancelled}),
        more=any(part.more for part in parts),
    )


def _merge_pages(
    pages: Sequence[tuple[Iterable[T], str | None]], position_of: Callable[[T], str], limit: int
) -> tuple[list[T], str | None]:
    """The page ends where the first shard's does, since that shard's later items are not known."""
    end = min((token for _, token in pages if token is not None), default=None)
    by_position = {position_of(item): item for items, _ in reversed(pages) for item in items}
    positions = sorted(position for position in by_position if end is None or position <= end)
    page, size = list[T](), 0
    for position in positions:
        if len(page) == limit or size > PAGE_BYTES:
            return page, position_of(page[-1])
        page.append(by_position[position])
        size += len(page[-1].encode())
    return page, end
