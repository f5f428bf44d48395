import pytest

from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.resources.keys.revocation import CLOSED, Revocations


@pytest.mark.parametrize(
    ("spec", "recorded", "is_due"),
    [
        ({}, None, False),
        ({"revocations": {"here": "a"}}, None, True),
        ({"revocations": {"elsewhere": "a"}}, None, False),
        ({"revocations": {"here": "a"}}, "a", False),
        ({"revocations": {"here": "a", "*": "b"}}, "a", True),
        ({}, "a", False),
        ({"revoked": True}, None, True),
        ({"revoked": True}, CLOSED, False),
        ({"revoked": False}, CLOSED, True),
    ],
)
def test_a_sandbox_is_revoked_once_for_each_word_that_came_after_its_claim(spec, recorded, is_due):
    assert Revocations.read(spec).is_due("here", recorded) == is_due


@pytest.mark.parametrize(
    ("default", "own", "limit"), [(None, {}, 100), (10, {}, 10), (None, {"maxSandboxes": 500}, 500)]
)
def test_a_fallback_limit_never_raises_the_default_policys(default, own, limit):
    spec = {"fallbackMaxSandboxes": 100} | own
    assert OwnerPolicy(max_sandboxes=default).overridden_by(spec).max_sandboxes == limit
