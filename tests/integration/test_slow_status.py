"""`status` and `doctor` wait for a service that answers late."""

import asyncio
import json
import signal

import pytest
from typer.testing import CliRunner

from sandfleet.bus import Bus
from sandfleet.cli.main import app
from sandfleet.client import observe
from sandfleet.messages import subjects
from sandfleet.messages.internal import ServiceStatus
from sandfleet.runtime.discovery import service_names
from tests.support.nats_servers import NatsServer
from tests.support.waiting import eventually


@pytest.fixture
async def nats_url(tmp_path, monkeypatch):
    """A NATS server on which every service answers at once, except the gateway."""
    monkeypatch.setattr(observe, "STATUS_SECONDS", 0.1)
    monkeypatch.setattr(observe, "MAX_STATUS_SECONDS", 30)
    # The command runs on a thread, where it can handle no signal.
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.SIG_IGN)

    async def answer(request):
        for name in sorted(service_names(), key=lambda name: name == "gateway"):
            if name == "gateway":
                await asyncio.sleep(0.5)
            await bus.publish(request.reply, ServiceStatus(service=name, instance=name, version="1").encode())

    with NatsServer(tmp_path, f'jetstream {{ store_dir: "{tmp_path}" }}') as server:
        await eventually(server.is_listening)
        url = f"nats://127.0.0.1:{server.port}"
        bus = await Bus(url).connect("test")
        async with bus.subscription(subjects.STATUS, answer):
            yield url
        await bus.close()


async def report_of(*arguments):
    return json.loads((await asyncio.to_thread(CliRunner().invoke, app, [*arguments, "-o", "json"])).stdout)


async def test_status_waits_for_a_slow_service(nats_url):
    assert (await report_of("status", "--nats-url", nats_url))["absent"] == []


async def test_doctor_waits_for_a_slow_service(nats_url, tmp_path):
    report = await report_of("doctor", "--nats-url", nats_url, "--kubeconfig", str(tmp_path / "absent"))
    assert [check["verdict"] for check in report["checks"] if check["check"] == "services"] == ["ok"]
