"""What the E2B API, the gateway and the client make of pauses, where no sandbox is needed to tell."""

import json
from datetime import UTC, datetime

import pytest

from sandfleet.client import SandboxInfo
from sandfleet.client.agent_link import SILENCE_SECONDS
from sandfleet.client.claiming import claim_request
from sandfleet.e2b_api.bodies import NewSandbox
from sandfleet.e2b_api.creating import claim_options
from sandfleet.e2b_api.views import metadata_of
from sandfleet.gateway.settings import GatewaySettings


@pytest.mark.parametrize(
    ("body", "overrides"),
    [
        ({}, {}),
        ({"autoResume": {"enabled": True}}, {"autoResume": True}),
        ({"autoResume": {"enabled": False}}, {"autoResume": False, "pauseWhenIdleSeconds": 0}),
    ],
)
def test_a_pool_never_pauses_an_idle_e2b_sandbox_that_has_refused_to_wake(body, overrides):
    new = NewSandbox.parse(json.dumps({"templateID": "base"} | body).encode())
    request = claim_request("base", claim_options(new, "default", 50))
    given = request.model_dump(include={"auto_resume", "pause_when_idle_seconds"}, exclude_unset=True)
    assert given == overrides


def test_an_e2b_caller_can_see_a_restart_that_has_cost_its_files():
    at = datetime(2030, 1, 2, tzinfo=UTC)
    assert metadata_of(SandboxInfo.model_construct(saved_at=at)) == {}
    restarted = SandboxInfo.model_construct(saved_at=at, restarted_at=at)
    assert metadata_of(restarted) == {"sandfleet.io/restarted-at": at.isoformat()}


def test_the_client_waits_long_enough_to_hear_why_a_sandbox_does_not_wake():
    assert GatewaySettings.model_fields["wake_seconds"].default < SILENCE_SECONDS
