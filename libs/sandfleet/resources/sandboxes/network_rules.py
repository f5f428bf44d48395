"""An owner's network rules as a Sandbox and a snapshot store them. Pure."""

from functools import lru_cache
from typing import NamedTuple

import orjson

from sandfleet.kube import Json
from sandfleet.messages.network import NetworkRules
from sandfleet.resources import names
from sandfleet.resources.sandboxes.firewall import defaults_of

# In place of stored rules that cannot be read.
UNREADABLE = NetworkRules(allow_internet_access=False)
_SIGNATURES = "signatures"


class Signatures(NamedTuple):
    """Each shows that the owner asked for a sandbox's headers."""

    by_owner_key: str = ""
    """It lasts as long as the owner's secrets, in a snapshot too. No header is filled without it."""
    by_lock_key: str = ""
    """It can be checked at once. No header is shown without it, or an owner might send a forged one back."""


def signed_text(rules: NetworkRules, sandbox_id: str) -> str:
    return orjson.dumps([sandbox_id, sorted(rules.headers())]).decode()


def stored_form(rules: NetworkRules, signatures: Signatures | None = None) -> str:
    return orjson.dumps(rules.plain() | ({_SIGNATURES: list(signatures)} if signatures else {})).decode()


def stored_rules_of(sandbox: Json) -> str | None:
    """A Sandbox's own rules, or else its pool's defaults."""
    own: str | None = sandbox["metadata"].get("annotations", {}).get(names.NETWORK_ANNOTATION)
    defaults = defaults_of(sandbox["spec"].get("firewall"))
    return stored_form(defaults) if own is None and defaults else own


def read_rules(stored: str) -> NetworkRules:
    """The result is shared, so it may not be changed."""
    return _read(stored)[0]


def read_signatures(stored: str | None) -> Signatures:
    return _read(stored)[1] if stored else Signatures()


@lru_cache(maxsize=256)
def _read(stored: str) -> tuple[NetworkRules, Signatures]:
    try:
        fields = orjson.loads(stored)
        signatures = Signatures(*map(str, fields.pop(_SIGNATURES, ())))
        return NetworkRules.model_validate(fields), signatures
    except (ValueError, TypeError, AttributeError):
        return UNREADABLE, Signatures()
