"""The verbs about secrets. They ask the API server, so each sees what any replica has answered before."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.secrets.store import ByName, SecretStore
from sandfleet.claimer.secrets.values import seal_literal, seal_stored
from sandfleet.claimer.state.owners import Owners
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.placeholders import NAMED, placeholder
from sandfleet.messages.secrets import (
    ID_PREFIX,
    RANDOMIZED_PREFIX,
    CreateSecretRequest,
    SealReply,
    SealRequest,
    SecretInfo,
    SecretReply,
    SecretRequest,
    SecretsReply,
    SecretsRequest,
    UpdateSecretRequest,
)
from sandfleet.resources.keys.sealing import Cipher
from sandfleet.resources.schemas.secret_models import StoredSecret

REMEMBERED_UPDATES = 8


@dataclass(eq=False)
class SecretOperations:
    store: SecretStore
    owners: Owners
    now: Callable[[], float]

    async def create(self, owner: str, request: CreateSecretRequest) -> SecretReply:
        self.owners.policy(owner).check_admitted(owner)
        name, now = request.name, format_precise_time(self.now())
        secret_id = ID_PREFIX + _hash(owner, name, request.request_id)[:24]
        reference = RANDOMIZED_PREFIX + secrets.token_hex(16) if request.randomized_placeholder else name

        def add(stored: ByName, cipher: Cipher) -> StoredSecret:
            sealed = seal_stored(cipher, request.value, reference, secret_id, 1)
            new = StoredSecret(
                id=secret_id,
                name=name,
                version=1,
                sealed=sealed,
                reference=reference,
                notes=request.metadata,
                created_at=now,
                updated_at=now,
            )
            if stored.setdefault(name, new).id != secret_id:
                raise SandfleetError(Code.CONFLICT, f"{owner} has a secret {name} already: update it")
            return stored[name]

        return _reply(await self.store.change(owner, add))

    async def update(self, owner: str, request: UpdateSecretRequest) -> SecretReply:
        self.owners.policy(owner).check_admitted(owner)
        mark = _hash(owner, "update", request.request_id)[:12]

        def replace(stored: ByName, cipher: Cipher) -> StoredSecret:
            old = _find(owner, stored, request.secret)
            if mark not in old.requests:
                changes = {
                    "version": old.version + 1,
                    "sealed": seal_stored(cipher, request.value, old.reference, old.id, old.version + 1),
                    "notes": old.notes if request.metadata is None else request.metadata,
                    "updated_at": format_precise_time(self.now()),
                    "requests": [*old.requests, mark][-REMEMBERED_UPDATES:],
                }
                stored[old.name] = old.model_copy(update=changes)
            return stored[old.name]

        _find(owner, await self._stored(owner), request.secret)  # So that a mistake makes no set.
        return _reply(await self.store.change(owner, replace))

    async def get(self, owner: str, request: SecretRequest) -> SecretReply:
        return _reply(_find(owner, await self._stored(owner), request.secret))

    async def list_secrets(self, owner: str, request: SecretsRequest) -> SecretsReply:
        stored = await self._stored(owner)
        later = sorted(name for name in stored if name > request.page_token)
        return SecretsReply(
            secrets=[_describe(stored[name]) for name in later[: request.limit]],
            next_page_token=later[request.limit - 1] if len(later) > request.limit else None,
        )

    async def delete(self, owner: str, request: SecretRequest) -> SecretReply:
        found = _find(owner, await self._stored(owner), request.secret)
        await self.store.change(owner, lambda stored, _: stored.pop(_find(owner, stored, found.id).name))
        return _reply(found)

    async def seal(self, owner: str, request: SealRequest) -> SealReply:
        self.owners.policy(owner).check_admitted(owner)
        cipher = await self.store.cipher(await self.store.ensure(owner), owner)
        return SealReply(placeholders=[seal_literal(cipher, value) for value in request.values])

    async def _stored(self, owner: str) -> ByName:
        found = await self.store.live(owner)
        return found.by_name() if found else {}


def _hash(owner: str, subject: str, request_id: str | None) -> str:
    return hashlib.sha256(f"{owner}/{subject}/{request_id or secrets.token_hex(16)}".encode()).hexdigest()


def _find(owner: str, stored: ByName, reference: str) -> StoredSecret:
    found = stored.get(reference) or next((each for each in stored.values() if each.id == reference), None)
    if found is None:
        raise SandfleetError(Code.NOT_FOUND, f"{owner} has no secret with that name or id")
    return found


def _reply(stored: StoredSecret) -> SecretReply:
    return SecretReply(secret=_describe(stored))


def _describe(stored: StoredSecret) -> SecretInfo:
    return SecretInfo.model_validate(
        stored.model_dump(include={"id", "name", "version", "created_at", "updated_at"})
        | {"placeholder": placeholder(NAMED + stored.reference), "metadata": stored.notes}
        | {"randomizedPlaceholder": stored.reference != stored.name}
    )
