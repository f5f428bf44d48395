"""The methods of `filesystem.Filesystem`."""

import asyncio
import secrets
from pathlib import Path

import orjson
from aiohttp import web

from sandfleet.agent.files import changes, entries
from sandfleet.agent.files.watcher import Watcher, check_watchable
from sandfleet.agent.http import connect
from sandfleet.agent.http.bodies import StreamedResponse
from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Fields, Json
from sandfleet.agent.system.users import Users

MAX_WATCHERS = 64
ENTRIES_AT_ONCE = 256


class FileHandlers:
    def __init__(self, users: Users, tasks: asyncio.TaskGroup) -> None:
        self._users = users
        self._tasks = tasks
        self._watchers: dict[str, tuple[Watcher, asyncio.Task[None]]] = {}

    def routes(self) -> list[web.RouteDef]:
        methods = {
            "Stat": connect.unary(self._stat),
            "ListDir": self._list_dir,
            "MakeDir": connect.unary(self._make_dir),
            "Move": connect.unary(self._move),
            "Remove": connect.unary(self._remove),
            "WatchDir": connect.streaming(self._watch_dir),
            "CreateWatcher": connect.unary(self._create_watcher),
            "GetWatcherEvents": connect.unary(self._get_watcher_events),
            "RemoveWatcher": connect.unary(self._remove_watcher),
        }
        return [web.post(f"/filesystem.Filesystem/{name}", handler) for name, handler in methods.items()]

    async def _stat(self, request: web.Request, message: Fields) -> Json:
        return await _entry_answer(self._users.of_call(request).resolve(message.text("path")))

    async def _list_dir(self, request: web.Request) -> web.StreamResponse:
        """A unary call, but its answer is written in pieces, since it can be tens of megabytes."""
        message = await connect.read_message(request)
        root = self._users.of_call(request).resolve(message.text("path"))
        paths = await asyncio.to_thread(entries.paths_below, root, message.number("depth") or 1)
        async with StreamedResponse(request, "application/json") as download:
            await download.write(b'{"entries":[')
            separator = b""
            for start in range(0, len(paths), ENTRIES_AT_ONCE):
                if piece := await asyncio.to_thread(_joined_entries, paths[start : start + ENTRIES_AT_ONCE]):
                    await download.write(separator + piece)
                    separator = b","
            await download.write(b"]}")
        return download.response

    async def _make_dir(self, request: web.Request, message: Fields) -> Json:
        user = self._users.of_call(request)
        path = user.resolve(message.text("path", required=True))
        await asyncio.to_thread(changes.make_new_folder, path, user)
        return await _entry_answer(path)

    async def _move(self, request: web.Request, message: Fields) -> Json:
        user = self._users.of_call(request)
        source = user.resolve(message.text("source", required=True))
        destination = user.resolve(message.text("destination", required=True))
        await asyncio.to_thread(changes.move, source, destination, user)
        return await _entry_answer(destination)

    async def _remove(self, request: web.Request, message: Fields) -> Json:
        path = self._users.of_call(request).resolve(message.text("path", required=True))
        await asyncio.to_thread(changes.remove, path)
        return {}

    async def _watch_dir(self, stream: connect.Stream) -> None:
        watcher_id = await self._start_watcher(stream.request, await stream.only_message())
        watcher = self._watcher(watcher_id)
        try:
            await stream.send({"start": {}})
            while True:
                await stream.wait(watcher.wait_for_events, keepalive={"keepalive": {}})
                for event in watcher.fetch():
                    await stream.send({"filesystem": event})
        finally:
            self._stop_watcher(watcher_id)

    async def _create_watcher(self, request: web.Request, message: Fields) -> Json:
        return {"watcherId": await self._start_watcher(request, message)}

    async def _get_watcher_events(self, _: web.Request, message: Fields) -> Json:
        return {"events": self._watcher(message.text("watcherId")).fetch()}

    async def _remove_watcher(self, _: web.Request, message: Fields) -> Json:
        self._watcher(message.text("watcherId"))
        self._stop_watcher(message.text("watcherId"))
        return {}

    async def _start_watcher(self, request: web.Request, message: Fields) -> str:
        root = self._users.of_call(request).resolve(message.text("path"))
        await asyncio.to_thread(check_watchable, root, allow_network=message.flag("allowNetworkMounts"))
        if len(self._watchers) >= MAX_WATCHERS:
            raise Failure("resource_exhausted", f"{MAX_WATCHERS} watchers are open, which is the limit")
        watcher = Watcher(
            root, recursive=message.flag("recursive"), include_entry=message.flag("includeEntry")
        )
        watcher_id = secrets.token_hex(8)
        self._watchers[watcher_id] = watcher, self._tasks.create_task(watcher.run())
        try:
            await watcher.wait_started()
        except BaseException:
            self._stop_watcher(watcher_id)
            raise
        return watcher_id

    def _watcher(self, watcher_id: str) -> Watcher:
        if watcher_id not in self._watchers:
            raise Failure("not_found", f"watcher {watcher_id!r} not found")
        return self._watchers[watcher_id][0]

    def _stop_watcher(self, watcher_id: str) -> None:
        self._watchers.pop(watcher_id)[1].cancel()


async def _entry_answer(path: Path) -> Json:
    return {"entry": await asyncio.to_thread(entries.entry, path)}


def _joined_entries(paths: list[str]) -> bytes:
    found = (entries.entry_if_present(Path(path)) for path in paths)
    return b",".join(orjson.dumps(entry) for entry in found if entry)
