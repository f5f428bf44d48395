"""A NATS server that is too old."""

import asyncio
import os
import sys

import pytest

from tests.support.nats_servers import NatsServer, free_ports, released_program
from tests.support.waiting import eventually

pytestmark = pytest.mark.system


async def test_a_service_refuses_an_old_server_by_name(tmp_path):
    with NatsServer(tmp_path, "jetstream { store_dir: data }", program=released_program()) as server:
        await eventually(server.is_listening)
        health, listen = free_ports(2)
        settings = {
            "SANDFLEET_NATS_URL": f"nats://127.0.0.1:{server.port}",
            "SANDFLEET_SIGNING_KEYS": "k1:" + "k" * 32,
            "SANDFLEET_HEALTH_ADDRESS": f"127.0.0.1:{health}",
            "SANDFLEET_LISTEN": f"127.0.0.1:{listen}",
        }
        service = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "sandfleet.gateway",
            env=os.environ | settings,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            output, _ = await asyncio.wait_for(service.communicate(), 60)
        finally:
            if service.returncode is None:
                service.kill()

    assert service.returncode == 1
    assert b"is version 2.9.10. Upgrade NATS to 2.11 or later." in output
