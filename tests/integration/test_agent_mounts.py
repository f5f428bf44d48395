"""Volume mounts, against a node plugin on real gRPC."""

import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from sandfleet.envd.caller import AgentRefused
from tests.support import csi_plugin
from tests.support.agents import SECRET, SIGNER, initialised_agent
from tests.support.waiting import eventually

DRIVER = "folders.example.com"
MOUNT = {"driver": DRIVER, "volumeId": "data", "path": "mnt/data"}


@contextmanager
def running_plugin(home):
    (home / "volumes/data").mkdir(parents=True)
    (home / "volumes/data/file").write_text("from the volume")
    command = [sys.executable, csi_plugin.__file__, home / "csi", DRIVER, home / "volumes"]
    with subprocess.Popen(command) as plugin:
        try:
            yield lambda: list(
                map(json.loads, (home / "csi" / DRIVER / "calls.jsonl").read_text().splitlines())
            )
        finally:
            plugin.terminate()


async def mount(agent, **changes):
    async with agent.connect() as connection:
        await connection.mount(SIGNER, MOUNT | changes)


async def test_a_volume_is_published_once_by_a_late_driver_and_unpublished_at_the_end(tmp_path):
    options = {"readOnly": True, "accessMode": "ReadOnlyMany", "fsType": "xfs", "mountFlags": ["a", "b"]}
    options |= {"volumeContext": {"key": SECRET}, "secrets": {"key": SECRET}}
    with initialised_agent(tmp_path / ("longer-than-a-socket-address" * 4)) as agent:
        early = asyncio.create_task(mount(agent, **options))
        await eventually((agent.home / "csi" / DRIVER).exists)
        with running_plugin(agent.home) as calls:
            await early
            await mount(agent, **options)
            assert await agent.sdk().files.read("mnt/data/file") == "from the volume"
            agent.stop()
            assert calls() == [
                {
                    "method": "publish",
                    "volume": "data",
                    "read_only": True,
                    "fs_type": "xfs",
                    "mount_flags": ["a", "b"],
                    "access_mode": 3,
                    "secrets": {"key": SECRET},
                    "context": {"key": SECRET},
                },
                {"method": "unpublish", "volume": "data"},
            ]
            with initialised_agent(agent.home.parent) as restarted:
                await mount(restarted)
                assert (agent.home / "mnt/data/file").read_text() == "from the volume"


async def test_a_refused_mount_names_its_cause_and_no_secret(tmp_path):
    with running_plugin(tmp_path / "home"), initialised_agent(tmp_path) as agent:
        for changes, complaint in [
            ({"volumeId": "other"}, "NOT_FOUND no volume other"),
            ({"volumeContext": {"key": "right"}, "secrets": {"key": SECRET}}, "wrong key <secret>$"),
            ({"driver": "../up"}, "driver must be the name"),
            ({"accessMode": "Sometimes"}, "accessMode must be one of"),
            ({"path": "volumes"}, "not an empty folder"),
        ]:
            with pytest.raises(AgentRefused, match=complaint):
                await mount(agent, **changes)
        assert not (agent.home / "mnt/data").is_symlink()
