"""Seeded traces of claims, and a model of a pool that serves them on a simulated clock."""

import bisect
import math
import random
from typing import NamedTuple

from sandfleet.messages.demand import REPORT_SECONDS

STEP_SECONDS = 0.05
COLD_REPORT_SECONDS = 0.25
# What the services and the API server add to a sandbox's own start.
OVERHEAD_SECONDS = 0.2


class Trace(NamedTuple):
    claims: list[float]
    seconds: float


class Outcome(NamedTuple):
    warm_share: float
    idle_seconds: float


def steady(rng, rate, seconds):
    return _poisson(rng, [(seconds, rate, rate)])


def mixed(seed):
    """About five minutes: two ramps up and down and two sudden bursts, in any order, each before a lull."""
    rng, stretches = random.Random(seed), []
    for kind in rng.sample(["ramp", "ramp", "burst", "burst"], 4):
        peak, quiet = rng.uniform(8, 14), rng.uniform(0.05, 0.3)
        if kind == "ramp":
            stretches += [(rng.uniform(20, 30), quiet, peak), (rng.uniform(20, 30), peak, quiet)]
        else:
            stretches.append((rng.uniform(15, 25), peak, peak))
        stretches.append((rng.uniform(30, 45), quiet, quiet))
    return _poisson(rng, stretches)


def joined(parts):
    """One after another."""
    claims, start = [], 0
    for part in parts:
        claims += [start + at for at in part.claims]
        start += part.seconds
    return Trace(claims, start)


def _poisson(rng, stretches):
    """Each stretch has its length, and the claims a second at its start and at its end."""
    claims, start = [], 0
    for seconds, first, last in stretches:
        at, most = 0, max(first, last)
        while (at := at + rng.expovariate(most)) < seconds:
            if rng.random() * most < first + (last - first) * at / seconds:
                claims.append(start + at)
        start += seconds
    return Trace(claims, start)


def serve_fixed(trace, size, start_seconds):
    """A claim that finds no stock gets a sandbox of its own, as with createOnNoStock."""
    ready_at, warm, idle = [0] * size, 0, 0
    for at in trace.claims:
        if ready_at and ready_at[0] <= at:
            warm, idle = warm + 1, idle + at - ready_at.pop(0)
            ready_at.append(at + start_seconds + OVERHEAD_SECONDS)
    return Outcome(warm / len(trace.claims), idle + sum(max(trace.seconds - at, 0) for at in ready_at))


def smallest_fixed(trace, warm_share, start_seconds):
    def is_enough(size):
        return serve_fixed(trace, size, start_seconds).warm_share >= warm_share

    return bisect.bisect(range(len(trace.claims)), False, key=is_enough)


def serve_scaled(trace, demand, start_seconds):
    """The same pool under a `Demand`, which hears of claims as late as claimers report them."""
    ready_at, size, served_warm, idle, taken = [], 0, 0, 0, 0
    claims = warm = 0
    reported_at, due_at = -math.inf, None
    for step in range(1, math.ceil(trace.seconds / STEP_SECONDS) + 1):
        now = step * STEP_SECONDS
        arrived = bisect.bisect(trace.claims, now) - taken
        stock = bisect.bisect(ready_at, now)
        hits = min(arrived, stock)
        del ready_at[:hits]
        taken, claims, warm, served_warm = taken + arrived, claims + arrived, warm + hits, served_warm + hits
        idle += (stock - hits) * STEP_SECONDS
        if claims and now >= reported_at + (REPORT_SECONDS if warm == claims else COLD_REPORT_SECONDS):
            demand.note_claims(claims, warm, now)
            claims, warm, reported_at, due_at = 0, 0, now, now
        if due_at is not None and now >= due_at:
            size, due_at = demand.decide(size, now).size, demand.next_change_at(now)
        del ready_at[size:]
        ready_at += [now + start_seconds + OVERHEAD_SECONDS] * (size - len(ready_at))
    return Outcome(served_warm / len(trace.claims), idle)
