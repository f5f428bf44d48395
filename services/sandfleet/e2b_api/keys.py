"""From an API key to its owner and namespace."""

import time
from collections.abc import Awaitable

from sandfleet.e2b_api.errors import ApiError
from sandfleet.e2b_api.templates.upload_links import UploadLink, not_issued
from sandfleet.kube import Kube
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.keys.api_keys import ApiKey, hash_of, read_keys
from sandfleet.resources.keys.cached import CachedKeys


class Keys:
    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._known = CachedKeys(lambda: read_keys(hub, system_namespace))

    async def admit(self, key: str) -> tuple[str, ApiKey]:
        """Returns the key's hash, and what is stored under it."""
        key_hash = hash_of(key)
        if key_hash and (found := await _checked(self._known.named(key_hash))):
            return found
        raise ApiError(401, "X-API-KEY is missing or is not a key; `sandfleet keys create` makes one")

    async def admit_upload(self, link: UploadLink) -> tuple[str, ApiKey]:
        """The same for the key to whose holder the link was given."""
        found = await _checked(self._known.starting_with(link.key_id))
        if not found:
            raise not_issued()
        link.check(found[0], time.time())
        return found


async def _checked(look_up: Awaitable[tuple[str, ApiKey] | None]) -> tuple[str, ApiKey] | None:
    try:
        return await look_up
    except SandfleetError as error:
        raise ApiError(503, error.message, may_retry=True) from None
