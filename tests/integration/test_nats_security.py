"""TLS, credentials files, several servers and replicated streams."""

import asyncio
import contextlib
import os

import nkeys
import pytest

from sandfleet.bus import Bus
from sandfleet.client import NatsSecurity, SandfleetError
from sandfleet.client.connection import connect
from sandfleet.devstack import Stack, StackOptions
from sandfleet.resources.certificates import self_signed
from tests.support.nats_servers import NatsServer, NKey, free_ports
from tests.support.waiting import eventually
from tests.support.world import World

UNLIMITED = {"subs": -1, "data": -1, "payload": -1}


def identity(directory, name):
    files = directory / f"{name}.crt", directory / f"{name}.key"
    for file, text in zip(files, self_signed(name), strict=True):
        file.write_text(text)
    return files


async def outcome(url, **files):
    try:
        await (await connect(url, NatsSecurity(**files))).close()
    except SandfleetError as error:
        return str(error)
    return "connected"


async def test_tls_verifies_both_ends_and_each_mistake_is_named(tmp_path, monkeypatch):
    (ca, server_key), (cert, key) = identity(tmp_path, "server"), identity(tmp_path, "client")
    tls = f'tls {{ cert_file: "{ca}", key_file: "{server_key}", ca_file: "{cert}", verify: true }}'
    with NatsServer(tmp_path / "tls", tls) as server, NatsServer(tmp_path / "plain", "") as plain:
        await eventually(lambda: server.is_listening() and plain.is_listening())
        url = f"tls://127.0.0.1:{server.port}"
        cases = {
            "connected": outcome(url, ca_file=ca, cert_file=cert, key_file=key),
            "certificate verify failed": outcome(url, ca_file=cert, cert_file=cert, key_file=key),
            "cannot reach NATS": outcome(url, ca_file=ca),
            "as NATS's CA: No such file": outcome(url, ca_file=tmp_path / "missing"),
            "as a NATS client certificate": outcome(url, ca_file=ca, cert_file=cert, key_file=server_key),
            "without its certificate": outcome(url, key_file=key),
            "secure connection not available": outcome(f"nats://127.0.0.1:{plain.port}", ca_file=ca),
        }
        for wanted, found in zip(cases, await asyncio.gather(*cases.values()), strict=True):
            assert wanted in found
        for name, file in (("NATS_CA", ca), ("SANDFLEET_NATS_CERT_FILE", cert), ("NATS_KEY", key)):
            monkeypatch.setenv(name, str(file))
        assert await outcome(url) == "connected"


async def test_a_tls_connection_ends_without_a_warning(tmp_path, caplog):
    ca, key = identity(tmp_path, "server")
    with NatsServer(tmp_path, f'tls {{ cert_file: "{ca}", key_file: "{key}" }}') as server:
        await eventually(server.is_listening)
        url = f"tls://127.0.0.1:{server.port}"
        assert await outcome(url, ca_file=ca) == "connected"
        bus = await connect(url, NatsSecurity(ca_file=ca))
        interrupted = bus.interrupted
        server.process.terminate()
        await interrupted
        await bus.close()

    assert caplog.messages == []


async def test_a_creds_file_signs_in_however_it_was_saved_and_is_read_again(tmp_path):
    operator, account = NKey(nkeys.PREFIX_BYTE_OPERATOR), NKey(nkeys.PREFIX_BYTE_ACCOUNT)
    account_jwt = operator.issue(account, "account", limits=UNLIMITED | {"conn": -1})
    config = (
        f'operator: "{operator.issue(operator, "operator")}"\nresolver: MEMORY\n'
        f'resolver_preload {{ {account.public}: "{account_jwt}" }}'
    )
    file = tmp_path / "user.creds"

    def save(issuer, line_end="\n"):
        user = NKey(nkeys.PREFIX_BYTE_USER)
        lines = ["\ufeff-----BEGIN NATS USER JWT-----", issuer.issue(user, "user", **UNLIMITED) + " "]
        lines += ["------END NATS USER JWT------", "", "-----BEGIN USER NKEY SEED-----", user.seed]
        file.write_bytes(line_end.join(lines).encode())

    with NatsServer(tmp_path, config) as server:
        await eventually(server.is_listening)
        url = f"127.0.0.1:{server.port}"
        save(account, "\r\n")
        assert await outcome(url, credentials_file=file) == "connected"
        save(NKey(nkeys.PREFIX_BYTE_ACCOUNT))
        assert "refused" in await outcome(url, credentials_file=file)

        bus = Bus(url, security=NatsSecurity(credentials_file=file))
        connecting = asyncio.create_task(bus.connect("test"))
        await eventually(lambda: bus.refused_us)
        save(account)
        await (await connecting).close()
        assert "hold no user's seed" in await outcome(url, credentials_file=tmp_path / "nats.conf")


async def test_an_nkey_seed_signs_in(tmp_path):
    user = NKey(nkeys.PREFIX_BYTE_USER)
    (tmp_path / "user.nk").write_text(f"{user.seed}\n")
    with NatsServer(tmp_path, f"authorization {{ users: [{{nkey: {user.public}}}] }}") as server:
        await eventually(server.is_listening)
        assert await outcome(f"127.0.0.1:{server.port}", credentials_file=tmp_path / "user.nk") == "connected"
        assert "refused" in await outcome(f"127.0.0.1:{server.port}")


@pytest.mark.system
async def test_services_use_a_tls_cluster_with_replicated_streams_and_outlive_one_server(
    tmp_path, monkeypatch
):
    ca, key = identity(tmp_path, "server")
    ports = free_ports(6)
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports[3:])
    stack = Stack(tmp_path / "stack")
    monkeypatch.setenv("NATS_CA", str(ca))
    with contextlib.ExitStack() as cleanup:
        servers = [
            cleanup.enter_context(
                NatsServer(
                    tmp_path / f"n{number}",
                    f"server_name: n{number}\njetstream {{ store_dir: data }}\n"
                    f'tls {{ cert_file: "{ca}", key_file: "{key}" }}\n'
                    f"cluster {{ name: test, listen: 127.0.0.1:{ports[3 + number]}, routes: [{routes}] }}",
                    ports[number],
                )
            )
            for number in range(3)
        ]
        cleanup.callback(stack.down)
        options = StackOptions(
            node="simulated",
            services=["watcher", "pool-scaler", "pod-keeper", "claimer"],
            nats_url=", ".join(f"tls://127.0.0.1:{server.port}" for server in servers),
            settings={"SANDFLEET_NATS_CA_FILE": str(ca), "SANDFLEET_STREAM_REPLICAS": "3"},
            owner_pid=os.getpid(),
        )
        await asyncio.to_thread(stack.up, options)
        world = await World(stack, None).__aenter__()
        try:
            await world.full_pool(2)
            before = await world.client.claim("pool", namespace=world.namespace, id="before")
            for name in (await world.bus.jetstream_request("$JS.API.STREAM.NAMES"))["streams"]:
                assert (await world.bus.jetstream_request(f"$JS.API.STREAM.INFO.{name}"))["config"][
                    "num_replicas"
                ] == 3
            leader = (await world.bus.jetstream_request("$JS.API.STREAM.INFO.SANDFLEET_CLAIMS"))["cluster"][
                "leader"
            ]
            servers[int(leader[1])].kill()

            after = await world.client.claim(
                "pool", namespace=world.namespace, id="after", timeout_seconds=120
            )
            assert await world.locks() == {before.name: "before", after.name: "after"}
        finally:
            await world.close()


async def test_a_connection_that_is_given_up_ends_whenever_that_falls():
    """Python 3.11's wait_for swallows a cancellation that comes together with the attempt's failure."""
    for turns in range(12):
        bus = Bus(f"127.0.0.1:{free_ports(1)[0]}")
        connecting = asyncio.create_task(bus.connect("test"))
        for _ in range(turns):
            await asyncio.sleep(0)
        connecting.cancel()
        await eventually(connecting.done)
        assert connecting.cancelled()
        await bus.close()
