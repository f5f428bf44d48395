"""The calls that manage an owner's secrets."""

import uuid
from collections.abc import Callable, Mapping

from sandfleet.client.blocking import blocking
from sandfleet.client.link import Link
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.secrets import (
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


class AsyncSecrets:
    """An owner's secrets, which a sandbox's firewall adds to HTTPS requests. No call returns a value."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def create(
        self,
        name: str,
        value: str,
        *,
        metadata: Mapping[str, str] | None = None,
        randomized_placeholder: bool = False,
    ) -> SecretInfo:
        """Stores `value` under `name`, with `metadata` that is not secret, and returns the secret.

        Its `placeholder` stands for it in a header. With `randomized_placeholder` that cannot be guessed.
        Raises `conflict` if the name is taken, and `quota_exceeded`.
        """
        fields = {"name": name, "randomizedPlaceholder": randomized_placeholder, **_version(value, metadata)}
        return (await self._link.ask("create-secret", CreateSecretRequest.check(fields), SecretReply)).secret

    async def update(
        self, secret: str, value: str, *, metadata: Mapping[str, str] | None = None
    ) -> SecretInfo:
        """Gives the `secret` with this name or id a new `value`, in running sandboxes too, and returns it.

        `metadata` replaces what it had. Raises `not_found` and `quota_exceeded`.
        """
        request = UpdateSecretRequest.check({"secret": secret, **_version(value, metadata)})
        return (await self._link.ask("update-secret", request, SecretReply)).secret

    async def get(self, secret: str) -> SecretInfo:
        """Returns the `secret` with this name or id. Raises `not_found`."""
        return (await self._link.ask("secret", SecretRequest.check({"secret": secret}), SecretReply)).secret

    async def delete(self, secret: str) -> SecretInfo:
        """Deletes the `secret` with this name or id, and returns it. Raises `not_found`.

        Running sandboxes no longer get the headers that need it.
        """
        found = await self.get(secret)
        try:  # By its id, so that a late copy of the request spares a new secret of that name.
            await self._link.ask("delete-secret", SecretRequest(secret=found.id), SecretReply)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:  # The first answer may have been lost.
                raise
        return found

    async def seal(self, value: str) -> str:
        """Returns a placeholder that holds `value` encrypted, for this owner alone. It cannot be revoked.

        Claims and forks do this themselves for a header's value that has no placeholder.
        """
        return (await self._link.ask("seal", SealRequest.check({"values": [value]}), SealReply)).placeholders[
            0
        ]

    async def list(self) -> list[SecretInfo]:
        """Returns all of the owner's secrets, in order of name."""
        pages = self._link.pages("secrets", SecretsRequest(), SecretsReply)
        return [secret async for page in pages for secret in page.secrets]


class Secrets:
    """Like `AsyncSecrets`."""

    def __init__(self, run: Callable[..., object], secrets: AsyncSecrets) -> None:
        self._run = run
        self._async = secrets

    create = blocking(AsyncSecrets.create)
    update = blocking(AsyncSecrets.update)
    get = blocking(AsyncSecrets.get)
    delete = blocking(AsyncSecrets.delete)
    seal = blocking(AsyncSecrets.seal)
    list = blocking(AsyncSecrets.list)


def _version(value: str, metadata: Mapping[str, str] | None) -> dict[str, object]:
    notes = dict(metadata) if isinstance(metadata, Mapping) else metadata
    return {"value": value, "metadata": notes, "requestId": uuid.uuid4().hex}
