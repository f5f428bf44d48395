"""Removes what a save or a removal left in the store after its Checkpoint had gone."""

from collections.abc import Callable, Iterable

import structlog

from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.snapshot_keeper.contents import MANIFEST, group_of, hub_of
from sandfleet.snapshot_keeper.metrics import UNKNOWN
from sandfleet.snapshot_keeper.store import Store

SWEEP_SECONDS = 3600
# Far longer than a save may take, and than a store's clock may be wrong.
GARBAGE_AFTER_SECONDS = 86400

log = structlog.get_logger()


async def sweep(
    store: Store, hub_mark: str, checkpoints: Callable[[], Iterable[Checkpoint]], now: float
) -> None:
    """A complete snapshot always stays: a hub that was restored from a backup may only have forgotten it."""
    ours = {group for group in await store.groups() if hub_of(group) == hub_mark}
    unknown = 0
    for group in sorted(ours - {group_of(each) for each in checkpoints()}):
        if await store.get(group, MANIFEST) is not None:
            unknown += 1
            log.info("keeping a snapshot that no Checkpoint names", group=group)
        elif await store.written_at(group) < now - GARBAGE_AFTER_SECONDS:
            log.info("removing an incomplete snapshot", group=group)
            await store.delete_group(group)
    UNKNOWN.set(unknown)
