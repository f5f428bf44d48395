"""The table of event types against the manual and the services, and the notes that audit events come from."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

from sandfleet.claimer.model.audit_trail import MAX_ACTS, Trail, noted, read_trail, with_trail
from sandfleet.messages.actors import ADMINISTRATOR, OWNER, ActorKind
from sandfleet.messages.event_types import EVENT_TYPES, Act
from sandfleet.messages.streams import Event
from sandfleet.resources.keys.notes import KeyNote
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import AUDIT_ANNOTATION
from sandfleet.runtime.audit.key_directory import KeyDirectory, directory_of
from sandfleet.runtime.audit.log import Entry, share_of
from sandfleet.runtime.telemetry.event_stream import encode_event

ROOT = Path(__file__).parents[2]
KEYS = Keyring(f"k1:{'a' * 32}")


def table_under(heading):
    page = (ROOT / "docs/reference/events.md").read_text()
    section = page.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")][
        heading == "Actors" :
    ]


def words(cell):
    return re.findall(r"`(\w[\w-]*)`", cell)


def test_the_manual_has_each_type_with_its_severity_and_each_actor():
    listed = {
        (*words(service), kind): severity
        for service, severity, kinds in table_under("Types")
        for kind in words(kinds)
    }
    assert listed == EVENT_TYPES
    assert [kind for row in table_under("Audit events") for kind in words(row[0])] == list(Act)
    assert [kind for row in table_under("Actors") for kind in words(row[0])] == list(ActorKind)


def test_each_type_that_a_service_names_in_an_emit_is_in_the_table():
    emitted = {
        (path.relative_to(ROOT).parts[2].replace("_", "-"), kind)
        for path in (ROOT / "services/sandfleet").glob("*/**/*.py")
        for kind in re.findall(r'emit(?:_now)?\(\s*(?:\w+,\s*)?"([a-z]+(?:_[a-z]+)*)",', path.read_text())
    }
    assert len(emitted) > 60
    assert emitted - EVENT_TYPES.keys() == set()


def test_an_event_is_encoded_as_its_model_would_be():
    about = {"owner": "alice", "claim": "job", "pool": None, "no_such_field": "x"}
    body = encode_event("1", "claimer", "claimed", "info", datetime.now(UTC), "got it", about)
    assert json.loads(body) == Event.model_validate_json(body).plain()
    assert json.loads(body)["subject"] == "job"


def test_a_trail_counts_only_unchanged_and_on_its_own_object():
    trail = Trail(claimed_by=ADMINISTRATOR, acts=(noted(Act.PAUSED, OWNER, "paused", 1.5),))
    signed = with_trail({}, trail, KEYS, "k1", "uid-1")["metadata"]["annotations"][AUDIT_ANNOTATION]

    assert read_trail(signed, KEYS, "uid-1") == trail
    assert read_trail(signed, KEYS, "uid-2") is None
    for edited in (signed.replace("owner", "timer"), "k2" + signed[2:], "k2..{}", "", "k1.\u00e9.{}"):
        assert read_trail(edited, KEYS, "uid-1") is None


def test_an_owners_share_holds_none_of_the_administrators_acts():
    def counts(act, **about):
        subject = Entry("id", act, OWNER, 0, "", {"owner": "alice", **about}).subject
        return re.fullmatch(re.escape(share_of("alice")).replace(r"\*", "[^.]+"), subject) is not None

    assert counts(Act.CLAIMED, namespace="default", sandbox="box") and counts(Act.SECRET_UPDATED)
    assert counts(Act.POLICY_CHANGED, namespace="default")
    assert not counts(Act.POLICY_CHANGED) and not counts(Act.KEY_REVOKED, namespace="default")


def test_notes_of_other_keys_reach_the_claimer_and_admit_nobody():
    values = {
        "notes": '{"1": {"object": "NatsPassword/alice", "owner": "alice", "isRevoked": true, "at": 5}}'
    }
    directory = KeyDirectory.model_validate_json(directory_of(values).encode())
    assert directory.notes == {
        "1": KeyNote(object="NatsPassword/alice", owner="alice", is_revoked=True, at=5)
    }
    assert directory.valid == {} and directory.version != directory_of({}).version


def test_a_full_trail_drops_changes_of_times_before_any_other_act():
    pause = noted(Act.PAUSED, OWNER, "paused", 0)
    extensions = [noted(Act.TIMES_CHANGED, OWNER, "", at) for at in range(100)]
    assert Trail().keeping([pause, *extensions]).acts == (pause, *extensions[-MAX_ACTS + 1 :])
