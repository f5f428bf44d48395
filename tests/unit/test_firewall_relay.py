"""The proxy finds the end of a chunked response, however its bytes arrive."""

import random

import pytest

from sandfleet.firewall.proxy.relay import relay_chunks
from sandfleet.firewall.proxy.streams import Stream


class Pieces(Stream):
    def __init__(self, data=b"", piece_size=lambda: 1000):
        super().__init__()
        self.data, self._piece_size = data, piece_size

    async def _receive(self):
        size = self._piece_size()
        piece, self.data = self.data[:size], self.data[size:]
        return piece

    async def send(self, data):
        self.data += data

    async def send_end(self):
        raise AssertionError("the connection must stay open")


async def test_exactly_the_body_is_relayed():
    chance = random.Random(1)
    for _ in range(300):
        contents = [b"0\r\n\r\n" * chance.randint(1, 9) for _ in range(chance.randint(0, 4))]
        line = chance.choice([b"%x\r\n", b"%04X\r\n", b"%x;name=value\r\n"])
        body = b"".join(line % len(content) + content + b"\r\n" for content in contents)
        body += line % 0 + b"Checksum: 1\r\n" * chance.randint(0, 2) + b"\r\n"
        source, sink = Pieces(body + b"next", lambda: chance.choice([1, 2, 7, 100])), Pieces()
        await relay_chunks(source, sink)
        assert (sink.data, source.unread + source.data) == (body, b"next")


@pytest.mark.parametrize(
    "body", [b"5\r\nab", b"0\r\n", b"x\r\n\r\n", b"f" * 16 + b"\r\n", b"1" * 70_000], ids=len
)
async def test_a_broken_body_is_an_error(body):
    with pytest.raises(ConnectionError):
        await relay_chunks(Pieces(body), Pieces())
