"""bus/transport.py relies on private parts of nats-py. These tests fail when a new release changes them."""

import asyncio
import inspect

import pytest
from nats.aio.client import Client
from nats.aio.subscription import Subscription
from nats.protocol.parser import Parser

from sandfleet.bus.transport import TolerantClient

ODD_TEXT = [
    (b"MSG a.j\xf6rg 1 0\r\n\r\n", "a.j\ufffdrg", ""),
    (b"MSG a 1 j\xf6rg 0\r\n\r\n", "a", "j\ufffdrg"),
    (b"HMSG a 1 4 4\r\nNATS\r\n", "a", ""),
    (b"HMSG a 1 18 18\r\nNATS/1.0 \xff\xff\xff \xff\r\n\r\n\r\n", "a", ""),
]
ODD_SPACES = [
    (b"MSG a\x0bb\x0bc 1 0\r\n\r\n", "a\x0bb\x0bc", ""),
    (b"HMSG a\x0cb 1 c\x0cd 12 12\r\nNATS/1.0\r\n\r\n\r\n", "a\x0cb", "c\x0cd"),
]


async def parsed(client, wire):
    """Gives the bytes to the client's parser, as its read loop does."""
    subscription = client._subs[1] = Subscription(client, 1, ">")
    await client._ps.parse(wire)
    return await asyncio.wait_for(subscription.next_msg(timeout=None), 10)


@pytest.mark.parametrize(("wire", "subject", "reply"), ODD_TEXT + ODD_SPACES)
async def test_whatever_a_server_passes_on_becomes_a_message(wire, subject, reply):
    message = await parsed(TolerantClient(), wire)
    assert (message.subject, message.reply) == (subject, reply)


@pytest.mark.parametrize("wire", [wire for wire, _, _ in ODD_TEXT])
async def test_the_overrides_are_still_needed(wire):
    with pytest.raises((UnicodeDecodeError, IndexError)):
        await parsed(Client(), wire)


@pytest.mark.parametrize("method", ["_build_message", "_process_headers", "_process_msg", "_remove_sub"])
def test_an_override_has_the_parameters_of_its_original(method):
    ours, theirs = (inspect.signature(vars(each)[method]) for each in (TolerantClient, Client))
    assert list(ours.parameters) == list(theirs.parameters)


async def test_a_listener_gets_each_message_as_it_is_read_and_its_errors_stop_nothing():
    client, heard, errors = TolerantClient(), [], []

    async def note(error):
        errors.append(error)

    def receive(message):
        heard.append((message.subject, message.headers, message.data))
        raise LookupError

    client._error_cb, client._flush_queue = note, asyncio.Queue()
    subscription = await client.listen("a.*", receive)
    await client._ps.parse(b"MSG a.b 1 1\r\nx\r\nHMSG a.c 1 18 18\r\nNATS/1.0\r\nk: v\r\n\r\n\r\n")
    await subscription.unsubscribe()
    await client._ps.parse(b"MSG a.d 1 0\r\n\r\n")

    assert heard == [("a.b", None, b"x"), ("a.c", {"k": "v"}, b"")]
    assert len(errors) == 2


class Recording(TolerantClient):
    def __init__(self):
        super().__init__()
        self.read = []

    async def _process_msg(self, sid, subject, reply, data, headers):
        self.read.append((sid, subject, reply, data, headers or None))


async def test_the_quick_parser_reads_what_the_original_does_wherever_a_read_ends():
    wire = (
        b"MSG a 1 11\r\nMSG b 2 0\r\n\r\nMSG a 2 7 1\r\nx\r\nHMSG a 3 12 13\r\nNATS/1.0\r\n\r\nx\r\n"
        b"HMSG a 4 5 12 12\r\nNATS/1.0\r\n\r\n\r\nHMSG a 5  12 12\r\nNATS/1.0\r\n\r\n\r\n"
        b"+OK\r\nMSG \xf6 6 0\r\n\r\nMSG a 7 0\r\n\r\n"
    )
    original = Recording()
    await Parser(original).parse(wire)
    assert len(original.read) == 7
    for cut in range(len(wire)):
        quick = Recording()
        await quick._ps.parse(wire[:cut])
        await quick._ps.parse(wire[cut:])
        assert quick.read == original.read, cut


@pytest.mark.parametrize(
    ("subject", "reply", "headers", "is_quick"),
    [
        ("a.b", "", None, True),
        ("a.b", "c", {"Nats-Msg-Id": "1", "Other": "x:y"}, True),
        ("a.b", "", {}, True),
        ("a 1\r\nPUB b", "", None, False),
        ("a\n", "", None, False),
        ("", "", None, False),
        ("a", "b c", None, False),
        ("a", "", {"k": "v\r\nOther: w"}, False),
        ("a", "", {"k: v\r\nOther": "w"}, False),
        ("a", "", {"k": "j\u00f6rg"}, False),
    ],
)
async def test_a_quick_publish_sends_what_the_original_would_or_leaves_it_to_that(
    subject, reply, headers, is_quick
):
    client = TolerantClient()
    client._status, client._flush_queue = Client.CONNECTED, asyncio.Queue()
    client._flusher_task = asyncio.current_task()
    assert client.publish_at_once(subject, b"body", reply, headers) == is_quick
    assert len(client._pending) == client._flush_queue.qsize() == is_quick
    if is_quick:
        await client.publish(subject, b"body", reply, headers)
        quick, original = client._pending
        assert (quick, client._pending_data_size) == (original, 2 * len(original))


def test_the_greeting_is_still_where_we_read_it():
    assert TolerantClient().server_info == {}
