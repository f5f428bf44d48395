"""The decisions of `sandfleet clusters` and `doctor` about connectors."""

from datetime import UTC, datetime, timedelta

import pytest

from sandfleet.cli.observe.doctor import connectors
from sandfleet.resources.fleet.connector import MAX_CERTIFICATES, Credential, Enrolment
from sandfleet.resources.registration import RegistrationError, Request
from sandfleet.resources.registration.connector_credentials import with_certificate
from sandfleet.resources.registration.connector_setup import SETUP_ANNOTATION, wanted_setup

OLD, NEW, NEWEST = (Credential.new() for _ in range(3))


def member(*credentials, links=2, setup=None):
    annotations = Enrolment(True, tuple(each.certificate for each in credentials)).annotations()
    annotations |= {SETUP_ANNOTATION: setup.encode().decode()} if setup else {}
    return {
        "metadata": {"name": "edge", "generation": 1, "annotations": annotations},
        "status": {"connector": {"links": links}},
    }


def test_a_repeat_keeps_each_option_that_it_does_not_give():
    options = {"direct_api": True, "connector_image": "own/image:1", "connector_pull_secret": "pull"}
    first = wanted_setup(Request(context="edge", connector="[2001:db8::1]:443", **options), None)
    present = member(OLD, setup=first)
    assert first.proxy == "sandfleet-connector-server.sandfleet-system.svc:8133"
    assert wanted_setup(Request(context="edge"), present) == first
    changed = wanted_setup(Request(context="edge", direct_api=False, connector_image=""), present)
    assert changed == first.model_copy(update={"carries_api": True, "image": None})
    assert wanted_setup(Request(context="edge", no_connector=True), present) is None
    assert wanted_setup(Request(context="edge"), None) is None
    with pytest.raises(RegistrationError, match="has a connector: give --connector"):
        wanted_setup(Request(context="edge"), member(OLD))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"connector": "hub.example.com"}, "--connector must be a host and a port"),
        ({"connector": "https://me:secret@hub:8132"}, "--connector must be a host and a port"),
        ({"connector": "hub:65536"}, "--connector must be"),
        ({"connector": "$(HOME):1"}, "--connector must be"),
        ({"connector": "hub:1", "connector_proxy": "a/b:1"}, "--connector-proxy must be"),
        ({"connector": "hub:1", "connector_image": "two words"}, "not the name of an image"),
        ({"connector": "hub:1", "connector_pull_secret": "A"}, "not a Secret's name"),
        ({"connector": "hub:1", "no_connector": True}, "does not go with --connector"),
        ({"direct_api": True}, "--direct-api needs --connector"),
    ],
)
def test_a_mistaken_option_is_named(options, said):
    with pytest.raises(RegistrationError, match=said) as failure:
        wanted_setup(Request(context="edge", **options), None)
    assert "me:secret" not in str(failure.value)


def test_a_certificate_is_dropped_only_once_newer_ones_alone_are_in_use():
    listed = Enrolment(True, (OLD.certificate, NEW.certificate, NEWEST.certificate), ("hash",))
    for in_use in ([], ["unlisted"], [OLD.fingerprint], [NEWEST.fingerprint, OLD.fingerprint]):
        assert listed.without_replaced(in_use) == listed
    kept = Enrolment(True, (NEW.certificate, NEWEST.certificate), ("hash",))
    assert listed.without_replaced([NEW.fingerprint]) == kept


def test_rotations_that_nobody_applies_never_push_the_working_certificate_out():
    listed = Enrolment(certificates=("working",))
    for index in range(2 * MAX_CERTIFICATES):
        listed = with_certificate(listed, str(index))
    assert len(listed.certificates) == MAX_CERTIFICATES
    assert (listed.certificates[0], listed.certificates[-1]) == ("working", str(index))


def test_the_doctor_names_each_fault_of_a_connector():
    def found(cluster, server=None, deployed=("connector-server",), days=0):
        now = datetime.now(UTC) + timedelta(days=days)
        return [(f.verdict, f.found) for f in connectors.judge([cluster], server or {}, deployed, now)]

    assert found(member(OLD), NEW.files) == [("ok", "linked: edge")]
    assert found(member(OLD), deployed=()) == [("failed", "there is no connector-server for edge")]
    assert found(member(OLD, links=0)) == [("failed", "the connector of edge has no link")]
    assert found(member(links=0)) == [("warning", "the connector of edge is revoked")]
    assert "rotation of edge is not finished" in found(member(OLD, NEW))[0][1]
    assert "server's rotation is not finished" in found(member(OLD), {"next.crt": NEW.certificate})[0][1]
    assert [" ends on " in text for _, text in found(member(OLD), NEW.files, days=3600)] == [True, True]
