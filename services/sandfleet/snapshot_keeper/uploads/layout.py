"""Where uploads are in the store. Their names say all about them, so one listing finds an owner's.

An upload is numbered parts, and then an empty object whose time says when the upload was last used.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from sandfleet.messages.uploads import part_count

COMPLETE = "complete"
_GROUP = re.compile(r"uploads\.(?P<owner>[A-Za-z0-9_-]+)\.(?P<hub>[0-9a-f]{12})")
_OBJECT = re.compile(rf"([0-9a-f]{{64}})\.([A-Za-z0-9_-]+)\.([0-9]+)\.([0-9]+|{COMPLETE})")


@dataclass(eq=False, slots=True)
class Upload:
    """One sending of an archive."""

    hash: str
    id: str
    size_bytes: int
    used_at: float = 0
    parts: set[int] = field(default_factory=set)
    """The numbers of those that are durable."""
    marked_at: float | None = None
    """When it was last marked as complete. None if it is unfinished, or has been replaced."""
    is_read: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.hash, self.id

    @property
    def has_every_part(self) -> bool:
        return len(self.parts) == part_count(self.size_bytes)

    def name(self, part: int | str) -> str:
        return f"{self.hash}.{self.id}.{self.size_bytes}.{part}"


def group_of(owner: str, hub_mark: str) -> str:
    return f"uploads.{owner}.{hub_mark}"


def owner_of(group: str, hub_mark: str) -> str | None:
    """Whose uploads a group holds, if it holds uploads of this hub."""
    match = _GROUP.fullmatch(group)
    return match["owner"] if match and match["hub"] == hub_mark else None


def uploads_in(written_at: Mapping[str, float]) -> list[Upload]:
    """The uploads that the objects of a group make up, given each one's name and time."""
    found: dict[tuple[str, str, str], Upload] = {}
    for name, at in written_at.items():
        if match := _OBJECT.fullmatch(name):
            files_hash, upload_id, size, part = match.groups()
            upload = found.setdefault((files_hash, upload_id, size), Upload(files_hash, upload_id, int(size)))
            upload.used_at = max(upload.used_at, at)
            if part == COMPLETE:
                upload.marked_at = at
            else:
                upload.parts.add(int(part))
    return list(found.values())
