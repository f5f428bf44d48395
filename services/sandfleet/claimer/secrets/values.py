"""How values are sealed, and put into headers. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sandfleet.messages.labels import quoted
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.placeholders import NAMED, PLACEHOLDER, SEALED, placeholder
from sandfleet.resources.keys.sealing import Cipher, Unreadable
from sandfleet.resources.schemas.secret_models import StoredSecret

MAX_FILLED_HEADER_CHARS = 16 << 10
MAX_FILLED_CHARS = 256 << 10

Headers = dict[str, dict[str, str]]


def seal_stored(cipher: Cipher, value: str, reference: str, secret_id: str, version: int) -> str:
    return cipher.seal(value.encode(), "stored", reference, secret_id, str(version))


def seal_literal(cipher: Cipher, value: str) -> str:
    return placeholder(SEALED + cipher.seal(value.encode(), "literal"))


@dataclass
class Filled:
    headers: Headers = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """One for each header that is left out."""


class _Unfilled(Exception):
    """Its text goes on from "the header"."""


def fill(rules: NetworkRules, secrets: Mapping[str, StoredSecret], cipher: Cipher | None) -> Filled:
    """`secrets` are by reference. A header is set whole or not at all, and no value is searched again."""
    filled, room = Filled(), MAX_FILLED_CHARS
    for host, name, text in rules.headers():
        try:
            value = _filled(text, secrets, cipher, min(room, MAX_FILLED_HEADER_CHARS))
        except _Unfilled as problem:
            filled.problems.append(f"the header {name} for {host} {problem}")
        else:
            filled.headers.setdefault(host, {})[name] = value
            room -= len(value)
    return filled


def _filled(text: str, secrets: Mapping[str, StoredSecret], cipher: Cipher | None, room: int) -> str:
    value = ""
    for index, part in enumerate(PLACEHOLDER.split(text)):
        value += _value_of(part, secrets, cipher) if index % 2 else part
        if len(value) > room:
            raise _Unfilled(
                f"is too long with its secrets: a header may have {MAX_FILLED_HEADER_CHARS >> 10} KiB, "
                f"and all together {MAX_FILLED_CHARS >> 10} KiB"
            )
    return value


def _value_of(reference: str, secrets: Mapping[str, StoredSecret], cipher: Cipher | None) -> str:
    if reference.startswith(SEALED):
        try:
            if cipher:
                return cipher.open(reference.removeprefix(SEALED), "literal").decode()
        except Unreadable:
            pass
        raise _Unfilled("has a placeholder that was not sealed for this owner")
    name = reference.removeprefix(NAMED).lower()
    if cipher is None or (stored := secrets.get(name)) is None:
        if any(each.name == name for each in secrets.values()):
            raise _Unfilled(
                f"names the secret {quoted(name)}, which only its randomized placeholder stands for"
            )
        raise _Unfilled(f"needs the secret {quoted(name)}, which does not exist")
    try:
        return cipher.open(stored.sealed, "stored", stored.reference, stored.id, str(stored.version)).decode()
    except Unreadable:
        raise _Unfilled(f"needs the secret {quoted(stored.name)}, which is damaged: update it") from None
