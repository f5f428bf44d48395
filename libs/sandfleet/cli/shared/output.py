"""Prints tables, JSON and errors."""

import os
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NoReturn, TextIO

import orjson
import typer
from rich.cells import cell_len

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {printable(message)}", err=True)
    raise typer.Exit(1)


def printable(text: str) -> str:
    """Escapes control characters, since text that others wrote must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def printable_lines(text: str) -> str:
    """Like `printable` for a program's output. Lines and tabs stay, and colours are left out."""
    parts = re.split(r"(\r*\n|\t)", _COLOUR.sub("", text))
    return "".join(part if index % 2 else printable(part) for index, part in enumerate(parts))


def write_all(file: TextIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]


def print_json(value: object) -> None:
    typer.echo(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that an id can be copied and a line can be piped."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        typer.echo("  ".join(padded).rstrip())


def short_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
