"""The files of one upload, none of which changes until all have arrived."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from sandfleet.agent.files.changes import make_folders
from sandfleet.agent.files.drafts import Draft
from sandfleet.agent.system.users import User


class Upload:
    """Leaving it without an error puts its files in place."""

    def __init__(self, user: User, metadata: Mapping[str, str]) -> None:
        self.user = user
        self.metadata = metadata
        self._drafts: list[Draft] = []
        # A step runs on in its thread after its caller is cancelled, and must not cross the clean-up.
        self._turn = threading.Lock()
        self._has_ended = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await asyncio.shield(asyncio.to_thread(self._end, commit=error is None))

    async def begin_file(self, path: Path) -> None:
        def begin() -> None:
            make_folders(path.parent, self.user)
            self._drafts.append(Draft(path, self.user, self.metadata))

        await self._step(begin)

    async def write(self, chunk: bytes) -> None:
        await self._step(lambda: self._drafts[-1].write(chunk))

    async def finish_file(self) -> None:
        await self._step(self._drafts[-1].finish)

    async def _step(self, step: Callable[[], None]) -> None:
        def in_turn() -> None:
            with self._turn:
                if not self._has_ended:
                    step()

        await asyncio.to_thread(in_turn)

    def _end(self, *, commit: bool) -> None:
        with self._turn:
            self._has_ended = True
            try:
                for draft in self._drafts if commit else ():
                    draft.commit()
            finally:
                for draft in self._drafts:
                    draft.discard()
