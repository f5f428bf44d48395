"""A claim's options for its ports, and the host that a server on loopback is asked for."""

import pytest
from multidict import CIMultiDict

from sandfleet.envd.pod import AGENT_PORT, INTERPRETER_PORT
from sandfleet.gateway.hosts import LocalView
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.ports import AGENT_PORTS
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources import names
from sandfleet.resources.sandboxes.ports import PortOptions, port_annotations, read_port_options


def request(**fields):
    return ClaimRequest.check({"id": "a", "pool": "p", **fields})


@pytest.mark.parametrize("mask", ["localhost:${PORT}", "${PORT}-app.example.com", "[::1]:80", "10.0.0.1"])
def test_options_come_back_from_the_annotations(mask):
    annotations = port_annotations(request(maskRequestHost=mask, httpsPorts=[9, 443, 9], previews="public"))
    assert read_port_options(annotations) == PortOptions(mask, [9, 443], True)


@pytest.mark.parametrize(
    "mask", ["", "a\n", "a b", "a/b", "é.test", "a:65536", "a:1${PORT}", "${HOST}", "a" * 256]
)
def test_a_mask_that_is_no_host_is_refused_and_never_read_back(mask):
    with pytest.raises(SandfleetError, match="maskRequestHost"):
        request(maskRequestHost=mask)
    assert read_port_options({names.MASK_HOST_ANNOTATION: mask}).mask_request_host is None


@pytest.mark.parametrize("ports", [[0], [65536], ["443"], [True], [AGENT_PORT], list(range(1, 130))])
def test_bad_https_ports_are_refused(ports):
    assert AGENT_PORTS == (AGENT_PORT, INTERPRETER_PORT)
    with pytest.raises(SandfleetError, match="httpsPorts"):
        request(httpsPorts=ports)


def test_a_plain_claim_writes_nothing_and_earlier_previews_keep_their_loopback_private():
    assert port_annotations(request()) == {}
    assert read_port_options({}).expose_localhost_ports is None
    assert read_port_options({names.PREVIEWS_ANNOTATION: "public"}).expose_localhost_ports is False


@pytest.mark.parametrize(
    ("origin", "seen"),
    [
        ("https://gateway.test", "http://localhost:5173"),
        ("https://gateway.test.other.test", "https://gateway.test.other.test"),
        ("null", "null"),
    ],
)
def test_only_a_previews_own_origin_becomes_a_local_one(origin, seen):
    view = LocalView("http", 5173, "/sandboxes/a/5173")
    sent = {"Host": "gateway.test", "Origin": origin, "X-Forwarded-Proto": "https", "X-Forwarded-Host": "b"}
    headers = CIMultiDict(sent)
    view.rewrite_request(headers)
    assert dict(headers) == {
        "Host": "localhost:5173",
        "Origin": seen,
        "X-Forwarded-Proto": "http",
        "X-Original-Host": "gateway.test",
    }
    answer = CIMultiDict({"Location": "http://localhost:5173/next?a=b"})
    view.rewrite_answer(answer)
    assert answer["Location"] == "https://gateway.test/sandboxes/a/5173/next?a=b"


@pytest.mark.parametrize(
    ("port", "name", "sent", "seen"),
    [
        (5000, "Location", "http://127.0.0.1:5000/a", "http://preview.test/a"),
        (5000, "Location", "http://[::1]:5000?a", "http://preview.test?a"),
        (80, "Location", "http://localhost/a/", "http://preview.test/a/"),
        (5000, "Location", "http://localhost/a/", None),
        (5000, "Location", "http://localhost:50001/", None),
        (80, "Location", "http://localhost.other.test/", None),
        (5000, "Set-Cookie", "a=b; Domain=localhost; Path=/", "a=b; Path=/"),
        (5000, "Set-Cookie", "a=b;domain=.localhost", "a=b"),
        (5000, "Set-Cookie", "a=b; Domain=localhost.other.test", None),
    ],
)
def test_redirects_and_cookies_for_the_server_itself_are_for_the_preview(port, name, sent, seen):
    view, answer = LocalView("http", port, ""), CIMultiDict([(name, sent), ("Set-Cookie", "other=kept")])
    view.rewrite_request(CIMultiDict(Host="preview.test"))
    view.rewrite_answer(answer)
    assert list(answer.items()) == [(name, seen or sent), ("Set-Cookie", "other=kept")]
