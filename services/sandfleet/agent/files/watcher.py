"""The changes in one folder, from inotify, kept until they are fetched."""

import asyncio
import errno
import os
from pathlib import Path

from asyncinotify import Event, Inotify, Mask, Watch

from sandfleet.agent.files import drafts
from sandfleet.agent.files.entries import entry_if_present, require_directory
from sandfleet.agent.http.errors import Failure, as_failure, invalid, valid_text
from sandfleet.agent.http.json_fields import Json

MAX_UNFETCHED_EVENTS = 10_000
MAX_FOLDERS = 10_000
NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "ceph", "9p", "fuse"}
_TYPES = {
    Mask.CREATE: "EVENT_TYPE_CREATE",
    Mask.MOVED_TO: "EVENT_TYPE_CREATE",
    Mask.MODIFY: "EVENT_TYPE_WRITE",
    Mask.DELETE: "EVENT_TYPE_REMOVE",
    Mask.MOVED_FROM: "EVENT_TYPE_RENAME",
    Mask.ATTRIB: "EVENT_TYPE_CHMOD",
}
# What a draft's renaming means for the file whose name it takes.
_WRITES = {drafts.NEW: (Mask.CREATE, Mask.MODIFY), drafts.REPLACEMENT: (Mask.MODIFY,)}
_WATCHED = Mask(sum(_TYPES)) | Mask.MOVE_SELF | Mask.ONLYDIR | Mask.EXCL_UNLINK


def check_watchable(root: Path, *, allow_network: bool) -> None:
    require_directory(root)
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    if not allow_network and is_network_mount(root.stat().st_dev, mounts):
        raise invalid(f"{root} is on a network mount, whose remote changes go unseen; see allowNetworkMounts")


def is_network_mount(device: int, mountinfo: str) -> bool:
    return any(
        line.split()[2] == f"{os.major(device)}:{os.minor(device)}"
        and line.partition(" - ")[2].split()[0].partition(".")[0] in NETWORK_FILE_SYSTEMS
        for line in mountinfo.split("\n")
        if line
    )


class Watcher:
    """Collects one folder's events until a caller fetches them."""

    def __init__(self, root: Path, *, recursive: bool, include_entry: bool) -> None:
        self._root = root
        self._recursive = recursive
        self._include_entry = include_entry
        self._folders: dict[Watch, Path] = {}  # From the root.
        self._events: list[Json] = []
        self._renamed_drafts: dict[int, str] = {}  # Their kinds, by the cookie of the renaming.
        self._failure: Failure | None = None
        self._has_news = asyncio.Event()
        self._started = asyncio.Event()

    async def run(self) -> None:
        """Until it is cancelled, or cannot go on without missing changes."""
        try:
            with Inotify() as inotify:
                await self._watch(inotify, Path(), announce=False)
                self._started.set()
                async for event in inotify:
                    await self._handle(inotify, event)
        except (Failure, OSError) as error:
            self._failure = as_failure(error)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EMFILE):
                self._failure = Failure("resource_exhausted", "the node's limit on inotify is reached")
            self._has_news.set()
        finally:
            self._started.set()

    async def wait_started(self) -> None:
        await self._started.wait()
        if self._failure:
            raise self._failure

    async def wait_for_events(self) -> None:
        await self._has_news.wait()

    def fetch(self) -> list[Json]:
        """The events since the last call. A failure is raised once those before it are fetched."""
        events, self._events = self._events, []
        if not self._failure:
            self._has_news.clear()
        elif not events:
            raise self._failure
        return events

    async def _handle(self, inotify: Inotify, event: Event) -> None:
        if Mask.Q_OVERFLOW in event.mask:
            raise Failure("resource_exhausted", f"{self._root} changes too fast to be watched")
        if not event.watch or (folder := self._folders.get(event.watch)) is None:
            return
        if not event.name:
            if folder == Path() and event.mask & (Mask.IGNORED | Mask.MOVE_SELF):
                raise Failure("not_found", f"{self._root} was removed or moved")
            if Mask.IGNORED in event.mask:
                del self._folders[event.watch]
            return
        if draft := drafts.kind_of_draft(str(event.name)):
            if Mask.MOVED_FROM in event.mask and len(self._renamed_drafts) < MAX_UNFETCHED_EVENTS:
                self._renamed_drafts[event.cookie] = draft
            return
        name = folder / event.name
        writes = _WRITES.get(self._renamed_drafts.pop(event.cookie, ""))
        for mask in writes or (mask for mask in _TYPES if mask in event.mask):
            await self._record(name, _TYPES[mask])
        if self._recursive and Mask.ISDIR in event.mask:
            if event.mask & (Mask.CREATE | Mask.MOVED_TO):
                await self._watch(inotify, name, announce=Mask.CREATE in event.mask)
            elif Mask.MOVED_FROM in event.mask:
                self._folders = {
                    w: path for w, path in self._folders.items() if not path.is_relative_to(name)
                }

    async def _watch(self, inotify: Inotify, top: Path, *, announce: bool) -> None:
        """A new folder may have been filled before its watch began, so `announce` reports what it holds."""
        folders = [top]
        while folders:
            folder = folders.pop()
            if len(self._folders) >= MAX_FOLDERS:
                raise Failure("resource_exhausted", f"{self._root} has over {MAX_FOLDERS} folders to watch")
            try:
                self._folders[inotify.add_watch(self._root / folder, _WATCHED)] = folder
                children = await asyncio.to_thread(_children, self._root / folder) if self._recursive else []
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                if folder == Path():
                    raise
                continue
            for name, is_folder in children:
                if announce:
                    await self._record(folder / name, _TYPES[Mask.CREATE])
                if is_folder:
                    folders.append(folder / name)

    async def _record(self, name: Path, kind: str) -> None:
        event: Json = {"name": valid_text(str(name)), "type": kind}
        is_gone = kind in (_TYPES[Mask.DELETE], _TYPES[Mask.MOVED_FROM])
        if self._include_entry and not is_gone:
            event["entry"] = await asyncio.to_thread(entry_if_present, self._root / name)
        if len(self._events) >= MAX_UNFETCHED_EVENTS:
            raise Failure("resource_exhausted", f"over {MAX_UNFETCHED_EVENTS} events were left unfetched")
        if self._events and (self._events[-1]["name"], self._events[-1]["type"]) == (event["name"], kind):
            self._events.pop()  # A large file is written in thousands of steps.
        self._events.append(event)
        self._has_news.set()


def _children(folder: Path) -> list[tuple[str, bool]]:
    with os.scandir(folder) as children:
        shown = (child for child in children if not drafts.kind_of_draft(child.name))
        return [(child.name, child.is_dir(follow_symlinks=False)) for child in shown]
