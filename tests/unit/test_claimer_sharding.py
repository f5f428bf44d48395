"""The pure decisions of sharded claimers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nats.aio.msg import Msg

from sandfleet.bus import Bus
from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.network.policies.reporter import NO_FIREWALL, PENDING, PROGRAMMED, Finding, worst
from sandfleet.claimer.operations.queries import PAGE_BYTES
from sandfleet.claimer.sharding.model.counting import tally, total
from sandfleet.claimer.sharding.model.coverage import (
    WHOLE,
    buckets_of,
    cover,
    holder_of,
    home_bucket,
    may_hold_mirror,
)
from sandfleet.claimer.sharding.model.merging import merge_lists, merge_releases
from sandfleet.claimer.sharding.model.places import (
    InNamespace,
    Shared,
    WithClaim,
    WithSandbox,
    WithSnapshot,
    place_of,
    place_of_claim,
)
from sandfleet.claimer.sharding.shards import Shards
from sandfleet.claimer.state.quota import QuotaEntry
from sandfleet.messages.replies import ListReply, ReleaseReply, SandboxInfo, State
from sandfleet.messages.subjects import NOBODY
from sandfleet.messages.verbs import ALL_VERBS
from sandfleet.resources.fleet.offloading import default_suffix, with_suffix
from sandfleet.resources.sharding.slices import BUCKET_LABEL, BUCKETS, NAMESPACE_LABEL, bucket_of
from sandfleet.runtime.shard_scope import holds

NAMED = ("red", "green", "blue")
# Some of every bucket.
NAMESPACES = (*NAMED, *{bucket_of(name := f"team-{n}"): name for n in range(400)}.values())


def selector(first, last, operator, names):
    buckets = f"{BUCKET_LABEL} in ({','.join(map(str, range(first, last)))})"
    return ",".join(
        [buckets, *([f"{NAMESPACE_LABEL} {operator} ({','.join(sorted(names))})"] if names else [])]
    )


# Few borders, so that shards often meet, overlap, or leave a gap.
ranges = st.sampled_from([(0, 11), (11, 22), (22, 32), (0, 16), (16, 32), (0, 32)])
shard = (
    st.just(WHOLE)
    | st.builds(
        lambda span, *more: selector(*span, *more),
        ranges,
        st.sampled_from(["in", "notin"]),
        st.sets(st.sampled_from(NAMED)),
    )
    | ranges.map(lambda span: selector(*span, "", ()))
)
known_shards = st.lists(shard, max_size=6, unique=True).map(tuple)


def counts(chosen, each, namespace):
    return holds(each, namespace) and not any(holds(earlier, namespace) for earlier in chosen[each])


@given(known_shards)
def test_a_cover_counts_each_namespace_once_and_is_missing_only_if_one_has_no_shard(known):
    assert len(NAMESPACES) == len(NAMED) + BUCKETS
    chosen = cover(known)
    assert (chosen is None) == any(holder_of(namespace, known) is None for namespace in NAMESPACES)
    for namespace in NAMESPACES if chosen else ():
        assert sum(counts(chosen, each, namespace) for each in chosen) == 1


@given(shard, st.sampled_from(NAMESPACES), st.integers(0, 50))
def test_a_shard_misses_neither_the_news_nor_the_mirrors_of_its_namespaces(own, namespace, padding):
    namespace = namespace if namespace in NAMED else namespace + "x" * padding
    if holds(own, namespace):
        assert home_bucket(namespace) in buckets_of(own)
        for mirror in (with_suffix(namespace, default_suffix("hub"), 63), namespace, "chosen"):
            assert may_hold_mirror(own, mirror)


def test_another_shards_mirror_is_dropped_unread():
    assert not may_hold_mirror(selector(0, 32, "notin", ["red"]), "red" + default_suffix("hub"))


def info(id_, size=0):
    return SandboxInfo(id=id_, cluster="hub", namespace="n", name=id_, state="running", message="x" * size)


@given(
    st.lists(st.tuples(st.sets(st.integers(10, 40)), st.integers(1, 8)), min_size=1, max_size=4),
    st.integers(1, 8),
)
def test_merged_pages_neither_skip_nor_repeat(shards, limit):
    """A shard's page may also end early, at its size."""
    token, listed = "", []
    while token is not None:
        parts = []
        for ids, fitting in shards:
            later = sorted(str(each) for each in ids if str(each) > token)
            page = later[: min(limit, fitting)]
            parts.append(
                ListReply(sandboxes=[*map(info, page)], next_page_token=page[-1] if page != later else None)
            )
        merged = merge_lists(parts, limit)
        assert len(merged.sandboxes) <= limit and (merged.sandboxes or merged.next_page_token is None)
        token, listed = merged.next_page_token, listed + [each.id for each in merged.sandboxes]
    assert listed == sorted({str(each) for ids, _ in shards for each in ids})


def test_a_merged_page_is_no_larger_than_a_shards():
    parts = [ListReply(sandboxes=[info(id_, PAGE_BYTES // 2)]) for id_ in "abcd"]
    merged = merge_lists(parts, 100)
    assert ([each.id for each in merged.sandboxes], merged.next_page_token) == (["a", "b"], "b")


def test_releases_add_up():
    parts = [ReleaseReply(released=["b", "a"]), ReleaseReply(released=["a"], cancelled=["c"], more=True)]
    assert merge_releases(parts) == ReleaseReply(released=["a", "b"], cancelled=["c"], more=True)


class Held:
    def __init__(self, claim, state=State.RUNNING):
        self.claim, self.state = claim, lambda _: state


FATES = ("on its way", "held", "held before its admission was kept", "lost", "ended")


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(FATES)), max_size=12), st.integers(0, 12))
def test_a_count_across_shards_has_each_other_claim_that_holds_or_may_get_a_sandbox(claims, asking):
    def entry(number):
        return QuotaEntry(claim=str(number), sandbox=("hub", "n", str(number)), uid="u", version=1, until=0)

    admissions = [entry(number) for number, (_, fate) in enumerate(claims) if fate != FATES[2]]
    tallies = []
    for own in range(3):
        fates = {str(number): fate for number, (where, fate) in enumerate(claims) if where == own}
        cached = [
            Held(claim, State.ENDED if fate == "ended" else State.RUNNING)
            for claim, fate in fates.items()
            if fate not in ("on its way", "lost")
        ]
        decided = {claim for claim, fate in fates.items() if fate != "on its way"}
        tallies.append(tally(cached, admissions, lambda a, known=decided: a.claim in known, str(asking), 0))
    counted = sum(fate in FATES[:3] for number, (_, fate) in enumerate(claims) if number != asking)
    assert total(tallies, admissions, str(asking)) == counted


@given(
    st.permutations(
        [Finding(PROGRAMMED, "a"), Finding(PENDING, "b"), *(Finding(NO_FIREWALL, m) for m in "cd")]
    )
)
def test_g14_shards_agree_on_the_worst_finding(findings):
    assert worst(findings) == Finding(NO_FIREWALL, "c")


@pytest.mark.parametrize(
    ("verb", "body", "place"),
    [
        ("pause", {"sandbox": "s"}, WithSandbox("me", "s")),
        ("fork", {"claim": "c", "id": "f"}, WithClaim(ClaimKey("me", "c"))),
        ("explain", {"claim": "c"}, WithClaim(ClaimKey("me", "c"))),
        ("release", {"batch": "b"}, Shared.EVERY_SHARD),
        ("pools", {}, Shared.EVERY_SHARD),
        ("pools", {"namespace": "n"}, InNamespace("n")),
        ("snapshots", {"sandbox": "s"}, Shared.ANY_SHARD),
        ("admin.list", {}, Shared.EVERY_SHARD),
        ("admin.release", {"sandbox": "s"}, WithSandbox(None, "s")),
        ("admin.release", {"claim": "c", "owner": "you"}, WithClaim(ClaimKey("you", "c"))),
    ],
)
def test_a_request_goes_where_its_target_is(verb, body, place):
    assert place_of(NOBODY if verb.startswith("admin") else "me", ALL_VERBS[verb][0].check(body)) == place


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"pool": "p"}, InNamespace("default")),
        ({"pool": "p", "namespace": None}, InNamespace("default")),
        ({"snapshot": "s", "namespace": "n"}, InNamespace("n")),
        ({"snapshot": "s"}, WithSnapshot(ClaimKey("me", "c"), "s")),
        ({"snapshot": 1}, None),
        ({"pool": "p", "namespace": ["n"]}, None),
        ({"pool": "p", "namespace": "n" * 64}, None),
    ],
)
def test_a_claim_goes_by_its_namespace_or_else_its_snapshot(fields, place):
    assert place_of_claim("me", json.dumps({"id": "c", **fields}).encode()) == place


def test_any_shard_rejects_an_unreadable_claim():
    assert place_of_claim("me", b"[") is None


async def test_a_stray_message_is_not_taken_for_a_shard():
    shards = Shards(Bus("nats://nats.invalid"), selector(0, 16, "in", ()))
    await shards._note(Msg(None, data=(other := selector(16, 32, "in", ())).encode()))
    with pytest.raises(ValueError, match="key"):
        await shards._note(Msg(None, data=b'{"stream":"SANDFLEET_CLAIMS","seq":1}'))
    assert {shards.known_holder(namespace) for namespace in NAMESPACES} == {shards.own, other}
