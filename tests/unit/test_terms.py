"""Policies, defaults and the times that follow from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.claimer.frontends.sandbox_claims.spec import ClaimSpec, owner_for, ttl_of
from sandfleet.claimer.model.claim_patches import hand_over_patch, lock_patch
from sandfleet.claimer.model.failures import names_another_image
from sandfleet.claimer.model.lifetime_patches import extend_patch, pause_patch, resume_patch
from sandfleet.claimer.model.policy import OwnerPolicy, matches_any
from sandfleet.claimer.model.record import Record
from sandfleet.claimer.model.recovery import recovered_record
from sandfleet.claimer.model.request import SubmittedClaim, resolve_options
from sandfleet.claimer.model.sandbox import intent_for, read_sandbox
from sandfleet.messages.base import format_time
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.requests import ClaimRequest
from sandfleet.messages.subjects import is_identifier
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys.signing import Keyring
from tests.support.objects import NOW, sandbox_object

KEYS = Keyring("k1:" + "x" * 32)


def order(**fields):
    return SubmittedClaim(
        "alice", ClaimRequest.check({"id": "job", "pool": "pool", **fields}), "digest", 0, NOW
    )


def merged(obj, patch):
    result = dict(obj)
    for field, value in patch.items():
        if value is None:
            result.pop(field, None)
        else:
            result[field] = merged(result.get(field, {}), value) if isinstance(value, dict) else value
    return result


def read(obj):
    return read_sandbox(KEYS, "hub", obj)


def locked(policy, name="box", ready_by=None, now=NOW, **fields):
    obj, wanted = sandbox_object(name), order(**fields)
    intent = intent_for(read(obj), KEYS.lock(read(obj).id, "alice", "job", "digest"), "update", ready_by)
    return merged(obj, lock_patch(wanted, resolve_options(wanted, {}, policy), intent, NOW + 60, now))


@pytest.mark.parametrize(
    ("image", "pattern", "expected"),
    [
        ("python:3.13", "python:*", True),
        ("ghcr.io/us/tool:1", "ghcr.io/us/*", True),
        ("python:5000/evil", "python:*", False),
        ("ghcr.io/us/deep/tool", "ghcr.io/us/*", False),
        ("python:3", "python:?", False),
        ("python:3", "python:[0-9]", False),
        ("pythonx3", "python.3", False),
    ],
)
def test_a_star_is_the_only_wildcard_and_stops_at_a_slash(image, pattern, expected):
    assert matches_any(image, [pattern]) is expected


def test_the_request_comes_before_the_pool_even_where_it_says_the_default():
    defaults = {"wait": False, "speculate": True, "lifetimeSeconds": 99, "waitReadyTimeoutSeconds": 7}
    by_pool = resolve_options(order(), defaults, OwnerPolicy())
    own = resolve_options(order(wait=True, speculate=False, lifetimeSeconds=3600), defaults, OwnerPolicy())
    assert (by_pool.wait, by_pool.speculate, by_pool.lifetime_seconds) == (False, True, 99)
    assert (own.wait, own.speculate, own.lifetime_seconds, own.wait_ready_seconds) == (True, False, 3600, 7)
    assert [
        resolve_options(order(timeoutSeconds=t), {}, OwnerPolicy()).wait_ready_seconds for t in (5, 600)
    ] == [30, 300]


@given(
    limit=st.integers(1, 1000),
    pauses=st.booleans(),
    start=st.floats(0, 0.999),
    steps=st.lists(
        st.tuples(st.sampled_from("esprt"), st.floats(0.001, 1200), st.floats(0, 100)), max_size=8
    ),
)
def test_no_run_of_requests_takes_a_sandbox_past_its_owners_limit(limit, pauses, start, steps):
    policy, now = OwnerPolicy(max_lifetime_seconds=limit), NOW + start
    obj = locked(policy, now=now, pauseOnExpiry=pauses)
    for verb, seconds, later in steps:
        now, before = now + later, read(obj)
        try:
            if verb in "es":
                patch = extend_patch(before, policy, seconds, now, shorten=verb == "s")
            elif verb == "r":
                patch = resume_patch(before, policy, seconds, now)
            else:
                patch = pause_patch(
                    before, policy, now, after_seconds=seconds if verb == "t" else None, accept_loss=True
                )
        except SandfleetError as error:
            assert (error.code, now + seconds > NOW + limit) == ("forbidden", True)
            continue
        obj = merged(obj, patch)
        assert verb == "s" or (verb == "r" and before.paused) or read(obj).shutdown_at >= before.shutdown_at
    assert read(obj).shutdown_at <= read(obj).claimed_at + limit


def test_a_repeated_resume_does_not_start_another_run():
    obj = locked(OwnerPolicy(), pauseOnExpiry=True, lifetimeSeconds=100)
    obj = merged(obj, pause_patch(read(obj), OwnerPolicy(), NOW + 10))
    obj = merged(obj, resume_patch(read(obj), OwnerPolicy(), None, NOW + 500))
    assert read(obj).pause_at == NOW + 600
    assert resume_patch(read(obj), OwnerPolicy(), None, NOW + 550) == {}


def test_a_lost_record_is_rebuilt_from_the_lock_and_a_sandbox_that_was_handed_out_comes_first():
    in_setup, handed_out = locked(OwnerPolicy(), "a", ready_by=NOW + 30), locked(OwnerPolicy(), "b")
    reserved = merged(
        in_setup, hand_over_patch(resolve_options(order(), {}, OwnerPolicy()), NOW, failed=True)
    )

    pending = recovered_record([read(in_setup)], None, NOW)

    assert (pending.pending, pending.deadline, pending.intent.ready_by) == (True, NOW + 60, NOW + 30)
    assert recovered_record([read(handed_out), read(in_setup)], None, NOW).sandbox.name == "b"
    assert recovered_record([read(reserved)], None, NOW).error.code == "setup_failed"
    assert recovered_record([read(in_setup)], Record(abandoned=[pending.intent.lock]), NOW) is None


def test_g2_of_two_lost_locks_the_later_is_the_outcome_whatever_their_versions():
    stray, handed_out = locked(OwnerPolicy(), "a"), locked(OwnerPolicy(), "b", now=NOW + 4)
    stray["metadata"]["resourceVersion"] = "999999"

    assert recovered_record([read(stray), read(handed_out)], None, NOW).sandbox.name == "b"


def test_a_sandbox_claim_becomes_orders_that_share_its_deadline():
    spec = {
        "templateName": "pool",
        "claimTimeout": "1m30s",
        "inplaceUpdate": {"image": "a:2", "timeout": "15s"},
    }
    job = ClaimSpec.read(Declared.read("hub", sandbox_object("pair") | {"spec": spec}), NOW, spec)

    third = job.replica(2, NOW + 50, NOW + 50)

    terms = resolve_options(third, {"wait": False}, OwnerPolicy(max_lifetime_seconds=700))
    assert (third.key, third.request.timeout_seconds) == (("ns-default", "uid-pair-2"), 40)
    assert (terms.wait, terms.create_on_no_stock, terms.wait_ready_seconds) == (True, True, 15)
    assert terms.lifetime_seconds == 700
    assert [ttl_of({"ttlAfterCompleted": t}) for t in ("5m", "0s", "-0s", "-1s", "x")] == [
        300,
        0,
        0,
        None,
        None,
    ]


def test_every_namespace_has_an_owner_of_its_own():
    owners = {owner_for(name) for name in ("a", "x" * 60, "x" * 61, "x" * 62, "x" * 63)}
    assert (len(owners), all(map(is_identifier, owners))) == (5, True)


def test_a_sandbox_claim_gives_up_at_its_shutdown_time():
    spec = {"templateName": "pool", "shutdownTime": format_time(NOW + 3)}
    assert (
        ClaimSpec.read(Declared.read("hub", sandbox_object("pair") | {"spec": spec}), NOW, spec).deadline
        == NOW + 3
    )


@pytest.mark.parametrize("time", ["9999-12-31T23:59:59-05:00", "0001-01-01T00:00:00+05:00"])
def test_a_sandbox_can_be_described_whatever_valid_time_it_holds(time):
    summary = read(sandbox_object("a") | {"spec": {"shutdownTime": time}}).summary(NOW)
    assert (summary.state == "ended") == time.startswith("0001")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('ErrImagePull: failed to pull and unpack image "docker.io/library/python:latest": not found', False),
        ('ImagePullBackOff: Back-off pulling image "python"', False),
        ('ImagePullBackOff: Back-off pulling image "registry.invalid/python"', True),
        ("CrashLoopBackOff: back-off 10s restarting failed container", False),
    ],
)
def test_a_pull_failure_is_put_down_to_the_image_that_it_names(message, expected):
    assert names_another_image(message, "python") is expected
