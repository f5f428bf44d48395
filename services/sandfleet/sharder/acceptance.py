"""Which configs take effect. One that is invalid or overlaps another keeps the shards that it had. Pure."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from sandfleet.resources.sharding.ledger import Shard
from sandfleet.sharder.configs import Config, Invalid, shards_of
from sandfleet.sharder.overlap import overlap

Accepted = dict[str, list[Shard]]


class Fault(NamedTuple):
    """Why a ShardingConfig is refused."""

    reason: str
    message: str


def accept(configs: Sequence[Config], before: Accepted) -> tuple[Accepted, dict[str, Fault]]:
    declared = [config for config in configs if not config.root_name and not config.deleting]
    accepted, faults = Accepted(), dict[str, Fault]()

    def refuse(name: str, fault: Fault) -> None:
        faults[name] = fault
        accepted.pop(name, None)
        if name in before:
            accepted[name] = before[name]

    children = {shard.spec.shard: root for root, shards in before.items() for shard in shards}
    for config in declared:
        try:
            accepted[config.name] = shards = shards_of(config)
            taken = {other.name for other in declared if children.get(other.name) != config.name} - {
                config.name
            }
            if clash := next((shard.spec.shard for shard in shards if shard.spec.shard in taken), None):
                raise Invalid(f"its child {clash} would have the name of another ShardingConfig")
        except Invalid as error:
            refuse(config.name, Fault("InvalidConfig", str(error)))
    # All are tried together, so that two configs can trade buckets. Of two that changed, the later yields.
    order = {config.name: config.version for config in declared}
    while True:
        clashes = [
            (order[name], name, other, what)
            for pair, what in _clashes(accepted)
            for name, other in (pair, pair[::-1])
            if accepted[name] != before.get(name)
        ]
        if not clashes:
            return accepted, faults
        _, name, other, what = max(clashes)
        refuse(name, Fault("Overlapping", f"it and {other} would both have {what}"))


def unrecorded_shards(configs: Sequence[Config], accepted: Accepted, faults: dict[str, Fault]) -> set[str]:
    """Those that a refused config may have given under a ledger that has since been lost."""
    unknown = faults.keys() - accepted.keys()
    known = {shard.spec.shard for shards in accepted.values() for shard in shards}
    return {config.name for config in configs if (config.root_name or config.name) in unknown} - known


def _clashes(accepted: Accepted) -> Iterator[tuple[tuple[str, str], str]]:
    for first, second in combinations(accepted, 2):
        pairs = ((one, other) for one in accepted[first] for other in accepted[second])
        if what := next(filter(None, (_clash(*pair) for pair in pairs)), None):
            yield (first, second), what


def _clash(one: Shard, other: Shard) -> str | None:
    if one.spec.shard == other.spec.shard:
        return f"the name {one.spec.shard}"
    if one.pods and one.pods == other.pods:
        return "the same pods"
    return overlap(one.spec, other.spec) if one.operator == other.operator else None
