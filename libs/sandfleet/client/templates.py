"""The calls that build and manage an owner's templates."""

from collections.abc import AsyncIterable

from sandfleet.client.link import Link
from sandfleet.client.uploads import has_upload, send_upload


class AsyncTemplates:
    """The calls that build and manage the owner's templates."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def has_upload(self, files_hash: str) -> bool:
        """Returns whether the owner has a complete upload under `files_hash`."""
        return await has_upload(self._link, files_hash)

    async def upload(self, files_hash: str, size_bytes: int, chunks: AsyncIterable[bytes]) -> None:
        """Stores the `chunks` of a tar archive of `size_bytes`, for the COPY steps with this `files_hash`.

        Raises `quota_exceeded`, and `invalid` if the chunks have another size.
        """
        await send_upload(self._link, files_hash, size_bytes, chunks)
