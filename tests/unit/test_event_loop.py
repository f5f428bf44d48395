"""What the services' event loop reports."""

import asyncio
import contextlib
import select
import socket
import ssl
import threading

import pytest

from sandfleet.resources.certificates import self_signed
from sandfleet.runtime import event_loop


@pytest.fixture
def tls(tmp_path):
    """A server's context and a client's."""
    certificate, key = self_signed("test")
    (tmp_path / "identity").write_text(certificate + key)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "identity")
    return server, ssl.create_default_context(cadata=certificate)


@pytest.mark.parametrize("turns", range(1, 5))
def test_a_tls_connection_that_is_cancelled_at_any_step_logs_nothing(tls, turns, caplog):
    ours, theirs = socket.socketpair()

    def serve():
        with contextlib.suppress(OSError), tls[0].wrap_socket(theirs, server_side=True) as connection:
            connection.recv(1)

    async def connect_and_cancel():
        connect = asyncio.get_running_loop().create_connection
        connecting = asyncio.create_task(
            connect(asyncio.Protocol, sock=ours, ssl=tls[1], server_hostname="127.0.0.1")
        )
        for turn in range(turns):
            await asyncio.sleep(0)
            if turn == 1:  # The hello has gone out. A busy process finds the answer there at its next look.
                assert select.select([ours], [], [], 60)[0]
        connecting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            (await connecting)[0].abort()

    server = threading.Thread(target=serve)
    server.start()
    with ours:
        event_loop.run(connect_and_cancel())
    server.join()

    assert caplog.messages == []


def test_any_other_failure_in_a_callback_is_logged(caplog):
    def fail():
        raise RuntimeError("the handler is closed")

    async def call_back():
        asyncio.get_running_loop().call_soon(fail)
        await asyncio.sleep(0)

    event_loop.run(call_back())

    assert [str(record.exc_info[1]) for record in caplog.records] == ["the handler is closed"]
