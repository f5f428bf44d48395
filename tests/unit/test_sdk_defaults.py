"""A request to keep memory is refused, unless the SDK sends it unasked."""

import json
from contextlib import nullcontext

import pytest

from sandfleet.e2b_api.bodies import KeepingNoMemory, NewSandbox
from sandfleet.e2b_api.errors import ApiError


@pytest.mark.parametrize(
    ("user_agent", "may_pause", "may_create"),
    [
        ("e2b-python-sdk/2.31.0", True, True),
        ("e2b-js-sdk/2.41.9", True, True),
        ("e2b-python-sdk/2.42.0", True, False),
        ("e2b-js-sdk/2.49.0 e2b-cli/2.19.0", True, False),
        ("e2b-js-sdk/2.51.0", False, False),
        ("e2b-python-sdk/2.100.0", False, False),
        ("e2b-python-sdk/3.0.0", False, False),
        ("e2b-python-sdk/2." + "9" * 5000, False, False),
        ("curl/1.0", False, False),
        ("", False, False),
    ],
    ids=lambda value: str(value)[:32],
)
def test_only_an_sdk_that_asks_for_memory_by_default_may_do_so(user_agent, may_pause, may_create):
    for kind, fields, is_taken in [
        (KeepingNoMemory, {"memory": True}, may_pause),
        (NewSandbox, {"templateID": "base", "autoPause": True, "autoPauseMemory": True}, may_create),
    ]:
        with nullcontext() if is_taken else pytest.raises(ApiError, match="emory=true"):
            kind.parse(json.dumps(fields).encode(), user_agent)


@pytest.mark.parametrize("body", [b"[]", b"1", b'{"memory": "yes"}'])
def test_an_older_sdks_bad_body_is_still_refused(body):
    with pytest.raises(ApiError):
        KeepingNoMemory.parse(body, "e2b-js-sdk/2.49.0")
