"""Clocks, outages and the retention of paused sandboxes."""

import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from sandfleet.claimer.model.lifetime_patches import (
    extend_patch,
    follow_up_patch,
    needs_follow_up,
    pause_patch,
    resume_patch,
)
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.kube import clock
from sandfleet.messages.base import format_time
from sandfleet.pod_keeper.deadlines import next_deadline, postponement
from sandfleet.pod_keeper.outages import E2B_API_SILENCE_SECONDS, MAX_POSTPONEMENTS, Outages
from sandfleet.resources.sharding.slices import NAMESPACE_LABEL
from sandfleet.runtime.sandboxes.availability import Serving
from tests.support.objects import NOW
from tests.unit.test_terms import locked, merged, read

DAY = 86400
OPEN = OwnerPolicy()


@pytest.mark.parametrize("lead", [-7200, 0, 7200])
def test_g15_a_clock_follows_the_date_header_to_within_a_second(lead):
    remote, asked_at = clock.RemoteClock(), time.monotonic()
    remote.read_date(formatdate(time.time() + lead, usegmt=True), asked_at)
    remote.read_date("no date", asked_at)
    assert remote.now() == pytest.approx(time.time() + lead, abs=1.5)


def test_g15_a_stamp_of_a_nats_whose_clock_is_wrong_keeps_its_age():
    nats = NatsClock(bus=None)
    nats.correct(time.time() - 7200, time.monotonic())
    assert nats.as_hub_time(nats.now() - 10) == pytest.approx(clock.now() - 10, abs=1)


def outages(*spans, service="claimer", known=None):
    known = known or Outages(grace_seconds=300)
    for since, until in spans:
        known.note(Serving(service=service, since={"hub": NOW + since}, until=NOW + until))
    return known


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([], None),
        ([(-500, 99)], None),
        ([(-500, 101)], NOW + 100),
        ([(-500, 60), (50, 101)], NOW + 100),  # One replica took over from another.
        ([(-500, 60), (200, 201)], NOW + 500),
        ([(-500, 60), (99, 101)], NOW + 399),
    ],
)
def test_g15_a_deadline_waits_for_an_outage_and_leaves_time_after_it(spans, expected):
    assert outages(*spans).fair_deadline(read(locked(OPEN)), NOW + 100, NOW + 201) == expected


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([("in", -500, 60), ("notin", -500, 101)], None),
        ([("", -500, 60), ("in", 50, 101), ("notin", 90, 101)], NOW + 100),
        ([("", -500, 60), ("notin", 50, 101), ("in", 99, 101)], NOW + 399),
    ],
)
def test_g15_only_the_shards_that_had_its_namespace_count_as_serving_a_sandbox(reports, expected):
    known, sandbox = Outages(grace_seconds=300), read(locked(OPEN))
    for operator, since, until in reports:
        shard = operator and f"{NAMESPACE_LABEL} {operator} ({sandbox.home_namespace})"
        known.note(
            Serving(service="claimer", since={"hub": NOW + since}, until=NOW + until, namespaces=shard)
        )
    assert known.fair_deadline(sandbox, NOW + 100, NOW + 201) == expected


def test_g15_a_new_term_leaves_time_to_extend_except_for_what_was_claimed_in_it():
    known, sandbox = outages((-500, 101)), read(locked(OPEN))
    for leading_since, expected in ((NOW + 50, NOW + 350), (NOW + 0.5, NOW + 100)):
        known.leading_since = leading_since
        assert known.fair_deadline(sandbox, NOW + 100, NOW + 101) == expected


def test_g15_an_outage_of_a_member_or_of_the_e2b_api_counts_for_their_sandboxes():
    plain, end = read(locked(OPEN)), NOW + 100
    known = outages((-500, 60), service="e2b-api", known=outages((-500, 9000)))
    agent = replace(plain, features=("agent",))

    assert known.fair_deadline(plain, end, end) == end
    assert known.fair_deadline(replace(plain, key=plain.key._replace(cluster="edge")), end, end) is None
    assert known.fair_deadline(agent, end, end) is None
    assert known.fair_deadline(agent, end, end + E2B_API_SILENCE_SECONDS) == end


def test_g15_a_pod_keeper_that_never_heard_from_the_e2b_api_waits_for_it_for_its_sandboxes():
    known, end = outages((-500, 9000)), NOW + 100
    known.leading_since = NOW
    made_there = replace(read(locked(OPEN)), features=("agent",), claim="e2b-via-0a-0b")

    assert known.fair_deadline(made_there, end, end) is None
    assert known.fair_deadline(replace(made_there, claim="job"), end, end) == end
    assert known.fair_deadline(made_there, end, NOW + E2B_API_SILENCE_SECONDS) == end


def test_g15_a_cluster_that_flaps_postpones_a_deadline_only_so_often():
    def postponed(obj):
        for count in range(100):
            end = read(obj).shutdown_at
            fair = outages((end - NOW - 1, end - NOW)).fair_deadline(read(obj), end, end)
            if fair == end:
                return obj, count
            obj = merged(obj, postponement(read(obj), fair))
        raise AssertionError("it never ends")

    obj, count = postponed(locked(OPEN))
    extended = merged(obj, extend_patch(read(obj), OPEN, DAY, NOW, shorten=False))
    assert count == postponed(extended)[1] == MAX_POSTPONEMENTS


def paused(obj, now, policy=OPEN, **options):
    return merged(obj, pause_patch(read(obj), policy, now, accept_loss=True, **options))


def resumed(obj, now):
    return merged(obj, resume_patch(read(obj), OPEN, None, now))


def test_a_retention_restarts_with_each_pause_but_not_with_a_repeat():
    obj = paused(locked(OPEN), NOW + 10)
    assert read(paused(obj, NOW + 500)).shutdown_at == NOW + 10 + 30 * DAY
    obj = resumed(obj, NOW + 20 * DAY)
    assert read(obj).shutdown_at == NOW + 20 * DAY + 3600
    assert read(paused(obj, NOW + 20 * DAY)).shutdown_at == NOW + 50 * DAY


def test_a_retention_is_cut_to_the_owners_limit_or_to_what_the_pause_asks_for():
    limited = OwnerPolicy(max_lifetime_seconds=DAY)
    assert read(paused(locked(limited), NOW, limited)).shutdown_at == NOW + DAY
    assert read(paused(locked(OPEN), NOW, keep_seconds=2 * DAY)).shutdown_at == NOW + 2 * DAY


def test_a_timed_pause_keeps_a_sandbox_as_long_as_it_asked_and_no_other_pause_does():
    def followed_up(obj, now):
        obj = merged(obj, {"spec": {"paused": True, "pauseTime": None}, "status": {"phase": "Paused"}})
        return merged(obj, follow_up_patch(read(obj), OPEN, now))

    timed = paused(locked(OPEN), NOW, after_seconds=60, keep_seconds=DAY)
    obj = followed_up(timed, NOW + 60)

    assert read(obj).shutdown_at == NOW + 60 + DAY
    for other in (resumed(obj, NOW + 70), resumed(timed, NOW), paused(timed, NOW, after_seconds=80)):
        assert read(followed_up(other, NOW + 80)).shutdown_at == NOW + 80 + 30 * DAY
    assert read(paused(timed, NOW)).shutdown_at == NOW + 30 * DAY


def test_g15_a_resume_in_the_grace_after_a_retention_gets_a_whole_run():
    end = NOW + 30 * DAY
    obj = paused(locked(OPEN), NOW)
    obj = merged(obj, postponement(read(obj), end + 300))
    assert (read(obj).shutdown_at, read(resumed(obj, end)).shutdown_at) == (end + 300, end + 3600)


def test_an_end_that_was_set_during_the_pause_outlasts_the_resume():
    obj = paused(locked(OPEN), NOW)
    extended = merged(obj, extend_patch(read(obj), OPEN, DAY, NOW, shorten=False))
    edited = merged(obj, {"spec": {"shutdownTime": format_time(NOW + 90 * DAY)}})

    assert read(extended).shutdown_at == NOW + 30 * DAY
    assert read(resumed(extended, NOW + 5)).shutdown_at == NOW + DAY
    assert read(resumed(edited, NOW + 5)).shutdown_at == NOW + 90 * DAY


def test_a_run_that_starts_late_in_a_retention_is_not_cut_short_by_it():
    obj = resumed(paused(locked(OPEN, pauseOnExpiry=True), NOW), NOW + 30 * DAY - 5)
    assert read(obj).shutdown_at > read(obj).pause_at + 29 * DAY


@pytest.mark.parametrize(("days", "kept"), [(-1, 30), (3, 30), (45, 45)])
def test_g11_a_sandbox_that_was_paused_without_a_retention_gets_one_and_goes_no_sooner(days, kept):
    spec = {"paused": True, "shutdownTime": format_time(NOW + days * DAY)}
    obj = merged(locked(OPEN), {"spec": spec, "status": {"phase": "Paused"}})
    assert (needs_follow_up(read(obj)), next_deadline(read(obj))) == (True, None)

    obj = merged(obj, follow_up_patch(read(obj), OPEN, NOW))

    assert (needs_follow_up(read(obj)), next_deadline(read(obj))) == (False, NOW + kept * DAY)
