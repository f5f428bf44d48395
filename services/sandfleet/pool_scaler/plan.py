"""What to create and delete in a pool. Pure: one snapshot in, one decision out."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sandfleet.kube import Json
from sandfleet.messages.labels import quoted
from sandfleet.messages.replies import State
from sandfleet.resources.sandboxes.firewall import FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.network_holds import NETWORK_HOLDS
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.preparation import PREPARING
from sandfleet.resources.sandboxes.sandbox import POD_CREATE_FAILED, UNSCHEDULABLE, Sandbox
from sandfleet.resources.sandboxes.templates import InvalidSpec

DEFAULT_UPDATE_BUDGET = "20%"


@dataclass(frozen=True)
class Target:
    """The size, revision and budgets that a pool's spec asks for."""

    replicas: int
    revision: str
    max_starting: int
    max_unavailable_in_update: int

    @classmethod
    def of(cls, spec: Json, revision: str, floor: int = 0) -> "Target":
        replicas = max(spec["replicas"], floor)
        return cls(
            replicas,
            revision,
            _budget(spec, "scaleStrategy", "100%", replicas),
            _budget(spec, "updateStrategy", DEFAULT_UPDATE_BUDGET, replicas),
        )


def _budget(spec: Json, strategy: str, default: str, replicas: int) -> int:
    value = spec.get(strategy, {}).get("maxUnavailable", default)
    found = re.fullmatch(r"([0-9]{1,9})(%?)", str(value))
    if not found or int(found[1]) == 0:
        raise InvalidSpec(
            f"spec.{strategy}.maxUnavailable is {quoted(str(value))}; it must be above 0, like 5 or 20%"
        )
    return math.ceil(int(found[1]) * replicas / 100) if found[2] else int(found[1])


@dataclass(frozen=True)
class PoolSandboxes:
    """Two kinds are in no group. One that is being deleted is replaced at once, so the pool's Pods can
    briefly outnumber it. One that carries a lock is somebody's, so it is neither counted nor deleted."""

    available: list[Sandbox]
    starting: list[Sandbox]
    dead: list[Sandbox]
    next_change_at: float | None
    """When time alone moves a sandbox to another group."""

    @classmethod
    def group(
        cls,
        sandboxes: Iterable[Sandbox],
        now: float,
        start_seconds: float,
        admitted_at: Mapping[str, float],
        crashing_since: Mapping[str, float],
    ) -> "PoolSandboxes":
        """`admitted_at` says, by UID, when a sandbox's wait for capacity ended. That wait is not its fault.
        `crashing_since` says when it began to crash, since each restart resets its Ready condition's time."""
        available: list[Sandbox] = []
        starting: list[Sandbox] = []
        dead, changes = [], []
        for sandbox in sandboxes:
            if sandbox.deleting or sandbox.locked:
                continue
            state = sandbox.state(now)
            give_up_at = None
            # A preparation has limits of its own.
            if state is State.STARTING and not waits_for_capacity(sandbox) and sandbox.reason != PREPARING:
                unready_since = sandbox.ready_changed_at or sandbox.created_at
                unready_since = min(unready_since, crashing_since.get(sandbox.uid, unready_since))
                give_up_at = max(unready_since, admitted_at.get(sandbox.uid, 0)) + start_seconds
            if state in (State.ENDED, State.PAUSED) or (give_up_at is not None and give_up_at <= now):
                dead.append(sandbox)
                continue
            (available if state is State.RUNNING else starting).append(sandbox)
            if give_up_at is not None:
                changes.append(give_up_at)
            if sandbox.shutdown_at is not None:
                changes.append(sandbox.shutdown_at)
        return cls(available, starting, dead, min(changes, default=None))

    def __len__(self) -> int:
        return len(self.available) + len(self.starting)

    def old_stock(self, revision: str) -> list[Sandbox]:
        return [sandbox for sandbox in self.available if sandbox.revision != revision]

    def of_other_revisions(self, revision: str) -> list[Sandbox]:
        return [sandbox for sandbox in (*self.available, *self.starting) if sandbox.revision != revision]

    def starting_of(self, revision: str | None) -> list[Sandbox]:
        return [sandbox for sandbox in self.starting if sandbox.revision == revision]


def floor_of(pool: Pool, sandboxes: PoolSandboxes, revision: str) -> int:
    """The size that announced demand asks for. Once it has been reached, it follows the stock down."""
    if not pool.floors:
        return 0
    # An update deletes first, and counts on the refill.
    fills = pool.key.cluster in pool.floors.fill or sandboxes.of_other_revisions(revision)
    return pool.announced if fills else min(pool.announced, len(sandboxes))


def waits_for_capacity(sandbox: Sandbox) -> bool:
    """Or for anything else that a replacement would wait for too."""
    has_no_pod = sandbox.firewall is not None and sandbox.firewall.pod_uid is None
    is_refused = sandbox.reason == FIREWALL_UNAVAILABLE and has_no_pod
    return is_refused or sandbox.reason in (UNSCHEDULABLE, POD_CREATE_FAILED, *NETWORK_HOLDS)


@dataclass(frozen=True)
class Plan:
    """The next writes in a pool."""

    create: int
    surplus: list[Sandbox]
    outdated: list[Sandbox]
    refill: int = 0
    """How many to create of the fallback revision."""


def plan(target: Target, sandboxes: PoolSandboxes, *, trusted: bool, fallback: str | None = None) -> Plan:
    """Until the revision is `trusted`, an update makes room for one trial sandbox and no more.
    With a `fallback` revision the update stands still, and what is missing is made from that."""

    def least_useful_first(group: list[Sandbox]) -> list[Sandbox]:
        return sorted(
            group,
            key=lambda s: (
                s.revision == target.revision,
                not waits_for_capacity(s),
                -s.created_at,
                s.key.name,
            ),
        )

    old_stock = least_useful_first(sandboxes.old_stock(target.revision))
    if not trusted:
        spare = len(old_stock) - max(target.replicas - 1, 1)
    elif fallback:
        spare = 0
    else:
        spare = len(sandboxes.available) - (target.replicas - target.max_unavailable_in_update)
    # The only surge: in a pool of one, room for the trial would cost the whole stock.
    size = 2 if target.replicas == 1 and (old_stock or fallback) and not trusted else target.replicas
    excess = len(sandboxes) - size
    if excess > 0:
        stock = least_useful_first(sandboxes.available)
        if not trusted:  # Its sandboxes may be ready only between two crashes.
            stock.sort(key=lambda sandbox: sandbox.revision != target.revision)
        in_order = least_useful_first(sandboxes.starting) + stock
        return Plan(0, in_order[:excess], [])
    # An update deletes, and ordinary refilling replaces.
    outdated = [
        sandbox for sandbox in sandboxes.starting if sandbox.revision not in (target.revision, fallback)
    ]
    outdated += old_stock[: max(spare, 0)]
    if fallback and not trusted:
        # Neither revision may take the other's room with sandboxes that might never get ready.
        outdated += least_useful_first(sandboxes.starting_of(target.revision))[:-1]
        outdated += least_useful_first(sandboxes.starting_of(fallback))[::-1][max(-spare, 0) :]
    if outdated:
        return Plan(0, [], outdated)
    if not fallback:
        return Plan(max(0, min(-excess, target.max_starting - len(sandboxes.starting))), [], [])
    # A trial that hangs must not use up the budget of the refills, nor they its.
    trial = int(excess < 0 and len(sandboxes.of_other_revisions(target.revision)) == len(sandboxes))
    may_start = target.max_starting - len(sandboxes.starting_of(fallback))
    return Plan(trial, [], [], max(0, min(-excess - trial, may_start)))
