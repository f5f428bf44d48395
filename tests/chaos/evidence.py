"""What was seen during one seed: by clients, in the clusters' etcd, and on disk. Times are monotonic."""

from dataclasses import dataclass, field
from math import inf


@dataclass(frozen=True)
class Handed:
    id: str
    cluster: str
    name: str
    token: str
    ip: str


@dataclass
class Answer:
    """To one sending of a claim."""

    claim: str
    sent_at: float
    ended_at: float = inf
    sandbox: Handed | None = None
    error: str = ""
    is_of_held: bool = False
    """Sent again after the last fault, for a sandbox that is still held."""


@dataclass
class LimitedClaim:
    """The answer to a claim of the owner that has a quota."""

    claim: str
    answered_at: float = inf
    released_at: float = inf
    """When its release was first asked for."""
    sandbox: str = ""
    error: str = ""


@dataclass
class Submission:
    """A request that JetStream acknowledged to a bare client."""

    name: str
    at: float
    has_outcome: bool = False


@dataclass(frozen=True)
class SandboxChange:
    at: float
    cluster: str
    name: str
    pool: str
    claim: str | None
    is_gone: bool
    """Deleted, or being deleted."""
    shutdown_at: str | None = None
    """Its shutdownTime, which sorts as text."""


@dataclass(frozen=True)
class PoolChange:
    at: float
    cluster: str
    name: str
    replicas: int
    reason: str


@dataclass(frozen=True)
class Probe:
    """A request to a held sandbox."""

    at: float
    ended_at: float
    gateway: str
    sandbox: str
    problem: str


@dataclass
class CommandRun:
    """One call of a command that echoes its input, and exits with 3."""

    name: str
    input: str
    output: str = ""
    exit_code: int | None = None
    error: str = ""


@dataclass
class RulesUpdate:
    """One call that sets a sandbox's network rules. Each ends before the next is sent."""

    allowed: frozenset[str]
    """The targets that those rules open."""
    sent_at: float
    ended_at: float = inf
    error: str = ""


@dataclass(frozen=True)
class Dial:
    """That sandbox's new connections to some targets."""

    at: float
    ended_at: float
    tried: frozenset[str]
    reached: frozenset[str]


@dataclass
class Fault:
    kind: str
    target: str
    began_at: float
    lifted_at: float = inf
    ended_at: float = inf
    """When its target worked again."""
    takeover_seconds: float | None = None
    """Until the standby held the Lease, if the target held one."""
    stale_in_metrics: bool = False
    was_felt: bool = True
    """False if it was to spoil answers, and met none."""

    def overlaps(self, start, end):
        return self.began_at <= end and start <= self.ended_at


@dataclass(frozen=True)
class Pair:
    what: str
    wanted: object
    found: object


@dataclass
class Evidence:
    answers: list[Answer] = field(default_factory=list)
    released_at: dict[str, float] = field(default_factory=dict)
    """By claim, when its release was first asked for."""
    submissions: list[Submission] = field(default_factory=list)
    quota: int | None = None
    """Set if the claimers were sharded."""
    limited_claims: list[LimitedClaim] = field(default_factory=list)
    moves: int = 0
    sandboxes: list[SandboxChange] = field(default_factory=list)
    pools: list[PoolChange] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    commands: list[CommandRun] = field(default_factory=list)
    commands_started: list[str] = field(default_factory=list)
    """The name that each command wrote down in its sandbox as it began."""
    updates: list[RulesUpdate] = field(default_factory=list)
    dials: list[Dial] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    sizes: list[Pair] = field(default_factory=list)
    """Each pool's ready members of its last revision, at the end."""
    convergence: list[Pair] = field(default_factory=list)
    bystanders: list[Pair] = field(default_factory=list)
    sightings: dict[str, set[str]] = field(default_factory=dict)
    """The places where each kind of marked value was found."""
