"""cluster-synchro's decisions."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from sandfleet.cluster_synchro import backlog
from sandfleet.cluster_synchro.discovery import Definition, read_discovery
from sandfleet.cluster_synchro.negotiation import Wanted, negotiate
from sandfleet.cluster_synchro.status import (
    HEALTHY,
    RUNNING,
    Findings,
    ResourceState,
    Verdict,
    lag_step,
    status_patch,
    types_in,
)
from sandfleet.resources.declared import Declared
from tests.support.objects import NOW, sandbox_object

VERSIONS = ("v4", "v3", "v2", "v1")
DEFINED = {"widgets.example.com": Definition(("uid", 1), dict.fromkeys(VERSIONS, ()))}


def group(name, kind, *versions, freshness="Current"):
    served = {"resource": f"{kind.lower()}s", "responseKind": {"kind": kind}, "verbs": ["list", "watch"]}
    resources = [served] if freshness == "Current" else []
    versions = [{"version": version, "freshness": freshness, "resources": resources} for version in versions]
    return {"metadata": {"name": name}, "versions": versions}


APPS, WIDGETS = group("apps", "Deployment", "v2", "v1"), group("example.com", "Widget", *VERSIONS)
SERVED = read_discovery([APPS, WIDGETS], DEFINED)


def wanting(group_name, resource, *versions, **more):
    return Wanted(({"group": group_name, "resources": [resource], "versions": list(versions)},), **more)


def watched(wanted, discovery=SERVED, known=()):
    return sorted(f"{r.plural}/{r.version}" for r in negotiate(wanted, discovery, dict(known)).types)


def test_a_built_in_kind_has_one_version_and_a_custom_one_those_that_are_asked_for():
    assert watched(wanting("apps", " Deployment", "v1")) == ["deployments/v2"]
    assert [len(negotiate(wanting("apps", "*", v), SERVED, {}).ignored) for v in ("v1", "v2")] == [1, 0]
    assert watched(wanting("example.com", "*")) == ["widgets/v2", "widgets/v3", "widgets/v4"]
    assert watched(wanting("example.com", "widget", "v1", "v9")) == ["widgets/v1"]
    assert len(watched(wanting("example.com", "widgets", "*"))) == len(watched(Wanted(all_custom=True))) == 4
    assert len(watched(wanting("*", "ignored"))) == 5
    [unmet] = negotiate(wanting("example.com", "widgets", "v9"), SERVED, {}).unmet
    assert unmet.message == "widgets.example.com is served only in v4, v3, v2, v1"


def test_a_resource_is_dropped_only_when_its_absence_is_certain():
    wanted = wanting("example.com", "widgets", "v1")
    known = negotiate(wanted, SERVED, {}).types
    stale = read_discovery([APPS, group("example.com", "Widget", "v1", freshness="Stale")], {})
    for doubtful in (None, stale, read_discovery([APPS], DEFINED)):
        assert watched(wanted, doubtful, known) == ["widgets/v1"]
    assert watched(Wanted(incomplete=True), SERVED, known) == ["widgets/v1"]
    assert watched(Wanted(all_custom=True), read_discovery([WIDGETS], None), known) == ["widgets/v1"]
    assert watched(wanted, read_discovery([APPS], {}), known) == watched(Wanted(), stale, known) == []


def test_ready_names_the_first_failure_and_an_unchanged_status_costs_no_write():
    [type_] = negotiate(wanting("apps", "deployments"), SERVED, {}).types.values()
    found = Findings(
        running=RUNNING, healthy=HEALTHY, resources=[ResourceState(type_, "Syncing", lag_seconds=1)]
    )
    cluster = Declared.read("hub", sandbox_object("a"))
    cluster.status = {
        name: value for name, value in status_patch(cluster, found, NOW).items() if value is not None
    }

    assert status_patch(cluster, found, NOW + 60) is None
    assert list(types_in(cluster.status)) == [type_.resource]
    found.running, found.healthy = Verdict(False, "InitialFailed", "why"), Verdict(False, "NotReachable")
    assert found.ready == (False, "NotReady", "SynchroRunning is InitialFailed: why")
    assert [lag_step(seconds) for seconds in (0, 4.9, 5, 19, 20, 86400)] == [0, 0, 5, 10, 20, 81920]


@given(
    st.lists(
        st.none() | st.tuples(st.sampled_from("abcde"), st.booleans(), st.integers(1, 9 << 20)), max_size=30
    )
)
def test_however_changes_fall_into_batches_the_last_of_each_object_is_what_is_stored(steps):
    async def run():
        waiting, truth, stored, positions, added = backlog.Backlog(), {}, {}, [0], 0

        async def store_a_batch():
            batch = await waiting.take()
            stored.update(
                {obj["name"]: obj for obj in batch.puts} | {name: None for _, name in batch.deletes}
            )
            assert batch.position > positions[-1]
            positions.append(batch.position)
            waiting.note_stored(batch)

        for sequence, step in enumerate(steps, 1):
            if step:
                name, exists, size = step
                truth[name], added = {"name": name, "at": sequence} if exists else None, sequence
                waiting.add(("", name), truth[name], sequence, size)
            elif positions[-1] < added:
                await store_a_batch()
        while positions[-1] < added:
            await store_a_batch()
        await waiting.flushed()
        await waiting.room()
        assert stored == truth

    asyncio.run(run())
