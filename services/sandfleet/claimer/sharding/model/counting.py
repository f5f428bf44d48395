"""An owner's sandboxes, counted across shards."""

from collections.abc import Callable, Iterable, Sequence

from pydantic import Field

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.quota import QuotaEntry
from sandfleet.messages.replies import Reply, State


class Tally(Reply):
    """One shard's part of a count."""

    held: int = 0
    """Claims that hold a sandbox there."""
    settled: list[int] = Field(default_factory=list)
    """The positions of the admissions that `held` includes, or that can add no sandbox any more."""


def tally(
    sandboxes: Iterable[CachedSandbox],
    admissions: Sequence[QuotaEntry],
    is_decided: Callable[[QuotaEntry], bool],
    asking_claim: str,
    now: float,
) -> Tally:
    """`sandboxes` are the owner's, and no older than the answers of `is_decided`."""
    held = {sandbox.claim for sandbox in sandboxes if sandbox.state(now) is not State.ENDED}
    settled = [n for n, each in enumerate(admissions) if each.claim in held or is_decided(each)]
    return Tally(held=len(held - {asking_claim}), settled=settled)


def total(tallies: Sequence[Tally], admissions: Sequence[QuotaEntry], asking_claim: str) -> int:
    """The owner's other claims that hold a sandbox, or may yet get one."""
    settled = {position for each in tallies for position in each.settled}
    under_way = {each.claim for position, each in enumerate(admissions) if position not in settled}
    return sum(each.held for each in tallies) + len(under_way - {asking_claim})
