"""Inputs that are cheap to make and costly to take, and raw HTTP to send them with."""

import asyncio
import contextlib
import os
import zlib
from functools import cache
from pathlib import Path

from yarl import URL

# Deeper than Python's recursion goes, and than a path can name.
DEEP_FOLDER = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')\nopen('file', 'w').close()"


def make_deep(top, depth):
    """Returns the deepest folder."""
    top.mkdir()
    for _ in range(depth):
        (top := top / "d").mkdir()
    return top


@cache
def gzip_bomb():
    """16 MiB that inflate to 16 GiB, as one gzip stream that has no end."""
    packer = zlib.compressobj(9, wbits=31)
    first, block = (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + block * 16_000


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.asynccontextmanager
async def raw_connection(url, ssl=None):
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port, ssl=ssl)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def head(method, target, **headers):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in {"Host": "x", **headers}.items()]
    return f"{method} {target} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


async def until_closed(reader):
    """All that arrived."""
    received = b""
    with contextlib.suppress(ConnectionError):
        async with asyncio.timeout(25):
            while chunk := await reader.read(2**16):
                received += chunk
    return received


async def assert_takes_no_bad_input(url, pid, ssl=None):
    """The server reads a compressed body to its end without inflating it, and drops endless headers."""
    before, bomb = cpu_seconds(pid), gzip_bomb()
    async with raw_connection(url, ssl) as (reader, writer):
        writer.write(head("POST", "/files", Content_Encoding="gzip", Content_Length=len(bomb)) + bomb)
        writer.write(head("POST", "/files", Connection="close"))
        assert (await until_closed(reader)).count(b"HTTP/1.1 4") == 2, url
    assert cpu_seconds(pid) - before < 3, url  # Inflating it takes ten times as much.
    async with raw_connection(url, ssl) as (reader, writer):
        writer.write(head("GET", "/", **{f"H{number}": "x" * 8000 for number in range(100)})[:-2])
        await until_closed(reader)
