"""kubelet-api's pure decisions."""

from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from sandfleet.kube import HUB
from sandfleet.kube.errors import error_for
from sandfleet.kube.refusals import Refusal
from sandfleet.kube.resource import NODES
from sandfleet.kubelet_api.callers import caller_of
from sandfleet.kubelet_api.calls import read_call
from sandfleet.kubelet_api.nodes import Node
from sandfleet.kubelet_api.relay import handshake_alone, refusal_for
from sandfleet.kubelet_api.settings import KubeletApiSettings
from sandfleet.reflector.fields import new_object
from sandfleet.resources.fleet.origin import Origin, marked


@pytest.mark.parametrize(
    ("path", "query", "target"),
    [
        (
            "/containerLogs/a/web/main",
            "follow=true&tailLines=3",
            "log?container=main&follow=true&tailLines=3",
        ),
        ("/containerLogs/a/web/main", "container=other&insecureSkipTLSVerifyBackend=1", "log?container=main"),
        ("/exec/a/web/main", "command=ls&input=1&tty=1", "exec?container=main&command=ls&stdin=1&tty=1"),
        ("/attach/a/web/main", "command=ls&output=1&error=1", "attach?container=main&stdout=1&stderr=1"),
        ("/portForward/a/web", "port=80,81", "portforward?ports=80%2C81"),
        ("/portForward/a/web", "", "portforward"),
    ],
)
def test_a_call_is_translated_and_gains_no_option(path, query, target):
    assert read_call("GET", path, query).target_in("mirror") == f"/api/v1/namespaces/mirror/pods/web/{target}"


@given(st.lists(st.binary()))
def test_a_command_arrives_byte_for_byte(command):
    call = read_call("POST", "/exec/a/web/main", urlencode([("command", word) for word in command]))
    sent = parse_qsl(urlsplit(call.target_in("mirror")).query, keep_blank_values=True, encoding="latin-1")
    assert sent == [("container", "main"), *(("command", word.decode("latin-1")) for word in command)]


@pytest.mark.parametrize(
    ("method", "path", "code"),
    [
        ("GET", "/metrics/resource", 404),
        ("POST", "/run/a/web/main", 404),
        ("GET", "/containerLogs/a/web", 404),
        ("GET", "/containerLogs/a/web/main/more", 404),
        ("POST", "/containerLogs/a/web/main", 405),
        ("GET", "/containerLogs/../web/main", 400),
        ("GET", "/containerLogs/a/web%2Fproxy/main", 400),
        ("GET", "/containerLogs/a//main", 400),
        ("GET", "/exec/a/web/", 400),
    ],
)
def test_any_other_request_is_refused(method, path, code):
    with pytest.raises(Refusal) as refused:
        read_call(method, path, "")
    assert refused.value.code == code


def test_a_caller_is_its_certificates_name_and_organisations():
    subject = [[("organizationName", "a"), ("organizationName", "b")], [("commonName", "me")]]
    assert caller_of({"subject": subject}) == ("me", ["a", "b", "system:authenticated"])
    assert [caller_of(each) for each in (None, {}, {"subject": subject[:1]})] == [None] * 3


def test_a_member_can_neither_redirect_the_hub_nor_set_its_headers():
    assert [refusal_for("a", error_for(status, b"")).code for status in (200, 302, 401, 404)] == [502] * 4
    head = b"HTTP/1.1 101 OK\r\nUpgrade: SPDY/3.1\nSet-Cookie: a\r\nx-stream-protocol-version: v4\r\n\r\n"
    kept = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: SPDY/3.1\r\nx-stream-protocol-version: v4\r\n\r\n"
    assert handshake_alone(head) == kept


def test_only_the_reflectors_node_of_a_member_is_virtual():
    def member_of(name, marks):
        fields = marks | {"metadata/uid": "u", "metadata/resourceVersion": "1"}
        return Node.read(HUB, new_object(NODES, "Node", "", name, fields)).member

    marks = marked(Origin("edge", "node", "", "edge", ""), "hub-id", {}, {}, None)
    assert member_of("virtual-edge", marks) == "edge"
    assert member_of("worker", marks) is None
    assert member_of("virtual-edge", {"metadata/labels": {"liqo.io/type": "virtual-node"}}) is None


@pytest.mark.parametrize(
    "given",
    [{"listen": ":10250"}, {"listen": "0.0.0.0:1"}, {"listen": "[::1]:0"}, {"advertise_ip": "a.test"}],
)
def test_it_does_not_start_without_an_address_for_the_nodes(given):
    with pytest.raises(ValidationError):
        KubeletApiSettings(**given)
