import hashlib
import hmac
import re

import pytest

from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.sandbox import sandbox_id

OLD, NEW = f"k1:{'a' * 32}", f"k2:{'b' * 32}"


def test_g11_ids_tokens_and_locks_are_the_same_in_every_release():
    def mac(text):
        return hmac.new(b"a" * 32, text, hashlib.sha256).hexdigest()[:40]

    assert sandbox_id("hub", "uid") == "ve55lhsytgnfhiobehar"
    assert Keyring(OLD).token("id", "k1") == "id.k1." + mac(b"token\0id")
    lock = "k1.nonce.digest." + mac(b"lock\0id\0alice\0job\0nonce\0digest")
    assert Keyring(OLD).read_lock(lock, "id", "alice", "job").digest == "digest"


def test_an_id_is_dns_safe_and_differs_between_clusters():
    ids = {sandbox_id(cluster, "uid") for cluster in ("hub", "member-1")}
    assert [bool(re.fullmatch("[a-z2-7]{20}", each)) for each in ids] == [True, True]


def test_a_lock_holds_only_for_its_sandbox_owner_and_claim_and_while_its_key_is_kept():
    lock = Keyring(OLD).lock("id", "alice", "job", "digest")
    assert Keyring(f"{NEW}, {OLD}").read_lock(lock, "id", "alice", "job").key_id == "k1"
    for other in (("other", "alice", "job"), ("id", "bob", "job"), ("id", "alice", "other")):
        assert Keyring(OLD).read_lock(lock, *other) is None
    assert Keyring(OLD).read_lock(lock.replace("digest", "other"), "id", "alice", "job") is None
    assert Keyring(NEW).read_lock(lock, "id", "alice", "job") is None
    assert Keyring(f"{NEW},{OLD}").lock("id", "alice", "job", "digest").startswith("k2.")


@pytest.mark.parametrize("text", ["", "k1:short", "a" * 64, f"{OLD},{OLD}", f"k.1:{'a' * 32}"])
def test_weak_or_ambiguous_keys_are_refused(text):
    with pytest.raises(ValueError, match="id:secret"):
        Keyring(text)
