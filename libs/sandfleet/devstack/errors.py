"""The one failure that callers of the stack see."""

import os
from pathlib import Path
from typing import Self

TAIL_LINES = 12
TAIL_BYTES = 8192
MAX_LINE_CHARS = 400


class StackError(Exception):
    """The stack cannot do what was asked. The message is written for the person who asked."""

    @classmethod
    def with_log(cls, problem: str, log: Path) -> Self:
        try:
            with log.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
                lines = file.read().decode(errors="replace").splitlines()[-TAIL_LINES:]
        except OSError:
            lines = []
        if not lines:
            return cls(f"{problem}. Its log, {log}, is empty.")
        tail = "\n".join(f"  {line[:MAX_LINE_CHARS]}" for line in lines)
        return cls(f"{problem}. Its log, {log}, ends with:\n{tail}")
