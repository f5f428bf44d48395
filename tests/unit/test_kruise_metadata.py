import json

import pytest

from sandfleet.client.claiming import claim_request
from sandfleet.e2b_api.bodies import NewSandbox
from sandfleet.e2b_api.creating import claim_options
from sandfleet.e2b_api.errors import ApiError


def request_for(keys, **body):
    metadata = {f"e2b.agents.kruise.io/{key}": value for key, value in keys.items()} | {"image": "a note"}
    new = NewSandbox.parse(json.dumps({"templateID": "base", "metadata": metadata, **body}).encode())
    return claim_request("base", claim_options(new, "default", 50)).plain()


@pytest.mark.parametrize(
    ("key", "value", "option", "expected"),
    [
        ("image", "python:3.13", "image", "python:3.13"),
        ("claim-timeout-seconds", "120", "timeoutSeconds", 120),
        ("claim-timeout-seconds", "0", "timeoutSeconds", 50),
        ("wait-ready-timeout-seconds", "7", "waitReadyTimeoutSeconds", 7),
        ("create-on-no-stock", "true", "createOnNoStock", True),
        ("reserve-failed-sandbox", "true", "reserveFailedSandbox", True),
        ("skip-init-runtime", "true", "skipInitRuntime", True),
    ],
)
def test_a_key_that_matches_an_option_of_a_claim_sets_it(key, value, option, expected):
    assert request_for({key: value}).get(option) == expected


def test_its_volume_is_mounted_beside_those_of_the_request():
    keys = {"csi-volume-name": "data", "csi-mount-point": "/data"}
    mounts = request_for(keys, volumeMounts=[{"name": "own", "path": "/own"}])["dynamicVolumesMount"]
    assert [(each["pvName"], each["mountPath"]) for each in mounts] == [("own", "/own"), ("data", "/data")]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("never-timeout", "true"),
        ("cpu-limit", "1"),
        ("csi-subpath", "a"),
        ("Image", "python"),
        ("csi-volume-name", "alone"),
        ("create-on-no-stock", "yes"),
        ("claim-timeout-seconds", "601"),
        ("claim-timeout-seconds", "-1"),
    ],
)
def test_any_other_key_or_value_is_refused_by_name(key, value):
    with pytest.raises(ApiError, match=f"e2b.agents.kruise.io/{key}") as refusal:
        request_for({key: value})
    assert refusal.value.status == 400
