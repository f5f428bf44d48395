"""Pauses through the blocking client and the command."""

import asyncio
import re

import pytest

from sandfleet.client import FOREVER, Client, Code, SandfleetError
from sandfleet.kube.resource import PODS
from tests.support.agent_pools import agent_spec

pytestmark = pytest.mark.system


@pytest.fixture
async def world(live_world):
    await live_world.apply_pool(0, **agent_spec())
    return live_world


def fields_of(table):
    return dict(re.split(r"  +", line, maxsplit=1) for line in table.splitlines())


async def test_the_blocking_client_pauses_in_each_mode(world):
    def use():
        with (
            Client(world.stack.nats_url, owner=world.owner) as client,
            client.claim("pool", namespace=world.namespace, paused_retention_seconds=FOREVER) as sandbox,
        ):
            sandbox.run_code("kept = 42; open('/var/tmp/kept', 'w').write('file')")
            sandbox.pause()
            assert (sandbox.pause_mode, sandbox.paused_retention_seconds) == ("memory", FOREVER)
            sandbox.resume()
            assert sandbox.run_code("kept").text == "42"

            sandbox.pause(mode="files")
            sandbox.retain(7200)
            assert abs((sandbox.expires_at - sandbox.paused_at).total_seconds() - 7200) < 60
            with pytest.raises(SandfleetError) as refused:
                sandbox.pause(mode="memory")
            assert refused.value.code == Code.WRONG_STATE
            sandbox.resume()
            assert (sandbox.files.read("/var/tmp/kept"), sandbox.lost) == (b"file", None)

    await asyncio.to_thread(use)


async def test_the_command_shows_a_pause_its_progress_and_the_age_of_the_files_after_a_loss(world):
    await world.run(
        "sandfleet", "claim", "pool", "-n", world.namespace, "--id", "job", "--paused-retention", "9d"
    )

    async def run(*words, **options):
        return await world.outputs("sandfleet", *words, "--claim", "job", **options)

    paused = fields_of((await run("pause"))[0])
    assert (paused["state"], paused["pause mode"], paused["retention"]) == ("paused", "memory", "9d")
    assert paused["expires"].endswith("(in 9d)") and paused["files saved"].endswith(" ago)")
    assert fields_of((await run("retain", "--paused-retention", "forever"))[0])["expires"] == "never"
    assert re.search(r"paused +memory +\w+ ago +\w+ ago +never", await world.run("sandfleet", "list"))
    assert "lost" not in "".join(await run("resume"))

    [pod] = await world.objects(PODS)
    await world.delete(PODS, pod["metadata"]["name"])
    await world.wait_for_state(paused["id"], "paused")
    assert "has lost its processes" in (await run("pause"))[1]
    assert "data_loss" in (await run("resume", "--no-roll-back", expect=1))[1]
    await world.stop("snapshot-keeper")  # So that the resume takes a while.
    resume = await world.spawn("sandfleet", "resume", "--claim", "job")
    assert (await resume.stderr.readline()).startswith(b"Resuming: ")
    await world.start("snapshot-keeper")
    out, err = (stream.decode() for stream in await resume.communicate())
    resumed, saved_at = fields_of(out), paused["files saved"].partition(" (")[0]
    assert resumed["state"] == "running"
    assert all(f"wrote outside volumes since {saved_at}" in text for text in (err, resumed["lost"]))
