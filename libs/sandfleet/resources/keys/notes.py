"""What commands have done to the keys that no service may list, for their audit events.

The notes are an entry of the API keys' Secret, whose readers pass them on. They hold names alone.
"""

import secrets
import time
from collections.abc import Iterable

from pydantic import TypeAdapter, ValidationError

from sandfleet.kube import Kube
from sandfleet.messages.base import Model
from sandfleet.resources.keys.api_keys import API_KEYS, NOTES
from sandfleet.resources.keys.generated import Values, change_secret

MAX_NOTES = 200


class KeyNote(Model):
    object: str
    """Such as `SigningKey/k1`."""
    owner: str | None = None
    is_revoked: bool = False
    at: float


_NOTES = TypeAdapter(dict[str, KeyNote])


def notes_in(values: Values) -> dict[str, KeyNote]:
    """By their ids, oldest first."""
    try:
        return _NOTES.validate_json(values.get(NOTES, "{}"))
    except ValidationError:
        return {}


async def note_keys(
    hub: Kube,
    system_namespace: str,
    kind: str,
    *,
    created: Iterable[str] = (),
    revoked: Iterable[str] = (),
    of_owners: bool = False,
) -> None:
    """Takes the keys' names, which with `of_owners` are those of their owners."""
    new = {
        secrets.token_hex(8): KeyNote(
            object=f"{kind}/{name}", owner=name if of_owners else None, is_revoked=is_revoked, at=time.time()
        )
        for names, is_revoked in ((revoked, True), (created, False))
        for name in names
    }

    def with_them(values: Values) -> Values:
        latest = dict(list((notes_in(values) | new).items())[-MAX_NOTES:])
        return values | {NOTES: _NOTES.dump_json(latest, by_alias=True).decode()}

    if new:
        await change_secret(hub, system_namespace, API_KEYS, with_them)
