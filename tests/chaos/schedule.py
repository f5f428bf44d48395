"""Which faults a seed brings, and when."""

import random
from dataclasses import dataclass

CLUSTERS = ("hub", "member-1", "member-2")
# A hub is the likelier target, since most work goes through it.
API_SERVERS = ("hub", *CLUSTERS)
INFRASTRUCTURE = {
    "kill-nats": ("nats-1", "nats-2", "nats-3"),
    "wipe-nats": ("all",),
    "restart-api": API_SERVERS,
    "lose-replies": API_SERVERS,
    "answer-429": API_SERVERS,
    "answer-410": API_SERVERS,
    "stop-database": ("postgres",),
}
# The checker asks more of the time that these last, which other faults would excuse.
ALONE = {"freeze-watchers": ("all",), "freeze-member": CLUSTERS[1:]}
# Drawn more often, since the guarantees rest on them.
CENTRAL_SERVICES = ("claimer", "claimer", "watcher", "pool-scaler")
ON_SERVICES = ("kill", "freeze")
ALONE_EVERY = 4


@dataclass(frozen=True)
class Planned:
    kind: str
    target: str
    delay_seconds: float
    seconds: float
    replica: int
    """Of a service whose replicas are all active. Of any other, the leader is hit."""


def rounds(seed, count, services):
    """The faults of a round overlap: two on services and one beneath them."""
    draw = random.Random(seed)

    def planned(kind, target):
        return Planned(kind, target, draw.uniform(0, 4), draw.uniform(3, 8), draw.randrange(2))

    def one_of(kinds, turn):
        kind = list(kinds)[turn % len(kinds)]
        return planned(kind, draw.choice(kinds[kind]))

    for number in range(count):
        if number % ALONE_EVERY == ALONE_EVERY - 1:
            yield [one_of(ALONE, seed + number // ALONE_EVERY)]
            continue
        # In turns, so that a few seeds bring every kind, and twenty do both things to every service.
        turn = seed * (ALONE_EVERY - 1) + number
        lap, place = divmod(turn, len(services))
        central = draw.choice([service for service in CENTRAL_SERVICES if service != services[place]])
        yield [
            planned(draw.choice(ON_SERVICES), central),
            planned(ON_SERVICES[(lap + place) % len(ON_SERVICES)], services[place]),
            one_of(INFRASTRUCTURE, turn),
        ]
