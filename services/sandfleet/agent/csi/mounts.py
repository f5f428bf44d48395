"""Has a driver's sidecar publish a volume, and links the wanted path to it.

A mount crosses between containers only inside a volume that they share, hence the link.
"""

import asyncio
import hashlib
import logging
import re
import signal
import sys
from pathlib import Path

import orjson
from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.files.changes import make_folders
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.http.json_fields import Fields, Json
from sandfleet.agent.http.optional import require_extra
from sandfleet.agent.logs import log_event
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import User, Users
from sandfleet.envd.messages import MOUNT_SECONDS
from sandfleet.envd.pod import CSI_SOCKET_NAME

UNPUBLISH_SECONDS = 5
# CSI's numbers for SINGLE_NODE_WRITER, MULTI_NODE_READER_ONLY and MULTI_NODE_MULTI_WRITER.
ACCESS_MODES = {"ReadWriteOnce": 1, "ReadWriteOncePod": 1, "ReadOnlyMany": 3, "ReadWriteMany": 5}
PASSING_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")
_DRIVER = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


class Mounts:
    """Serves /mount, and unpublishes the volumes when the agent stops."""

    def __init__(self, directory: str, auth: Authenticator, users: Users, children: Children) -> None:
        self._directory = Path(directory) if directory.startswith("/") else Path.home() / directory
        self._auth = auth
        self._users = users
        self._children = children
        self._turn = asyncio.Lock()
        # The driver and volume of each target. A call that failed or was cut off may still have mounted it.
        self._requested: dict[Path, tuple[str, str]] = {}
        self._published: set[Path] = set()

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/mount", self._mount)]

    async def unpublish_all(self) -> None:
        """The kubelet does not know of these mounts, and empties the shared volume when the Pod ends."""
        await asyncio.gather(
            *(self._unpublish(target, *volume) for target, volume in self._requested.items())
        )

    async def _mount(self, request: web.Request) -> web.Response:
        message = await self._auth.signed_message(request)
        driver, volume = message.text("driver"), message.text("volumeId", required=True)
        if not _DRIVER.fullmatch(driver):
            raise invalid("driver must be the name of a CSI driver")
        require_extra("csi", "to mount volumes", "grpc")
        path = self._users.default.resolve(message.text("path", required=True))
        name = hashlib.sha256(f"{volume}\0{path}".encode()).hexdigest()[:16]
        target = self._directory / driver / "volumes" / name
        publish = _publish_request(message, target)
        async with self._turn:
            if target not in self._published:
                await asyncio.to_thread(_prepare, path, target, self._users.default)
                self._requested[target] = driver, volume
                await self._call(driver, "NodePublishVolume", publish, MOUNT_SECONDS)
                self._published.add(target)
                log_event("Published a volume", driver=driver, path=str(path))
            await asyncio.to_thread(_link, path, target)
        return web.Response(status=204)

    async def _unpublish(self, target: Path, driver: str, volume: str) -> None:
        request = {"volume_id": volume, "target_path": str(target)}
        try:
            await self._call(driver, "NodeUnpublishVolume", request, UNPUBLISH_SECONDS)
        except Failure as failure:
            log_event("Could not unpublish a volume", logging.WARNING, reason=failure.message)

    async def _call(self, driver: str, method: str, request: Json, seconds: float) -> None:
        socket = self._directory / driver / CSI_SOCKET_NAME
        command = [sys.executable, "-P", "-m", "sandfleet.agent.csi.call", str(socket), method]
        child, requests, answers = self._children.start_piped(command)
        try:
            with requests, answers:
                async with asyncio.timeout(seconds):
                    await requests.write(orjson.dumps(request))  # Not an argument, which anyone can read.
                    requests.close()
                    answer = b""
                    while chunk := await answers.read():
                        answer += chunk
        except TimeoutError:
            raise Failure("unavailable", f"{driver} did not answer at {socket} in {seconds} s") from None
        finally:
            child.signal_group(signal.SIGKILL)
        code, _, details = answer.decode(errors="replace").partition(" ")
        if code != "OK":
            for secret in filter(None, request.get("secrets", {}).values()):
                details = details.replace(secret, "<secret>")
            kind = "unavailable" if code in PASSING_CODES else "failed_precondition"
            raise Failure(
                kind, f"{method} of {driver} failed: {code or 'see the log of the agent'} {details}"
            )


def _publish_request(message: Fields, target: Path) -> Json:
    if not (mode := ACCESS_MODES.get(message.text("accessMode") or "ReadWriteOnce")):
        raise invalid(f"accessMode must be one of {', '.join(ACCESS_MODES)}")
    return {
        "volume_id": message.text("volumeId"),
        "target_path": str(target),
        "volume_capability": {
            "mount": {"fs_type": message.text("fsType"), "mount_flags": message.texts("mountFlags")},
            "access_mode": {"mode": mode},
        },
        "readonly": message.flag("readOnly"),
        "secrets": message.mapping("secrets"),
        "volume_context": message.mapping("volumeContext"),
    }


def _prepare(path: Path, target: Path, user: User) -> None:
    if path.is_symlink():
        is_free = path.readlink() == target
    else:
        is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if not is_free:
        raise Failure("already_exists", f"cannot mount at {path}: it exists and is not an empty folder")
    make_folders(path.parent, user)
    target.parent.mkdir(parents=True, exist_ok=True)


def _link(path: Path, target: Path) -> None:
    if not target.exists():
        raise Failure("failed_precondition", f"the driver published {target}, but the agent cannot see it")
    if path.is_symlink() and path.readlink() == target:
        return
    if path.is_dir():
        path.rmdir()
    path.symlink_to(target)
