"""The short cuts in reading a Sandbox, and in giving it its first Pod."""

import re
from dataclasses import fields
from inspect import getsource

import pytest

from sandfleet.kube import HUB, clock
from sandfleet.messages.base import format_time
from sandfleet.pod_keeper.first_pods import FirstPods
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import Sandbox, _annotated_fields, controlled_by
from sandfleet.runtime.caching.cache import PARTIAL

SPEC = {"template": {"spec": {"containers": [{"name": "main", "image": "example:1"}]}}}


def warm(seconds_from_now=5, metadata=None, **more):
    meta = {
        "namespace": "a",
        "name": "b",
        "uid": "1",
        "resourceVersion": "1",
        "creationTimestamp": format_time(clock.now() + seconds_from_now),
        "ownerReferences": controlled_by("SandboxSet", "pool", "2"),
    }
    return KeptSandbox.read(HUB, {"metadata": meta | (metadata or {}), "spec": SPEC, **more})


def leading(*, is_loaded=True):
    first_pods = FirstPods(lambda _: is_loaded)
    first_pods.begin_term()
    return first_pods


def test_the_fields_that_are_skipped_without_our_annotations_would_have_their_defaults():
    defaults = {field.name: field.default for field in fields(Sandbox)}
    assert _annotated_fields({}).items() <= defaults.items()
    read = re.findall(r"names\.(\w+)", getsource(_annotated_fields))
    assert read and all(getattr(names, name).startswith("sandfleet.io/") for name in read)


def test_a_warm_sandbox_of_this_term_gets_one_pod_without_a_read():
    first_pods, sandbox = leading(), warm()
    first_pods.on_change(None, sandbox)
    assert [first_pods.take_spec(sandbox) for _ in range(2)] == [SPEC, None]


@pytest.mark.parametrize(
    "sandbox",
    [
        lambda: warm(-1),
        lambda: warm(metadata={"ownerReferences": []}),
        lambda: warm(metadata={"annotations": {names.LOCK_ANNOTATION: "x"}}),
        lambda: warm(status={"conditions": [{"type": "Ready", "status": "True", "reason": "PodReady"}]}),
        lambda: warm(**{PARTIAL: True}),
    ],
    ids=["older than the term", "no pool's", "locked", "has run", "cut down"],
)
def test_any_other_sandbox_is_read_first(sandbox):
    first_pods, seen = leading(), sandbox()
    first_pods.on_change(None, seen)
    assert first_pods.take_spec(seen) is None


def test_so_is_one_that_another_leader_may_have_seen_or_that_has_changed():
    sandbox, standby, loading = warm(), FirstPods(lambda _: True), leading(is_loaded=False)
    ended, changed = leading(), leading()
    for each in (standby, loading, ended, changed):
        each.on_change(None, sandbox)
    standby.begin_term()
    ended.end_term()
    ended.begin_term()
    changed.on_change(sandbox, sandbox)
    assert [each.take_spec(sandbox) for each in (standby, loading, ended, changed)] == [None] * 4
