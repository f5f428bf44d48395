"""What the hub runs in a member, and would end by forgetting that member."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from sandfleet.kube import Json, Kube, NotServed, Unavailable
from sandfleet.kube.resource import FINAL_PHASES, PODS
from sandfleet.resources.fleet.members import PODS_FINALIZER, SANDBOXES_FINALIZER
from sandfleet.resources.fleet.offloading import DESTINATION_LABEL
from sandfleet.resources.names import CLAIM_LABEL, SANDBOXES

UNFINISHED = ",".join(f"status.phase!={phase}" for phase in sorted(FINAL_PHASES))
COUNT_SECONDS = 20
_NOUNS = {
    SANDBOXES_FINALIZER: ("claimed sandbox", "claimed sandboxes"),
    PODS_FINALIZER: ("offloaded pod", "offloaded pods"),
}


async def count_workloads(kube: Kube, member: str, finalizers: Collection[str]) -> dict[str, int]:
    """Counts what holds each finalizer, through the member's `kube`, omitting zeros. Raises `KubeError`."""
    counts = dict.fromkeys(_NOUNS, 0)
    try:
        async with asyncio.timeout(COUNT_SECONDS):
            if SANDBOXES_FINALIZER in finalizers:
                with suppress(NotServed):
                    async for sandbox in kube.items(SANDBOXES, labels=CLAIM_LABEL):
                        counts[SANDBOXES_FINALIZER] += _is_live(sandbox)
            if PODS_FINALIZER in finalizers:
                async for page in kube.pages(PODS, labels=f"{DESTINATION_LABEL}={member}", fields=UNFINISHED):
                    counts[PODS_FINALIZER] += len(page["items"])
    except TimeoutError:
        raise Unavailable(f"no answer within {COUNT_SECONDS} s") from None
    return {finalizer: count for finalizer, count in counts.items() if count}


def in_words(counts: dict[str, int]) -> str:
    return " and ".join(f"{count} {_NOUNS[finalizer][count != 1]}" for finalizer, count in counts.items())


def _is_live(sandbox: Json) -> bool:
    has_ended = sandbox.get("status", {}).get("phase") in FINAL_PHASES
    return not has_ended and "deletionTimestamp" not in sandbox["metadata"]
