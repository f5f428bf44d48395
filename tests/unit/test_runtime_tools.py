"""The small mechanisms that the services share."""

import asyncio
import time

from hypothesis import given
from hypothesis import strategies as st

from sandfleet.kube.inline import Connection
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.election.lease_observer import LeaseObserver
from sandfleet.runtime.round_robin import RoundRobin
from sandfleet.runtime.signals import KeyedEvents, Signal
from sandfleet.runtime.telemetry.readiness import Readiness


def test_a_second_listener_does_not_replace_the_first():
    signal, first, second = Signal(), [], []
    signal.connect(first.append)
    signal.connect(second.append)
    signal.emit("news")
    assert first == second == ["news"]


def test_only_the_watchers_of_a_key_are_woken():
    events = KeyedEvents()
    with events.watching("a") as one, events.watching("a") as two, events.watching("b") as other:
        events.notify("a")
    events.notify("b")
    assert (one.is_set(), two.is_set(), other.is_set()) == (True, True, False)


@given(st.lists(st.integers(0, 5)))
def test_a_group_is_served_by_rank_and_then_by_arrival(ranks):
    queue, items = RoundRobin(lambda _: "one"), [(rank, arrival) for arrival, rank in enumerate(ranks)]
    for item in items:
        queue.insert(item, lambda each: each[0])
    assert [queue.take() for _ in items] == sorted(items)
    assert not queue


def test_a_lease_expires_only_while_it_stays_the_same():
    observer, later = LeaseObserver(), time.monotonic() + 3600
    assert not observer.has_expired("first", 600)
    assert observer.has_expired("first", 600, read_at=later)
    assert not observer.has_expired("renewed", 0, read_at=later - 3600)


def test_a_service_waits_for_each_closed_gate():
    readiness = Readiness()
    database, routes = readiness.gate("the database"), readiness.gate("the routes")
    database.close("it is down")
    assert readiness.waiting_for() == ["the database: it is down", "the routes"]
    database.open()
    routes.open()
    assert readiness.waiting_for() == []


async def test_a_members_client_is_replaced_only_for_other_or_revoked_credentials():
    first, second = (Connection(server="https://127.0.0.1:1", token=token) for token in (b"a", b"b"))
    clusters = Clusters(None, "test", asyncio.TaskGroup())
    kube = await clusters.connect("edge", first)
    assert await clusters.connect("edge", first) is kube
    assert (replaced := await clusters.connect("edge", second)) is not kube
    await clusters.revoke("edge", "they were replaced by bad ones")
    assert "edge" in clusters
    assert await clusters.connect("edge", second) is not replaced
    await clusters.disconnect("edge")
    assert not clusters.is_reachable("edge")
