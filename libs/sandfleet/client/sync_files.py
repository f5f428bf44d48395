"""The blocking client's view of a sandbox's files."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from sandfleet.client.files import AsyncFiles, FileInfo, LocalPath
from sandfleet.client.options import (
    documented_like,
)

T = TypeVar("T")


class Runner(Protocol):
    def __call__(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T: ...


@documented_like(AsyncFiles)
class Files:
    """Like `AsyncFiles`."""

    def __init__(self, files: AsyncFiles, run: Runner) -> None:
        self._files = files
        self._run = run

    def read(self, path: str) -> bytes:
        return self._run(lambda: self._files.read(path))

    def write(self, path: str, content: str | bytes) -> None:
        self._run(lambda: self._files.write(path, content))

    def upload(self, source: LocalPath, path: str) -> None:
        self._run(lambda: self._files.upload(source, path))

    def download(self, path: str, destination: LocalPath) -> None:
        self._run(lambda: self._files.download(path, destination))

    def stat(self, path: str) -> FileInfo:
        return self._run(lambda: self._files.stat(path))

    def exists(self, path: str) -> bool:
        return self._run(lambda: self._files.exists(path))

    def make_directory(self, path: str) -> bool:
        return self._run(lambda: self._files.make_directory(path))

    def move(self, source: str, destination: str) -> None:
        self._run(lambda: self._files.move(source, destination))

    def remove(self, path: str) -> None:
        self._run(lambda: self._files.remove(path))

    def list(self, path: str = ".", *, depth: int = 1) -> list[FileInfo]:
        return self._run(lambda: self._files.list(path, depth=depth))
